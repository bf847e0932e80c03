#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "kiln/base/process.h"
#include "kiln/cache/node_slot.h"
#include "kiln/cache/observer.h"
#include "kiln/cache/options.h"
#include "kiln/cache/task_runner.h"

namespace kiln {

struct WorkerRequest {
  std::string_view verb;
  Target target;
  std::string payload;
};

struct WorkerReply {
  std::string fingerprint;
  std::string payload;
};

// One compiler process, under limits on time and memory, replaced whenever that is needed. It is
// for one thread.
class Worker {
 public:
  // A process that gets no CPU at all for this long is suspended or stuck.
  static constexpr Duration kLongestStall{5'000};

  // A call gives up once `stopping` is set.
  Worker(const WorkerOptions& options, CacheObserver& observer, const std::atomic<bool>& stopping);

  // If the process is lost, the request is tried once more on a new one. Throws the worker's own
  // error; kInternal if the graph is to blame, for passing a limit or crashing a healthy compiler
  // twice; and kUnavailable if the machine is.
  WorkerReply Call(const WorkerRequest& request);

  bool has_process() const { return process_.has_value(); }

  // With `node_wide`, a process runs only in one of the node's slots. While an idle worker has one,
  // call this often: it gives both up if another wants the slot, or after a while.
  bool has_slot() const { return slot_.has_value(); }
  void YieldSlot();

 private:
  // How a process was lost.
  struct Loss {
    std::string how;
    bool crashed = false;  // By its own doing, with the request in hand.
  };
  using Received = std::variant<Message, Loss>;

  void TakeTurn();
  void Start();
  void Discard(std::string_view reason);
  Loss Died();
  Loss Stalled(std::string how);
  Received Exchange(const WorkerRequest& request);
  Received Await();
  bool CanCompile(const Target& target);
  void RecycleIfWorn();
  Duration StallLimit() const;

  const WorkerOptions& options_;
  CacheObserver& observer_;
  const std::atomic<bool>& stopping_;
  std::optional<NodeSlot> slot_;
  Clock::time_point called_at_;
  std::optional<ChildProcess> process_;
  bool greeted_ = false;
  int calls_ = 0;  // To this process.
};

}  // namespace kiln
