#pragma once

#include <atomic>

#include "kiln/base/file_descriptor.h"
#include "kiln/cache/task_runner.h"

namespace kiln {

// One of a few places that all of this user's processes on the node take turns in. It is a socket's
// name in the abstract namespace, so it needs no folder and is freed when its process ends.
class NodeSlot {
 public:
  static constexpr Duration kPoll{20};

  // Waits for one of `count`. It goes ahead without one if their holders are all frozen, after
  // `patience`, or once `stopping` is set.
  NodeSlot(int count, Duration patience, const std::atomic<bool>& stopping);

  // Shows those who wait for it that we are alive. Call it several times a second.
  void AnswerKnocks();
  // Whether someone is waiting for it.
  bool IsWanted();
  Clock::duration held_for() const { return Clock::now() - taken_at_; }

 private:
  FileDescriptor socket_;
  Clock::time_point taken_at_;
  Clock::time_point knocked_at_;
};

}  // namespace kiln
