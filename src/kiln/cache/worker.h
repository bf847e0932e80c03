#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "kiln/base/process.h"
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
  // A call gives up once `stopping` is set.
  Worker(const WorkerOptions& options, CacheObserver& observer, const std::atomic<bool>& stopping);

  // Calls `heartbeat` about once a second while it waits. A death is retried once on a new process.
  // Throws the worker's own error, or kInternal past a limit or after a second death.
  WorkerReply Call(const WorkerRequest& request, const std::function<void()>& heartbeat = {});

  bool has_process() const { return process_.has_value(); }

 private:
  void Start();
  void Discard(std::string_view reason);
  std::optional<Message> Exchange(const WorkerRequest& request,
                                  const std::function<void()>& heartbeat);
  std::optional<Message> Await(Clock::time_point deadline, const std::function<void()>& heartbeat);
  void RecycleIfWorn();
  uint64_t ResidentBytes() const;

  const WorkerOptions& options_;
  CacheObserver& observer_;
  const std::atomic<bool>& stopping_;
  std::optional<ChildProcess> process_;
  bool greeted_ = false;
  int calls_ = 0;  // To this process.
};

}  // namespace kiln
