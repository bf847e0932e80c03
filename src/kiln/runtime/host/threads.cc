#include "kiln/runtime/host/threads.h"

#include <omp.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <exception>
#include <semaphore>
#include <thread>

#include "kiln/runtime/fork.h"
#include "kiln/runtime/host/ieee_mode.h"
#include "kiln/runtime/memory.h"

namespace kiln::host {
namespace {

// Below twice this, waking a second thread costs more than it saves.
constexpr int64_t kWorkPerThread = 48 << 10;
constexpr int64_t kRangesPerThread = 8;
constexpr int kMostThreads = 256;
constexpr int kNeighboursHelped = 3;

// Calls `ranges(run)`, in which `run(first, last)` runs those tasks on this thread.
void RunHere(const Tasks& tasks, auto ranges) {
  thread_local Arena arena;
  const IeeeMode mode;
  const bool has_scratch = tasks.thread_scratch_bytes != 0;
  std::byte* scratch = has_scratch ? arena.Get(tasks.thread_scratch_bytes) : nullptr;
  ranges([&](int64_t first, int64_t last) { tasks.kernel(tasks.arguments, first, last, scratch); });
  if (has_scratch) arena.Trim();
}

// Each worker owns a contiguous share of the tasks, so that one kernel finds in a core's cache what
// the kernel before it left there. It takes its share range by range, then helps its neighbours.
class Team {
 public:
  Team(const Tasks& tasks, int workers) : tasks_(tasks), workers_(workers) {
    // Short ranges cost little when they are worth a cache miss on the counter.
    const int64_t ranges =
        std::clamp<int64_t>(tasks.work / (kWorkPerThread * workers), 1, kRangesPerThread);
    range_ = (tasks.count + workers * ranges - 1) / (workers * ranges);
    for (int worker = 0; worker < workers; ++worker) shares_[worker].next = ShareStart(worker);
  }

  void Work(int worker) noexcept {
    try {
      RunHere(tasks_, [&](auto run) {
        for (int i = 0; i <= std::min(kNeighboursHelped, workers_ - 1); ++i) {
          Drain((worker + i) % workers_, run);
        }
      });
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  void RethrowFailure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  struct alignas(64) Share {
    int64_t next;  // Left uninitialized, unlike a std::atomic: most shares go unused.
  };

  int64_t ShareStart(int worker) const {
    return tasks_.count / workers_ * worker + tasks_.count % workers_ * worker / workers_;
  }

  void Drain(int owner, auto run) {
    const std::atomic_ref next(shares_[owner].next);
    const int64_t end = ShareStart(owner + 1);
    while (true) {
      const int64_t first = next.fetch_add(range_, std::memory_order_relaxed);
      if (first >= end) return;
      run(first, std::min(first + range_, end));
    }
  }

  const Tasks& tasks_;
  int workers_;
  int64_t range_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  std::array<Share, kMostThreads> shares_;
};

// Runs workers [first, last) on this thread and its OpenMP pool.
void RunOnPool(Team& team, int first, int last, int threads) {
  // Always the whole pool: libgomp ends the threads that a smaller team leaves out.
#pragma omp parallel num_threads(threads)
  for (int worker = first + omp_get_thread_num(); worker < last; worker += omp_get_num_threads()) {
    team.Work(worker);
  }
}

// In libgomp a pool belongs to a thread. One that has forked would wait for ever for a pool that
// it had before, and nothing tells whether it had one. So a new thread's pool helps it instead.
class Deputy {
 public:
  Deputy() {
    std::thread([this] {
      while (true) {
        started_.acquire();
        RunOnPool(*team_, 1, workers_, threads_ - 1);
        finished_.release();
      }
    }).detach();
  }

  void Run(Team& team, int workers, int threads) {
    team_ = &team;
    workers_ = workers;
    threads_ = threads;
    started_.release();
    team.Work(0);
    finished_.acquire();
  }

 private:
  Team* team_ = nullptr;
  int workers_ = 0;
  int threads_ = 0;
  std::binary_semaphore started_{0};
  std::binary_semaphore finished_{0};
};

int ThreadCount(const LaunchOptions& options) {
  if (options.parallel_for.run == nullptr && ForkDepth() != 0) return 1;
  return options.threads > 0 ? options.threads : omp_get_max_threads();
}

}  // namespace

void RunTasks(const Tasks& tasks, const LaunchOptions& options) {
  const int64_t useful =
      std::min<int64_t>({tasks.count, tasks.work / kWorkPerThread, kMostThreads});
  const int threads = useful > 1 ? ThreadCount(options) : 1;
  if (threads == 1) {
    RunHere(tasks, [&](auto run) { run(0, tasks.count); });
    return;
  }
  const int workers = static_cast<int>(std::min<int64_t>(threads, useful));
  Team team(tasks, workers);
  if (const auto& [run, context] = options.parallel_for; run != nullptr) {
    const auto job = [](void* state, int worker) { static_cast<Team*>(state)->Work(worker); };
    run(context, workers, job, &team);
  } else if (ForkedBeforeLoading()) {
    static auto& deputy = *new Deputy;  // Only a process's first thread gets here.
    deputy.Run(team, workers, threads);
  } else {
    RunOnPool(team, 0, workers, threads);
  }
  team.RethrowFailure();
}

}  // namespace kiln::host
