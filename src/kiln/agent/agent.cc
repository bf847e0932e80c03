#include "kiln/agent/agent.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "kiln/base/error.h"

namespace kiln {
namespace {

using Clock = Pipe::Clock;

constexpr Duration kPingPeriod(500);
// A child that leaves a ping unanswered for KILN_TIMEOUT, within these bounds, is frozen. Before
// its first answer it has longer, since it may be loading from a slow file system.
constexpr Duration kShortestSilence(2'000);
constexpr Duration kLongestSilence(10'000);
constexpr Duration kLongestStart(120'000);
constexpr size_t kMaxIdleBranches = 16;

// All of the environment that the child reads its options from.
std::string Settings() {
  std::error_code ignored;
  std::string settings = std::filesystem::current_path(ignored);  // Their paths may be relative.
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with("KILN_") || text.starts_with("XDG_CACHE_HOME=")) {
      settings.append(text) += '\0';
    }
  }
  return settings;
}

// A cache hit takes the agent less time than a sleeping core takes to wake.
std::optional<Message> ReceiveQuickly(Pipe& pipe, Clock::time_point deadline) {
  const Clock::time_point sleep = std::min(deadline, Clock::now() + Duration(1));
  while (!pipe.WaitReadable({}) && Clock::now() < sleep) sched_yield();
  return pipe.Receive(deadline);
}

}  // namespace

// Pings the child while a request waits, to tell a slow compile from a frozen process.
class Agent::Pulse {
 public:
  explicit Pulse(Agent& agent) : agent_(agent) {}

  bool has_stopped() const {
    return silence_ > std::clamp(agent_.timeout_, kShortestSilence,
                                 agent_.has_answered_ ? kLongestSilence : kLongestStart);
  }

  void Take() {
    // Time in which this process did not run either, as in a suspended job, does not count.
    const Clock::time_point now = Clock::now();
    silence_ += std::min<Clock::duration>(now - std::exchange(taken_, now), 2 * Pipe::kTick);
    if (ping_ && ping_->WaitReadable({})) {
      ping_.reset();
      silence_ = {};
      agent_.has_answered_ = true;
    } else if (!ping_ && silence_ > kPingPeriod) {
      ping_ = agent_.child_.pipe().Branch();
      if (ping_) std::ignore = ping_->Send(std::span<const std::string_view>(), now);
    }
  }

 private:
  Agent& agent_;
  std::optional<Pipe> ping_;
  Clock::time_point taken_ = Clock::now();
  Clock::duration silence_{};
};

Agent::Agent()
    : settings_(Settings()),
      timeout_(Setting("KILN_TIMEOUT", kLongestStart)),
      child_(FindKilnProgram(), {"agent"}),
      pid_(child_.pid()) {}

Agent::~Agent() = default;

bool Agent::IsCurrent() const { return !ended_ && child_.IsOurs() && settings_ == Settings(); }

std::optional<std::vector<Message>> Agent::Ask(std::span<const std::string_view> request,
                                               size_t reply_count,
                                               const std::function<void()>& on_wait,
                                               Clock::time_point deadline) {
  std::optional<Pipe> branch = TakeBranch();
  if (!branch) {
    End();
    return std::nullopt;
  }
  std::unique_ptr<Pulse> pulse = TakePulse();
  branch->WhileWaiting([&] {
    on_wait();
    pulse->Take();
    return !pulse->has_stopped();
  });

  std::vector<Message> replies;
  ++requests_;
  try {
    for (bool open = branch->Send(request, deadline); open && replies.size() < reply_count;) {
      std::optional<Message> reply = ReceiveQuickly(*branch, deadline);
      open = reply.has_value();
      if (open) replies.push_back(std::move(*reply));
      // A long batch whose replies keep coming never waits for a whole tick.
      if (open && replies.size() < reply_count) on_wait();
    }
  } catch (...) {
    // Only the child's end stops a compile that has begun, so it goes unless others need it.
    if (--requests_ == 0) End("it was interrupted");
    throw;
  }
  --requests_;
  if (replies.size() < reply_count) {
    const bool is_late = Clock::now() >= deadline;
    if (is_late) pulse->Take();
    if (is_late && !pulse->has_stopped()) {
      // Or else requests that each give up early would never find the child frozen.
      const std::scoped_lock lock(mutex_);
      pulse_ = std::move(pulse);
      return replies;
    }
    End(pulse->has_stopped() ? "it was frozen" : "");
    return std::nullopt;
  }

  has_answered_ = true;
  branch->WhileWaiting({});
  const std::scoped_lock lock(mutex_);
  if (idle_.size() < kMaxIdleBranches) idle_.push_back(std::move(*branch));
  return replies;
}

std::string Agent::ending() const {
  const std::scoped_lock lock(mutex_);
  return ending_;
}

std::optional<Pipe> Agent::TakeBranch() {
  const std::scoped_lock lock(mutex_);
  if (idle_.empty()) return child_.pipe().Branch();
  Pipe branch = std::move(idle_.back());
  idle_.pop_back();
  return branch;
}

std::unique_ptr<Agent::Pulse> Agent::TakePulse() {
  const std::scoped_lock lock(mutex_);
  return pulse_ ? std::move(pulse_) : std::make_unique<Pulse>(*this);
}

void Agent::End(std::string_view reason) {
  if (!child_.IsOurs()) return;
  const std::scoped_lock lock(mutex_);
  if (ended_.exchange(true)) return;
  ending_ = child_.Stop();
  if (!reason.empty()) ending_ = reason;
}

}  // namespace kiln
