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

  // Waits for one of `count`. It goes ahead without one after `patience`, or once `stopping` is
  // set.
  NodeSlot(int count, Duration patience, const std::atomic<bool>& stopping);

  // Whether someone has been waiting for it since the last call.
  bool IsWanted() const;
  Clock::duration held_for() const { return Clock::now() - taken_at_; }

 private:
  FileDescriptor socket_;
  Clock::time_point taken_at_;
};

}  // namespace kiln
