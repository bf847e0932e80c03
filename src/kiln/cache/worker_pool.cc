#include "kiln/cache/worker_pool.h"

#include "kiln/base/cpus.h"
#include "kiln/cache/worker_protocol.h"

namespace kiln {
namespace {

constexpr size_t kMaxQueuedBytes = size_t{256} << 20;

Error ShuttingDown() { return {ErrorCode::kUnavailable, "the compiler is shutting down"}; }

}  // namespace

WorkerPool::WorkerPool(WorkerOptions options, CacheObserver& observer)
    : options_(std::move(options)), observer_(observer) {
  if (options_.workers == 0) options_.workers = UsableCpus();
  if (options_.program.empty()) options_.program = FindKilnProgram();
}

void WorkerPool::Submit(const std::string& client, Task task) {
  std::unique_lock lock(mutex_);
  if (stopping_) {
    lock.unlock();
    task.refuse(ShuttingDown());
    return;
  }
  queued_bytes_ += task.bytes;
  queue_.Push(client, std::move(task));

  std::vector<Task> shed;
  if (!idle_.empty()) {
    idle_.back()->wake.notify_one();
    idle_.pop_back();
  } else if (std::ssize(seats_) < options_.workers) {
    AddSeat(std::nullopt);
  } else {
    while (std::ssize(queue_) > options_.queue || queued_bytes_ > kMaxQueuedBytes) {
      shed.push_back(Take(queue_.Shed()));
    }
  }
  lock.unlock();
  for (const Task& refused : shed) {
    refused.refuse(Error(ErrorCode::kBusy, "the queue of compiles is full; try again later"));
  }
}

void WorkerPool::Prestart(int count, const Target& target) {
  const std::scoped_lock lock(mutex_);
  // A worker that is warming up will be ready sooner than a new one, so it counts as idle.
  while (!stopping_ && std::ssize(seats_) < std::min(count, options_.workers)) {
    idle_.push_front(&AddSeat(target));
  }
}

void WorkerPool::Stop() {
  std::vector<Task> waiting;
  {
    const std::scoped_lock lock(mutex_);
    if (stopping_.exchange(true)) return;
    while (!queue_.empty()) waiting.push_back(Take(queue_.Pop()));
    for (Seat& seat : seats_) seat.wake.notify_one();
  }
  for (const Task& task : waiting) task.refuse(ShuttingDown());
  for (Seat& seat : seats_) seat.thread.join();
}

size_t WorkerPool::queue_depth() const {
  const std::scoped_lock lock(mutex_);
  return queue_.size();
}

WorkerPool::Seat& WorkerPool::AddSeat(std::optional<Target> warm_up) {
  Seat& seat = seats_.emplace_back();
  seat.thread = std::thread([this, &seat, warm_up] { Serve(seat, warm_up); });
  return seat;
}

WorkerPool::Task WorkerPool::Take(Task task) {
  queued_bytes_ -= task.bytes;
  return task;
}

void WorkerPool::MarkIdle(Seat& seat, const Worker& worker) {
  if (std::ranges::find(idle_, &seat) != idle_.end()) return;
  idle_.insert(worker.has_process() ? idle_.end() : idle_.begin(), &seat);
}

void WorkerPool::Serve(Seat& seat, std::optional<Target> warm_up) {
  Worker worker(options_, observer_, stopping_);
  try {
    if (warm_up) worker.Call({worker_protocol::kWarmUp, *warm_up});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first request will report it.
  }

  std::unique_lock lock(mutex_);
  while (!stopping_) {
    if (queue_.empty()) {
      MarkIdle(seat, worker);
      seat.wake.wait(lock);
      continue;
    }
    std::erase(idle_, &seat);
    Task task = Take(queue_.Pop());
    lock.unlock();
    const std::function<void()> rest = task.run(worker);
    lock.lock();
    if (queue_.empty()) MarkIdle(seat, worker);
    lock.unlock();
    rest();
    lock.lock();
  }
  lock.unlock();
}

}  // namespace kiln
