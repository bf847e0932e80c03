#pragma once

#include <chrono>
#include <optional>

#include "kiln/base/error.h"
#include "kiln/client/options.h"

namespace kiln {

// How long one attempt to connect may take.
inline constexpr Duration kConnectAttempt(5'000);

// Decides when a call that failed is tried again.
class Retry {
 public:
  explicit Retry(const ClientOptions& options)
      : timeout_(options.timeout), connect_timeout_(options.connect_timeout) {}

  // What remains of the call's time.
  std::chrono::nanoseconds time_left() const { return start_ + timeout_ - Clock::now(); }

  // Sleeps and returns true if another attempt is worthwhile. A full queue is waited out until the
  // deadline, and an unreachable or unsuitable service for the connect timeout.
  bool WaitAfter(const Error& error);

 private:
  using Clock = std::chrono::steady_clock;

  Duration timeout_;
  Duration connect_timeout_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point attempt_start_ = start_;
  std::optional<Clock::time_point> failing_since_;
  Duration backoff_{10};
};

}  // namespace kiln
