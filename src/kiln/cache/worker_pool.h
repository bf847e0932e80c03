#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <thread>

#include "kiln/cache/caller.h"
#include "kiln/cache/fair_queue.h"
#include "kiln/cache/quotas.h"
#include "kiln/cache/worker.h"

namespace kiln {

// Workers, started as they are needed, behind a queue that is bounded and fair. Thread-safe.
class WorkerPool {
 public:
  // Exactly one of `run` and `refuse` is called, unless `prepare` withdraws the task. None may
  // throw.
  struct Task {
    Caller caller;
    // Returns what is left to do once the worker counts as free. A caller that it wakes then gets
    // this warm worker again, and starts no other.
    std::function<std::function<void()>(Worker&)> run;
    std::function<void(const Error&)> refuse;
    size_t bytes = 0;  // What the task holds while it waits.
    // Optional, for I/O that must wait until a worker is free for the task, but must not hold one.
    // It returns at once, and later says from any thread whether the task is still to be run.
    std::function<void(std::function<void(bool)>)> prepare;
  };

  WorkerPool(WorkerOptions options, CacheObserver& observer, Quotas quotas = {});
  ~WorkerPool() { Stop(); }

  void Submit(Task task);
  // Starts workers in the background until there are `count`, or as many as are allowed.
  void Prestart(int count, const Target& target);
  // Refuses the waiting tasks whose callers have left. Their turn would do that too, but later.
  void DropAbandoned();
  // Refuses what waits, and interrupts what runs.
  void Stop();

  const WorkerOptions& options() const { return options_; }
  const Quotas& quotas() const { return quotas_; }
  size_t queue_depth() const;

 private:
  using Lock = std::unique_lock<std::mutex>;
  using TaskPtr = std::shared_ptr<Task>;
  struct Seat {
    std::condition_variable wake;
    std::thread thread;
    const Task* awaited = nullptr;  // The task that it waits to see prepared.
  };

  std::optional<Error> Admit(const Task& task);
  bool WakeSeat();
  bool AddSeat(std::optional<Target> warm_up);
  void Serve(Seat& seat, std::optional<Target> warm_up);
  void Prepare(const TaskPtr& task, Seat& seat, Lock& lock);
  void OnPrepared(const TaskPtr& task, Seat& seat, bool wanted);
  void Run(TaskPtr task, Seat& seat, Worker& worker, Lock& lock);
  void MarkIdle(Seat& seat, bool warm);
  void Retire(const Task& task);
  void Refuse(const std::vector<TaskPtr>& tasks, const Error& error, Lock& lock);

  WorkerOptions options_;
  CacheObserver& observer_;
  const Quotas quotas_;
  std::atomic<bool> stopping_ = false;

  mutable std::mutex mutex_;
  FairQueue<FairQueue<Line<TaskPtr>>> queue_;  // By team, then by client.
  int preparing_ = 0;
  std::deque<TaskPtr> prepared_;
  size_t held_bytes_ = 0;
  std::unordered_map<std::string, int> tasks_of_team_;
  std::list<Seat> seats_;
  std::deque<Seat*> idle_;  // The warmest is at the back.
};

}  // namespace kiln
