#pragma once

#include <algorithm>
#include <random>
#include <thread>

#include "kiln/cache/task_runner.h"

namespace kiln::client {

// Pauses that grow. Jitter keeps a thousand ranks that failed together from coming back together.
class Backoff {
 public:
  static constexpr Duration kLongestForFailover{400};
  static constexpr Duration kLongestForQueue{2'000};

  void Pause(Duration longest, Clock::time_point deadline) {
    bound_ = std::min(2 * bound_, longest);
    const Duration pause(1 + std::random_device()() % bound_.count());
    std::this_thread::sleep_until(std::min(Clock::now() + pause, deadline));
  }

 private:
  Duration bound_{10};
};

}  // namespace kiln::client
