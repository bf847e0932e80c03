#include "kiln/cache/task_runner.h"

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

namespace kiln {

struct TaskRunner::State {
  std::mutex mutex;
  std::condition_variable changed;
  std::multimap<Clock::time_point, std::function<void()>> tasks;  // By when they are due.
  int threads = 0;
  int busy = 0;
  bool stopping = false;

  void Serve() {
    std::unique_lock lock(mutex);
    while (!stopping || !tasks.empty()) {
      if (tasks.empty()) {
        changed.wait(lock);
      } else if (const auto due = tasks.begin()->first; !stopping && due > Clock::now()) {
        changed.wait_until(lock, due);
      } else {
        RunFirst(lock);
      }
    }
    --threads;
    changed.notify_all();
  }

  void RunFirst(std::unique_lock<std::mutex>& lock) {
    std::function<void()> task = std::move(tasks.extract(tasks.begin()).mapped());
    ++busy;
    if (!tasks.empty()) changed.notify_one();  // Another thread must now watch the clock.
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
    --busy;
  }
};

TaskRunner::TaskRunner(int max_threads, std::optional<Duration> patience)
    : state_(std::make_shared<State>()), max_threads_(max_threads), patience_(patience) {}

void TaskRunner::Post(std::function<void()> task, Duration delay) {
  const std::shared_ptr<State> state = state_;  // The task may lead to our destruction.
  std::unique_lock lock(state->mutex);
  if (state->stopping) {
    lock.unlock();
    task();
    return;
  }
  state->tasks.emplace(Clock::now() + delay, std::move(task));
  if (state->threads < max_threads_ && std::ssize(state->tasks) > state->threads - state->busy) {
    std::thread([state] { state->Serve(); }).detach();
    ++state->threads;
  }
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
