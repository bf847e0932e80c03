#include "kiln/cache/worker.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <fstream>
#include <thread>

#include "kiln/cache/failure.h"
#include "kiln/cache/worker_protocol.h"
#include "kiln/runtime/artifact.h"

namespace kiln {
namespace {

constexpr Duration kLongestTurn(1'000);
constexpr Duration kLongestIdleInSlot(30'000);

// Memory is watched from outside. RLIMIT_AS would count the address space that NVRTC, malloc's
// arenas and thread stacks reserve and never use, and would show only as an unexplained crash.
constexpr Duration kWatchPeriod(20);
// A longer gap between two looks means that we were suspended ourselves, and does not count.
constexpr Duration kLongestLook(500);
// A compile that is short of CPU may take this many times its limit before we try elsewhere.
constexpr int kStarvedAfterLimits = 3;
// A process raises these itself. Any other signal came from outside, as the OOM killer's does.
constexpr auto kCrashSignals = std::to_array({SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP});

bool IsOurGreeting(const Message& greeting) {
  return greeting.size() >= 2 && greeting[0] == worker_protocol::kGreeting &&
         greeting[1] == std::to_string(kArtifactAbi);
}

ErrorCode ParseErrorCode(const std::string& number) {
  const auto code = static_cast<ErrorCode>(std::strtol(number.c_str(), nullptr, 10));
  return code >= ErrorCode::kInvalid && code <= ErrorCode::kInternal ? code : ErrorCode::kInternal;
}

uint64_t ResidentBytes(pid_t pid) {
  uint64_t mapped = 0;
  uint64_t resident = 0;
  uint64_t from_files = 0;
  std::ifstream(Format("/proc/{}/statm", pid)) >> mapped >> resident >> from_files;
  return (resident - from_files) * sysconf(_SC_PAGESIZE);
}

// A sandbox may not tell. Then the process is taken to be always running.
Clock::duration CpuTime(pid_t pid) {
  clockid_t clock{};
  timespec time{};
  if (clock_getcpuclockid(pid, &clock) != 0 || clock_gettime(clock, &time) != 0) {
    return Clock::now().time_since_epoch();
  }
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

double SecondsIn(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

}  // namespace

Worker::Worker(const WorkerOptions& options, CacheObserver& observer,
               const std::atomic<bool>& stopping)
    : options_(options), observer_(observer), stopping_(stopping) {}

WorkerReply Worker::Call(const WorkerRequest& request) {
  if (options_.node_wide) TakeTurn();
  // A worker that died while idle is not this request's doing.
  if (process_ && greeted_ && process_->pipe().WaitReadable({})) Discard("died");

  Received received = Exchange(request);
  if (const Loss* first = std::get_if<Loss>(&received)) {
    const bool crashed = first->crashed;
    received = Exchange(request);
    if (const Loss* second = std::get_if<Loss>(&received)) {
      if (crashed && second->crashed && CanCompile(request.target)) {
        Fail(ErrorCode::kInternal, "the compiler died twice on this graph ({})", second->how);
      }
      Fail(ErrorCode::kUnavailable, "this machine lost two workers in a row ({})", second->how);
    }
  }
  RecycleIfWorn();
  auto& reply = std::get<Message>(received);
  if (reply[1] != "0") throw Error(ParseErrorCode(reply[1]), reply[3]);
  return {std::move(reply[2]), std::move(reply[3])};
}

// A compiler that crashes on everything says nothing about the graph.
bool Worker::CanCompile(const Target& target) {
  const Received received = Exchange({worker_protocol::kWarmUp, target});
  const auto* reply = std::get_if<Message>(&received);
  return reply != nullptr && (*reply)[1] == "0";
}

void Worker::TakeTurn() {
  if (slot_ && slot_->IsWanted() && slot_->held_for() > kLongestTurn) {
    process_.reset();
    slot_.reset();
    std::this_thread::sleep_for(2 * NodeSlot::kPoll);  // Or we would be first in line again.
  }
  if (!slot_) slot_.emplace(options_.workers, options_.compile_timeout, stopping_);
  called_at_ = Clock::now();
}

void Worker::YieldSlot() {
  if (!slot_->IsWanted() && Clock::now() < called_at_ + kLongestIdleInSlot) return;
  process_.reset();
  slot_.reset();
}

void Worker::Start() {
  process_.emplace(options_.program, std::vector<std::string>{"worker"});
  greeted_ = false;
  calls_ = 0;
}

void Worker::Discard(std::string_view reason) {
  process_.reset();
  observer_.OnWorkerRestart(reason);
}

Worker::Loss Worker::Died() {
  std::string how = process_->Stop();
  const int signal = process_->fatal_signal();
  const bool crashed = greeted_ && (signal == 0 || std::ranges::count(kCrashSignals, signal) > 0);
  Discard("died");
  return {std::move(how), crashed};
}

Worker::Loss Worker::Stalled(std::string how) {
  Discard("stalled");
  return {std::move(how)};
}

Worker::Received Worker::Exchange(const WorkerRequest& request) {
  if (!process_) Start();
  if (!greeted_) {
    Received greeting = Await();
    if (std::holds_alternative<Loss>(greeting)) return greeting;
    if (!IsOurGreeting(std::get<Message>(greeting))) {
      process_.reset();
      Fail(ErrorCode::kIncompatible,
           "{} is not this version of kiln (artifact ABI {}); check KILN_PROGRAM",
           Quote(options_.program), kArtifactAbi);
    }
    greeted_ = true;
  }
  const std::string id = std::to_string(++calls_);
  const std::string target = request.target.ToString();
  Pipe& pipe = process_->pipe();
  if (!pipe.Send({id, request.verb, target, request.payload}, Clock::now() + StallLimit())) {
    return pipe.WaitReadable({}) ? Died() : Stalled("it did not take its request");
  }
  Received received = Await();
  const auto* reply = std::get_if<Message>(&received);
  if (reply != nullptr && (reply->size() != 4 || reply->front() != id)) return Died();
  return received;
}

Worker::Received Worker::Await() {
  const pid_t pid = process_->pid();
  const Duration limit = options_.compile_timeout;
  const Clock::duration cpu_at_start = CpuTime(pid);
  Clock::duration cpu{};
  Clock::duration waited{};
  Clock::duration still{};
  for (Clock::time_point looked = Clock::now(); !process_->pipe().WaitReadable(kWatchPeriod);) {
    if (slot_) slot_->AnswerKnocks();
    if (stopping_) {
      process_.reset();
      throw ShuttingDown();
    }
    const Clock::time_point before = std::exchange(looked, Clock::now());
    const auto gap = std::min<Clock::duration>(looked - before, kLongestLook);
    const Clock::duration cpu_before = std::exchange(cpu, CpuTime(pid) - cpu_at_start);
    waited += gap;
    still = cpu == cpu_before ? still + gap : Clock::duration();

    if (greeted_ && std::min(cpu, waited) > limit) {
      Discard("timeout");
      Fail(ErrorCode::kInternal, "the compile passed its limit of {} s (--compile-timeout)",
           SecondsIn(limit));
    }
    if (ResidentBytes(pid) > options_.compile_memory.bytes) {
      Discard("memory");
      Fail(ErrorCode::kInternal, "the compile passed its limit of {} MiB (--compile-memory)",
           options_.compile_memory.bytes >> 20);
    }
    if (still > StallLimit() || waited > std::max(kStarvedAfterLimits * limit, kLongestStall)) {
      return Stalled(Format("it ran for {:.1f} s of {:.1f} s", SecondsIn(cpu), SecondsIn(waited)));
    }
  }
  std::optional<Message> message = process_->pipe().Receive(Clock::now() + kLongestStall);
  if (!message) return Died();
  return std::move(*message);
}

Duration Worker::StallLimit() const {
  return std::clamp(options_.compile_timeout, kLongestLook, kLongestStall);
}

// What one compile leaves behind must not count against the next one's limit.
void Worker::RecycleIfWorn() {
  const bool bloated = ResidentBytes(process_->pid()) > options_.compile_memory.bytes / 4;
  if (calls_ < options_.recycle_after && !bloated) return;
  Discard("recycled");
  try {
    Start();
  } catch (const Error&) {
    return;  // The next call tries again, and has someone to tell.
  }
}

}  // namespace kiln
