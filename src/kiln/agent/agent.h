#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kiln/base/process.h"
#include "kiln/base/setting.h"

namespace kiln {

// A child `kiln agent`, which holds the C++ SDK for a process that must not link it. Each request
// has a branch of the pipe to itself, so none waits for another. Thread-safe.
class Agent {
 public:
  // Throws kUnavailable if the program cannot start.
  Agent();
  ~Agent();

  // False once the child has ended, after a fork, and if the environment would now give it other
  // options. Later requests then need a new Agent.
  bool IsCurrent() const;

  // Empty if the child died or froze, which ends it. `on_wait` is called many times a second with
  // no lock held. It may ask again, and it may throw to abandon the request. At the deadline it
  // gives the replies that it has, and leaves the child at work.
  std::optional<std::vector<Message>> Ask(std::span<const std::string_view> request,
                                          size_t reply_count, const std::function<void()>& on_wait,
                                          Pipe::Clock::time_point deadline);

  // How the child ended, such as "signal 9".
  std::string ending() const;
  pid_t pid() const { return pid_; }

 private:
  class Pulse;

  std::optional<Pipe> TakeBranch();
  std::unique_ptr<Pulse> TakePulse();
  void End(std::string_view reason = {});

  const std::string settings_;
  const Duration timeout_;
  ChildProcess child_;
  const pid_t pid_;
  std::atomic<bool> has_answered_ = false;
  std::atomic<bool> ended_ = false;
  std::atomic<int> requests_ = 0;  // Under way.
  mutable std::mutex mutex_;
  std::vector<Pipe> idle_;
  std::string ending_;
  std::unique_ptr<Pulse> pulse_;  // Left by a request that reached its deadline.
};

}  // namespace kiln
