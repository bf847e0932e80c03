#pragma once

#include <algorithm>
#include <mutex>

#include "kiln/cache/task_runner.h"

namespace kiln::server {

// Runs tasks on one thread, on average no more often than once in each `gap`. Thread-safe.
class Pacer {
 public:
  explicit Pacer(Clock::duration gap) : gap_(gap) {}

  void Post(std::function<void()> task) {
    const Clock::time_point now = Clock::now();
    std::unique_lock lock(mutex_);
    const Clock::time_point turn = std::max(now, next_turn_);
    next_turn_ = turn + gap_;
    lock.unlock();
    runner_.Post(std::move(task), std::chrono::floor<Duration>(turn - now));
  }

 private:
  const Clock::duration gap_;
  std::mutex mutex_;
  Clock::time_point next_turn_;
  TaskRunner runner_{1};
};

}  // namespace kiln::server
