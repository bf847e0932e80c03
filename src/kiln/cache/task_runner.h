#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>

#include "kiln/base/setting.h"

namespace kiln {

using Clock = std::chrono::steady_clock;

// Runs tasks, which must not throw, on threads that it starts as they are needed. Under a limit on
// threads it makes do with those that it has.
class TaskRunner {
 public:
  // With `patience`, Stop() leaves behind the tasks that are stuck for that long. Such tasks must
  // own all that they use. Throws kUnavailable if not even one thread can start.
  explicit TaskRunner(int max_threads, std::optional<Duration> patience = std::nullopt);
  ~TaskRunner() { Stop(); }
  TaskRunner(const TaskRunner&) = delete;
  TaskRunner& operator=(const TaskRunner&) = delete;

  // After Stop(), it runs the task at once on the calling thread.
  void Post(std::function<void()> task, Duration delay = {});

  // Runs what is left without its delay, and waits for that.
  void Stop();

 private:
  struct State;
  std::shared_ptr<State> state_;
  std::optional<Duration> patience_;
};

}  // namespace kiln
