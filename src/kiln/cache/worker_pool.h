#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <thread>

#include "kiln/cache/fair_queue.h"
#include "kiln/cache/worker.h"

namespace kiln {

// Workers, started as they are needed, behind a queue that is bounded and fair. Thread-safe.
class WorkerPool {
 public:
  // Exactly one of `run` and `refuse` is called. Neither may throw.
  struct Task {
    // Returns what is left to do once the worker counts as free. A caller that it wakes then gets
    // this warm worker again, and starts no other.
    std::function<std::function<void()>(Worker&)> run;
    std::function<void(const Error&)> refuse;
    size_t bytes = 0;  // What the task holds while it waits.
  };

  WorkerPool(WorkerOptions options, CacheObserver& observer);
  ~WorkerPool() { Stop(); }

  void Submit(const std::string& client, Task task);
  // Starts workers in the background until there are `count`, or as many as are allowed.
  void Prestart(int count, const Target& target);
  // Refuses what waits, and interrupts what runs.
  void Stop();

  const WorkerOptions& options() const { return options_; }
  size_t queue_depth() const;

 private:
  struct Seat {
    std::condition_variable wake;
    std::thread thread;
  };

  Seat& AddSeat(std::optional<Target> warm_up);
  void Serve(Seat& seat, std::optional<Target> warm_up);
  void MarkIdle(Seat& seat, const Worker& worker);
  Task Take(Task task);

  WorkerOptions options_;
  CacheObserver& observer_;
  std::atomic<bool> stopping_ = false;

  mutable std::mutex mutex_;
  FairQueue<Task> queue_;
  size_t queued_bytes_ = 0;
  std::list<Seat> seats_;
  std::deque<Seat*> idle_;  // The warmest is at the back.
};

}  // namespace kiln
