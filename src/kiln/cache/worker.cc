#include "kiln/cache/worker.h"

#include <cstdlib>
#include <fstream>

#include "kiln/cache/worker_protocol.h"
#include "kiln/runtime/artifact.h"

namespace kiln {
namespace {

// Memory is watched from outside. RLIMIT_AS would count the address space that NVRTC, malloc's
// arenas and thread stacks reserve and never use, and would show only as an unexplained crash.
constexpr Duration kWatchPeriod(20);
constexpr Duration kHeartbeatPeriod(1'000);

void CheckGreeting(const Message& greeting, const std::string& program) {
  if (greeting.size() < 2 || greeting[0] != worker_protocol::kGreeting ||
      greeting[1] != std::to_string(kArtifactAbi)) {
    Fail(ErrorCode::kIncompatible, "{} is not a kiln with artifact ABI {}; check KILN_PROGRAM",
         Quote(program), kArtifactAbi);
  }
}

ErrorCode ParseErrorCode(const std::string& number) {
  const auto code = static_cast<ErrorCode>(std::strtol(number.c_str(), nullptr, 10));
  return code >= ErrorCode::kInvalid && code <= ErrorCode::kInternal ? code : ErrorCode::kInternal;
}

}  // namespace

Worker::Worker(const WorkerOptions& options, CacheObserver& observer,
               const std::atomic<bool>& stopping)
    : options_(options), observer_(observer), stopping_(stopping) {}

WorkerReply Worker::Call(const WorkerRequest& request, const std::function<void()>& heartbeat) {
  // A worker that died while idle is not this request's doing.
  if (process_ && greeted_ && process_->pipe().WaitReadable({})) Discard("died");

  std::string ending;
  for (int attempt = 0; attempt < 2; ++attempt) {
    if (std::optional<Message> reply = Exchange(request, heartbeat)) {
      RecycleIfWorn();
      Message& parts = *reply;
      if (parts[1] != "0") throw Error(ParseErrorCode(parts[1]), parts[3]);
      return {std::move(parts[2]), std::move(parts[3])};
    }
    ending = process_->Stop();
    Discard("died");
  }
  Fail(ErrorCode::kInternal, "the compiler died twice on this graph ({})", ending);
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

std::optional<Message> Worker::Exchange(const WorkerRequest& request,
                                        const std::function<void()>& heartbeat) {
  const Clock::time_point deadline = Clock::now() + options_.compile_timeout;
  if (!process_) Start();
  if (!greeted_) {
    const std::optional<Message> greeting = Await(deadline, heartbeat);
    if (!greeting) return std::nullopt;
    try {
      CheckGreeting(*greeting, options_.program);
    } catch (const Error&) {
      process_.reset();
      throw;
    }
    greeted_ = true;
  }
  const std::string id = std::to_string(++calls_);
  const std::string target = request.target.ToString();
  // Await tells a death from a timeout, whichever of them made sending fail.
  std::ignore = process_->pipe().Send({id, request.verb, target, request.payload}, deadline);
  std::optional<Message> reply = Await(deadline, heartbeat);
  if (!reply || reply->size() != 4 || reply->front() != id) return std::nullopt;
  return reply;
}

std::optional<Message> Worker::Await(Clock::time_point deadline,
                                     const std::function<void()>& heartbeat) {
  Clock::time_point next_heartbeat = Clock::now() + kHeartbeatPeriod;
  while (!process_->pipe().WaitReadable(kWatchPeriod)) {
    if (stopping_) {
      process_.reset();
      Fail(ErrorCode::kUnavailable, "the compiler is shutting down");
    }
    if (Clock::now() > deadline) {
      Discard("timeout");
      Fail(ErrorCode::kInternal, "the compile passed its limit of {} s (--compile-timeout)",
           std::chrono::duration<double>(options_.compile_timeout).count());
    }
    if (ResidentBytes() > options_.compile_memory.bytes) {
      Discard("memory");
      Fail(ErrorCode::kInternal, "the compile passed its limit of {} MiB (--compile-memory)",
           options_.compile_memory.bytes >> 20);
    }
    if (heartbeat && Clock::now() > next_heartbeat) {
      heartbeat();
      next_heartbeat = Clock::now() + kHeartbeatPeriod;
    }
  }
  return process_->pipe().Receive(deadline + kHeartbeatPeriod);
}

// What one compile leaves behind must not count against the next one's limit.
void Worker::RecycleIfWorn() {
  if (calls_ < options_.recycle_after && ResidentBytes() <= options_.compile_memory.bytes / 4)
    return;
  Discard("recycled");
  try {
    Start();
  } catch (const Error&) {
    return;  // The next call tries again, and has someone to tell.
  }
}

uint64_t Worker::ResidentBytes() const {
  uint64_t mapped = 0;
  uint64_t resident = 0;
  uint64_t from_files = 0;
  std::ifstream(Format("/proc/{}/statm", process_->pid())) >> mapped >> resident >> from_files;
  return (resident - from_files) * sysconf(_SC_PAGESIZE);
}

}  // namespace kiln
