#include "kiln/cache/task_runner.h"

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "kiln/base/error.h"

namespace kiln {
namespace {

// Then a spare thread ends, since a worker may need its place under a limit on processes.
constexpr Duration kLongestIdle(1'000);

}  // namespace

struct TaskRunner::State : std::enable_shared_from_this<State> {
  std::mutex mutex;
  std::condition_variable changed;
  std::multimap<Clock::time_point, std::function<void()>> tasks;  // By when they are due.
  int max_threads = 0;
  int threads = 0;
  int busy = 0;
  bool stopping = false;

  // One thread is kept free to take the next task, while more can be had.
  void Staff() {
    if (busy < threads || threads == max_threads) return;
    try {
      std::thread([self = shared_from_this()] { self->Serve(); }).detach();
      ++threads;
    } catch (const std::system_error& error) {
      if (threads == 0) Fail(ErrorCode::kUnavailable, "cannot start a thread: {}", error.what());
    }
  }

  void Serve() {
    std::unique_lock lock(mutex);
    for (Clock::time_point retire = Clock::now() + kLongestIdle; !stopping || !tasks.empty();) {
      const Clock::time_point due = tasks.empty() ? Clock::time_point::max() : tasks.begin()->first;
      const Clock::time_point now = Clock::now();
      const bool spare = threads - busy > 1;
      if (stopping || due <= now) {
        RunFirst(lock);
        retire = Clock::now() + kLongestIdle;
      } else if (spare && now >= retire) {
        break;
      } else if (spare || !tasks.empty()) {
        changed.wait_until(lock, spare ? std::min(due, retire) : due);
      } else {
        changed.wait(lock);
      }
    }
    --threads;
    changed.notify_all();
  }

  void RunFirst(std::unique_lock<std::mutex>& lock) {
    std::function<void()> task = std::move(tasks.extract(tasks.begin()).mapped());
    ++busy;
    if (!tasks.empty()) {
      Staff();
      changed.notify_one();  // Another thread must now watch the clock.
    }
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
    --busy;
  }
};

TaskRunner::TaskRunner(int max_threads, std::optional<Duration> patience)
    : state_(std::make_shared<State>()), patience_(patience) {
  const std::scoped_lock lock(state_->mutex);
  state_->max_threads = max_threads;
  state_->Staff();
}

void TaskRunner::Post(std::function<void()> task, Duration delay) {
  const std::shared_ptr<State> state = state_;  // The task may lead to our destruction.
  std::unique_lock lock(state->mutex);
  if (state->stopping) {
    lock.unlock();
    task();
    return;
  }
  state->tasks.emplace(Clock::now() + delay, std::move(task));
  state->Staff();
  lock.unlock();
  state->changed.notify_one();
}

void TaskRunner::Stop() {
  std::unique_lock lock(state_->mutex);
  state_->stopping = true;
  state_->changed.notify_all();
  const auto done = [this] { return state_->threads == 0; };
  if (patience_) {
    state_->changed.wait_for(lock, *patience_, done);
  } else {
    state_->changed.wait(lock, done);
  }
}

}  // namespace kiln
