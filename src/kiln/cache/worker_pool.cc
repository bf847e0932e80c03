#include "kiln/cache/worker_pool.h"

#include "kiln/base/cpus.h"
#include "kiln/cache/failure.h"
#include "kiln/cache/worker_protocol.h"

namespace kiln {
namespace {

constexpr size_t kMaxHeldBytes = size_t{256} << 20;
// A free worker waits this long for a task to be prepared, and then starts on the next as well. So
// with a quick store a replica leases only what it is about to compile, and leaves the rest to its
// peers, while with a slow one the round trips overlap.
constexpr Duration kPatienceToPrepare(5);
constexpr int kMaxPreparing = 16;

}  // namespace

WorkerPool::WorkerPool(WorkerOptions options, CacheObserver& observer, Quotas quotas)
    : options_(std::move(options)), observer_(observer), quotas_(std::move(quotas)) {
  if (options_.workers == 0) options_.workers = UsableCpus();
  if (options_.program.empty()) options_.program = FindKilnProgram();
}

void WorkerPool::Submit(Task task) {
  const TaskPtr shared = std::make_shared<Task>(std::move(task));
  const Caller& caller = shared->caller;
  Lock lock(mutex_);
  held_bytes_ += shared->bytes;
  ++tasks_of_team_[caller.team];
  if (const std::optional<Error> refusal = Admit(*shared)) return Refuse({shared}, *refusal, lock);
  queue_.Push(caller.team, caller.client, shared);
  if (WakeSeat()) return;

  std::vector<TaskPtr> shed;
  for (size_t bytes = held_bytes_;
       !queue_.empty() && (std::ssize(queue_) > options_.queue || bytes > kMaxHeldBytes);) {
    bytes -= shed.emplace_back(queue_.Shed())->bytes;
  }
  if (shed.empty()) return;
  Refuse(shed, {ErrorCode::kBusy, "the queue of compiles is full; try again later"}, lock);
}

std::optional<Error> WorkerPool::Admit(const Task& task) {
  if (stopping_) return ShuttingDown();
  const std::string& team = task.caller.team;
  if (!team.empty() && tasks_of_team_[team] > quotas_.Of(team)) {
    return Error(ErrorCode::kBusy, Format("the team {} is at its quota of {} compiles (--quota)",
                                          Quote(team), quotas_.Of(team)));
  }
  if (seats_.empty() && !AddSeat(std::nullopt)) {
    return Error(ErrorCode::kUnavailable, "cannot start a thread for a worker");
  }
  return std::nullopt;
}

void WorkerPool::Prestart(int count, const Target& target) {
  const std::scoped_lock lock(mutex_);
  while (!stopping_ && std::ssize(seats_) < count && AddSeat(target)) continue;
}

void WorkerPool::DropAbandoned() {
  Lock lock(mutex_);
  std::vector<TaskPtr> abandoned;
  const auto has_left = [](const TaskPtr& task) { return task->caller.HasLeft(); };
  queue_.Extract(has_left, abandoned);
  for (TaskPtr& task : std::exchange(prepared_, {})) {
    has_left(task) ? abandoned.push_back(std::move(task)) : prepared_.push_back(std::move(task));
  }
  Refuse(abandoned, Abandoned(), lock);
}

void WorkerPool::Stop() {
  Lock lock(mutex_);
  if (stopping_.exchange(true)) return;
  std::vector<TaskPtr> waiting(prepared_.begin(), prepared_.end());
  prepared_.clear();
  while (!queue_.empty()) waiting.push_back(queue_.Pop());
  for (Seat& seat : seats_) seat.wake.notify_one();
  Refuse(waiting, ShuttingDown(), lock);
  lock.unlock();
  for (Seat& seat : seats_) seat.thread.join();
}

size_t WorkerPool::queue_depth() const {
  const std::scoped_lock lock(mutex_);
  return queue_.size() + preparing_ + prepared_.size();
}

// False if all are busy.
bool WorkerPool::WakeSeat() {
  if (idle_.empty() && !AddSeat(std::nullopt)) return false;
  idle_.back()->wake.notify_one();
  idle_.pop_back();
  return true;
}

// A worker that is warming up will be ready sooner than a new one, so it counts as idle.
bool WorkerPool::AddSeat(std::optional<Target> warm_up) {
  if (std::ssize(seats_) == options_.workers) return false;
  Seat& seat = seats_.emplace_back();
  try {
    seat.thread = std::thread([this, &seat, warm_up] { Serve(seat, warm_up); });
  } catch (const std::system_error&) {
    seats_.pop_back();  // We go on with the threads that we have.
    return false;
  }
  idle_.push_front(&seat);
  return true;
}

void WorkerPool::MarkIdle(Seat& seat, bool warm) {
  if (std::ranges::find(idle_, &seat) != idle_.end()) return;
  idle_.insert(warm ? idle_.end() : idle_.begin(), &seat);
}

void WorkerPool::Retire(const Task& task) {
  held_bytes_ -= task.bytes;
  if (--tasks_of_team_[task.caller.team] == 0) tasks_of_team_.erase(task.caller.team);
}

void WorkerPool::Refuse(const std::vector<TaskPtr>& tasks, const Error& error, Lock& lock) {
  for (const TaskPtr& task : tasks) Retire(*task);
  lock.unlock();
  for (const TaskPtr& task : tasks) task->refuse(error);
  lock.lock();
}

void WorkerPool::Serve(Seat& seat, std::optional<Target> warm_up) {
  Worker worker(options_, observer_, stopping_);
  try {
    if (warm_up) worker.Call({worker_protocol::kWarmUp, *warm_up});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first request will report it.
  }

  Lock lock(mutex_);
  while (!stopping_) {
    if (prepared_.empty() && (queue_.empty() || preparing_ >= kMaxPreparing)) {
      MarkIdle(seat, worker.has_process());
      if (!worker.has_slot()) {
        seat.wake.wait(lock);
      } else if (seat.wake.wait_for(lock, NodeSlot::kPoll) == std::cv_status::timeout) {
        lock.unlock();
        worker.YieldSlot();
        lock.lock();
      }
      continue;
    }
    std::erase(idle_, &seat);
    const bool is_prepared = !prepared_.empty();
    TaskPtr task = is_prepared ? std::move(prepared_.front()) : queue_.Pop();
    if (is_prepared) prepared_.pop_front();
    if (task->caller.HasLeft()) {
      Refuse({task}, Abandoned(), lock);
    } else if (task->prepare && !is_prepared) {
      Prepare(task, seat, lock);
    } else {
      Run(std::move(task), seat, worker, lock);
    }
  }
  lock.unlock();
}

void WorkerPool::Prepare(const TaskPtr& task, Seat& seat, Lock& lock) {
  ++preparing_;
  seat.awaited = task.get();
  lock.unlock();
  task->prepare([this, task, &seat](bool wanted) { OnPrepared(task, seat, wanted); });
  lock.lock();
  seat.wake.wait_for(lock, kPatienceToPrepare,
                     [&] { return seat.awaited == nullptr || !prepared_.empty(); });
  seat.awaited = nullptr;
}

void WorkerPool::OnPrepared(const TaskPtr& task, Seat& seat, bool wanted) {
  Lock lock(mutex_);
  --preparing_;
  if (wanted && stopping_) return Refuse({task}, ShuttingDown(), lock);
  wanted ? prepared_.push_back(task) : Retire(*task);
  if (seat.awaited == task.get()) {
    seat.awaited = nullptr;
    seat.wake.notify_one();
  } else if (wanted || !queue_.empty()) {
    WakeSeat();
  }
}

void WorkerPool::Run(TaskPtr task, Seat& seat, Worker& worker, Lock& lock) {
  lock.unlock();
  std::function<void()> rest = task->run(worker);
  lock.lock();
  Retire(*task);
  if (queue_.empty() && prepared_.empty()) MarkIdle(seat, worker.has_process());
  lock.unlock();
  std::exchange(rest, nullptr)();
  task.reset();
  lock.lock();
}

}  // namespace kiln
