#include "kiln/client/retry.h"

#include <algorithm>
#include <random>
#include <thread>

#include "kiln/client/source.h"

namespace kiln {
namespace {

constexpr Duration kLongestBusyBackoff(2'000);
// Short, since each attempt goes to the next replica, which may be the right one.
constexpr Duration kLongestFailoverBackoff(200);

}  // namespace

bool Retry::WaitAfter(const Error& error) {
  if (!IsTransient(error)) return false;
  const Clock::time_point now = Clock::now();
  const bool busy = error.code() == ErrorCode::kBusy;
  // An attempt that outlasted any try to connect did reach the service, so this is a new outage.
  const bool was_connected = now - attempt_start_ > kConnectAttempt * 3 / 2;
  if (busy || was_connected || !failing_since_) failing_since_ = now;
  if (!busy && now - *failing_since_ >= connect_timeout_) return false;

  // Jitter keeps a thousand ranks that failed together from coming back together.
  backoff_ = std::min(backoff_ * 2, busy ? kLongestBusyBackoff : kLongestFailoverBackoff);
  std::random_device random;
  const Duration pause(std::uniform_int_distribution<int64_t>(1, backoff_.count())(random));
  if (pause >= time_left()) return false;
  std::this_thread::sleep_for(pause);
  attempt_start_ = Clock::now();
  return true;
}

}  // namespace kiln
