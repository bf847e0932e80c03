#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "kiln/runtime/host/ieee_mode.h"
#include "tests/runtime/handmade.h"

namespace kiln::test {
namespace {

// Adds 1 to each element of its output, if it has aligned thread scratch and keeps subnormals.
Artifact Counter(int64_t tasks) {
  const HostKernel count = [](const uint64_t* words, int64_t first, int64_t last, void* scratch) {
    const bool sound = scratch != nullptr && reinterpret_cast<uint64_t>(scratch) % 64 == 0 &&
                       _MM_GET_FLUSH_ZERO_MODE() == _MM_FLUSH_ZERO_OFF;
    for (int64_t i = first; i < last; ++i) reinterpret_cast<int32_t*>(words[1])[i] += sound ? 1 : 0;
  };
  Handmade made(0);
  const Slot extent = made.Constant(tasks);
  const Slot work = made.Constant(1 << 30);
  made.plan.outputs = {{.dtype = kI32, .shape = {extent}}};
  Step& step = made.Launch(count, extent, {{Kind::kOutput, 0}});
  step.work = work;
  step.thread_scratch = extent;
  return made.artifact;
}

bool RunsEachTaskOnce(int64_t tasks, const LaunchOptions& options) {
  std::vector<int32_t> counts(tasks);
  Kernel(Counter(tasks)).Launch({}, Ints(counts), options);
  return std::ranges::count(counts, 1) == tasks;
}

TEST_CASE("each task runs once, on any number of threads") {
  for (const int threads : {0, 1, 2, 7}) {
    for (const int tasks : {1, 2, 6, 57, 1000})
      CHECK(RunsEachTaskOnce(tasks, {.threads = threads}));
  }
}

TEST_CASE("the caller's parallel-for replaces OpenMP, and may launch while it waits") {
  int jobs = 0;
  const auto run = [](void* context, int count, void (*job)(void*, int), void* state) {
    *static_cast<int*>(context) = count;
    for (int i = count - 1; i >= 0; --i) {
      CHECK(RunsEachTaskOnce(3, {.threads = 1}));
      job(state, i);
    }
  };
  CHECK(RunsEachTaskOnce(1000, {.parallel_for = {run, &jobs}, .threads = 9}));
  CHECK(jobs == 9);
}

TEST_CASE("a caller's flush-to-zero mode is set aside and restored") {
  using host::IeeeMode;
  const unsigned flush_to_zero = Target::Host().is_arm() ? 1 << 24 : 1 << 15;
  const unsigned usual = IeeeMode::Read();
  IeeeMode::Write(usual | flush_to_zero);
  const bool sound = RunsEachTaskOnce(100, {});
  const unsigned mode = IeeeMode::Read();
  IeeeMode::Write(usual);
  CHECK(sound);
  CHECK((mode & flush_to_zero) != 0);
}

TEST_CASE("a forked process can launch") {
  REQUIRE(RunsEachTaskOnce(100, {.threads = 2}));
  const pid_t child = fork();
  if (child == 0) {
    alarm(10);
    _exit(RunsEachTaskOnce(100, {.threads = 2}) ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
}

TEST_CASE("threads share a kernel") {
  const Kernel kernel(Reversal(64));
  std::atomic<int> wrong = 0;
  const auto work = [&](int count) {
    for (int round = 0; round < 500; ++round) {
      const std::vector<int32_t> x(count + round % 2, round);
      std::vector<int32_t> y(x.size());
      kernel.Launch(Ints(x), Ints(y), {.scalars = kTimesOne});
      if (y != x) ++wrong;
    }
  };
  {
    const std::jthread first(work, 5);
    const std::jthread second(work, 500);
  }
  CHECK(wrong == 0);
}

}  // namespace
}  // namespace kiln::test
