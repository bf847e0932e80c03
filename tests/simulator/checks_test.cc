// Hand-made kernels with one flaw each, beside the same kernels without it.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <numeric>

#include "tests/simulator/machine/simulator.h"

namespace kiln::simulator {
namespace {

using Catch::Matchers::ContainsSubstring;
using ir::MemoryId;
using ir::Value;

constexpr int kThreads = 64;
constexpr int64_t kSize = 2 * kThreads;
constexpr int32_t kPoisoned = -1;

// Two blocks, which read x = 0, 1, 2, ... and write y.
struct Rig {
  // Gives y.
  std::vector<int32_t> Run(int cluster = 1) {
    plan.AddLaunch(b, {"handmade", 2, 0, {.threads = kThreads, .cluster = cluster}});
    std::vector<int32_t> input(kSize);
    std::iota(input.begin(), input.end(), 0);
    std::vector<int32_t> output(kSize);
    Load(plan.Finish(), plan.target())
        ->Launch({DenseTensor(input.data(), kI32, {&kSize, 1}, kDevice)},
                 {DenseTensor(output.data(), kI32, {&kSize, 1}, kDevice)});
    return output;
  }

  std::string ViolationOf(int cluster = 1) {
    try {
      Run(cluster);
    } catch (const Violation& violation) {
      return violation.what();
    }
    return "none";
  }

  void Give(Value value) { b.Store(y, position, value); }

  PlanBuilder plan{Target::Parse("cuda:sm_90"), 0};
  KernelBuilder b{plan};
  MemoryId x = b.Bind(plan.AddInput({kI32, {kSize}}));
  MemoryId y = b.Bind(plan.AddOutput({kI32, {kSize}}));
  MemoryId shared = b.Shared(kI32, kThreads);
  Value thread = b.Thread();
  Value position = b.Block() * kThreads + thread;
};

#define CHECK_VIOLATION(text, ...) CHECK_THAT(ViolationOf(__VA_ARGS__), ContainsSubstring(text))

TEST_CASE_METHOD(Rig, "a violation names the kernel, the instruction and the thread") {
  Give(b.Load(x, position + 1));
  const std::string message = ViolationOf();
  CHECK_THAT(message, ContainsSubstring("kernel 0 (handmade)") && ContainsSubstring("= load m0"));
  CHECK_THAT(message, ContainsSubstring("block 1, thread 63: accesses 4 bytes at byte 512 of "
                                        "input 0, which is outside its bytes [0, 512)"));
}

TEST_CASE_METHOD(Rig, "an access stays within its memory") {
  SECTION("masked") {
    Give(b.Load(x, position + 1, 1, {.mask = position + 1 < kSize}));
    const std::vector<int32_t> result = Run();
    CHECK((result[kSize - 2] == kSize - 1 && result[kSize - 1] == 0));
    return;
  }
  SECTION("before an output") { b.Store(y, position - 1, thread); }
  SECTION("the last lane") { b.Store(y, position, Splat(thread, 2)); }
  SECTION("a gather") { Give(Lane(b.Load(x, b.LaneIndex({kI32, 4}) * 50), 0)); }
  SECTION("shared") { Give(b.Load(shared, thread + 1)); }
  SECTION("local") { Give(b.Load(b.Local(kI32, 4), thread)); }
  SECTION("scratch") { Give(b.Load(b.Bind(plan.AddTemporary(kI32, kThreads)), position)); }
  SECTION("in PTX") {
    b.Assembly("red.global.add.u32 [%0], %1;", {}, std::array{b.Address(y, position + 1), thread});
  }
  CHECK_VIOLATION("is outside its bytes");
}

TEST_CASE_METHOD(Rig, "an input is not written") {
  b.Store(x, position, thread);
  CHECK_VIOLATION("writes to input 0");
}

TEST_CASE_METHOD(Rig, "an access is as aligned as it claims") {
  SECTION("its offset") {
    Give(Lane(b.Load(x, thread * 2 % 100, 4, {.alignment = 16}), 0));
    CHECK_VIOLATION("thread 1: accesses 16 bytes at byte 8 of input 0, which is aligned to 8");
  }
  SECTION("its array, wherever that happens to lie") {
    Give(Lane(b.Load(b.Shared(kI32, 4, /*alignment=*/4), 0, 4, {.alignment = 16}), 0));
    CHECK_VIOLATION("which is aligned to 4, and claims an alignment of 16");
  }
}

TEST_CASE_METHOD(Rig, "every thread reaches a barrier or a shuffle") {
  SECTION("part of a warp") {
    b.If(thread < 40, [&] { b.Barrier(); });
    CHECK_VIOLATION("thread 40: does not get here, though others of its warp do");
  }
  SECTION("a warp that exits") {
    b.If(thread < 32, [&] { b.Barrier(); });
    CHECK_VIOLATION("thread 32: does not get here, though others of its block do");
  }
  SECTION("two barriers") {
    b.If(thread < 32, [&] { b.Barrier(); }, [&] { b.Barrier(); });
    CHECK_VIOLATION("does not get here");
  }
  SECTION("a shuffle after a thread has left the loop") {
    b.For(0, thread % 2 + 1, 1, [&](Value i) { Give(WarpShuffle(i + thread, 1)); });
    CHECK_VIOLATION("thread 0: does not get here");
  }
}

TEST_CASE_METHOD(Rig, "threads that diverge meet again") {
  const ir::Variable sum = b.Var(b.Bits({kI32}, 0));
  b.For(0, thread, 1, [&](Value i) {
    b.If(Eq(i % 2, 0), [&] { sum.Set(sum.Get() + i); }, [&] { b.BreakIf(i > thread / 2); });
  });
  Give(WarpShuffle(sum.Get(), thread ^ 1));
  const std::vector<int32_t> result = Run();
  for (int t = 0; t < kThreads; ++t) {
    int wanted = 0;
    for (int i = 0; i < t && (i % 2 == 0 || i <= t / 2); ++i) wanted += i % 2 == 0 ? i : 0;
    CHECK(result[t ^ 1] == wanted);
  }
}

TEST_CASE_METHOD(Rig, "threads exchange words only across a barrier that holds both") {
  const int distance = GENERATE(1, kWarpSize);
  const std::string between = GENERATE("nothing", "shuffle", "warp", "block");
  const bool reads_first = GENERATE(false, true);
  CAPTURE(distance, between, reads_first);
  const auto write = [&] { b.Store(shared, thread, thread); };
  const auto read = [&] { Give(b.Load(shared, thread ^ distance)); };
  reads_first ? read() : write();
  if (between == "shuffle") Give(WarpShuffle(thread, 0));
  if (between == "warp") b.Assembly("bar.warp.sync -1;");
  if (between == "block") b.Barrier();
  reads_first ? write() : read();
  if (between == "block" || (between == "warp" && distance == 1)) {
    CHECK(Run()[2] == (reads_first ? kPoisoned : 2 ^ distance));
  } else {
    CHECK_VIOLATION("races with the");
  }
}

TEST_CASE_METHOD(Rig, "a write waits for every reader, and not only for the last") {
  Give(b.Load(shared, 0));
  b.Assembly("bar.warp.sync -1;");
  b.If(Eq(thread, kThreads - 1), [&] { b.Store(shared, 0, thread); });
  CHECK_VIOLATION("block 0, thread 63: its write at byte 0 of shared array m2 races with the read");
}

TEST_CASE_METHOD(Rig, "threads share a word only to write one value, or in atomics") {
  const Value one = b.Bits({kI32}, 1);
  SECTION("different values") {
    b.Store(shared, 0, thread);
    b.Barrier();
    Give(b.Load(shared, 0));
    CHECK_VIOLATION("races with the write");
  }
  SECTION("an atomic beside a write") {
    b.Store(shared, 0, one);
    b.AtomicAdd(shared, 0, one);
    CHECK_VIOLATION("its atomic");
  }
  SECTION("a read beside an atomic") {
    b.AtomicAdd(shared, 0, one);
    Give(b.Load(shared, 0));
    CHECK_VIOLATION("races with the atomic");
  }
  SECTION("sound") {
    b.Store(shared, 0, one);
    b.Barrier();
    b.AtomicAdd(shared, 0, one);
    b.Barrier();
    Give(b.Load(shared, 0));
    CHECK(Run() == std::vector(kSize, kThreads + 1));
  }
}

TEST_CASE_METHOD(Rig, "memory starts poisoned, in every block") {
  MemoryId memory = shared;
  Value own = thread;
  SECTION("shared") {}
  SECTION("local") { memory = b.Local(kI32, kThreads); }
  SECTION("scratch") { memory = b.Bind(plan.AddTemporary(kI32, kSize)), own = position; }
  Give(b.Load(memory, own));
  b.Store(memory, own, thread);
  CHECK(Run() == std::vector(kSize, kPoisoned));
}

TEST_CASE_METHOD(Rig, "an asynchronous copy lands only when it is awaited") {
  const bool waits = GENERATE(false, true);
  const MemoryId tile = b.Shared(kI32, 4 * kThreads);
  const Value source = b.Emit({.opcode = ir::Opcode::kAddress,
                               .type = {kU64},
                               .operands = {(thread % 2 * 4).id()},
                               .memory = x.index,
                               .alignment = 16});
  b.Assembly("cp.async.cg.shared.global [%0], [%1], 16, 8; cp.async.commit_group;", {},
             std::array{b.Address(tile, thread * 4), source});
  b.Assembly(Format("cp.async.wait_group {};", waits ? 0 : 1));
  b.Barrier();
  Give(b.Load(tile, thread));
  const std::vector<int32_t> result = Run();
  CHECK(std::vector(result.begin(), result.begin() + 8) ==
        (waits ? std::vector{0, 1, 0, 0, 4, 5, 0, 0} : std::vector(8, kPoisoned)));
}

TEST_CASE_METHOD(Rig, "a block may wait for an earlier one, but not for a later") {
  const int poster = GENERATE(0, 1);
  const BufferId flag = plan.AddTemporary(kI32, 1);
  plan.AddZero(flag);
  const ir::Access shared_by_blocks{.hint = ir::Hint::kVolatile};
  // Its other warp waits too.
  b.If(Eq(position, poster * kThreads + kWarpSize),
       [&] { b.Store(b.Bind(flag), 0, thread, shared_by_blocks); });
  b.Loop([&] { b.BreakIf(Ne(b.Load(b.Bind(flag), 0, 1, shared_by_blocks), 0)); });
  CHECK_VIOLATION(poster == 0 ? "none" : "waits for a store that no earlier block has made");
}

TEST_CASE_METHOD(Rig, "a block writes to another only while that one runs") {
  const auto meet = [&] { b.Assembly("barrier.cluster.arrive; barrier.cluster.wait;"); };
  const auto send = [&] {
    b.Assembly(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        " st.shared::cluster.b32 [remote], %2; }",
        {}, std::array{b.Address(shared, thread), b.Block() ^ 1, position});
  };
  SECTION("sound") {
    meet(), send(), meet(), Give(b.Load(shared, thread));
    CHECK(Run(2)[5] == kThreads + 5);
  }
  SECTION("too early") {
    send(), meet();
    CHECK_VIOLATION("may not have started", 2);
  }
  SECTION("too late") {
    meet(), send();
    CHECK_VIOLATION("may have exited", 2);
  }
  SECTION("a relaxed barrier orders nothing") {
    meet(), send();
    b.Assembly("barrier.cluster.arrive.relaxed; barrier.cluster.wait;");
    Give(b.Load(shared, thread));
    CHECK_VIOLATION("races with the write", 2);
  }
  SECTION("a block that never arrives") {
    b.If(Eq(b.Block(), 0), meet);
    CHECK_VIOLATION("never arrives", 2);
  }
}

TEST_CASE_METHOD(Rig, "an mbarrier orders only those who wait for its phase") {
  const MemoryId word = b.Shared(kU64, 1);
  const Value barrier = b.Address(word, b.Constant(kI32, 0));
  const auto run = [&](int arrivals, int parity) {
    b.If(Eq(thread, 0), [&] {
      b.Assembly(Format("mbarrier.init.shared::cta.b64 [%0], {};", arrivals), {}, {&barrier, 1});
    });
    b.Barrier();
    b.Store(shared, thread, thread);
    b.Assembly("mbarrier.arrive.shared::cta.b64 _, [%0];", {}, {&barrier, 1});
    b.Assembly(Format("{{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, "
                      "[%0], {}; @!done bra again;}}",
                      parity),
               {}, {&barrier, 1});
    Give(b.Load(shared, kThreads - 1 - thread));
  };
  SECTION("right") {
    run(kThreads, 0);
    CHECK(Run()[0] == kThreads - 1);
  }
  SECTION("the phase before") {
    run(kThreads + 1, 1);
    CHECK_VIOLATION("races with");
  }
  SECTION("too few arrive") {
    run(kThreads + 1, 0);
    CHECK_VIOLATION("waits at a barrier that never opens");
  }
}

TEST_CASE_METHOD(Rig, "only an active thread's divisor counts") {
  const bool is_guarded = GENERATE(false, true);
  b.If(is_guarded ? thread > 0 : Value(), [&] { Give(100 / thread); });
  CHECK_VIOLATION(is_guarded ? "none" : "thread 0: divides by 0");
}

TEST_CASE_METHOD(Rig, "a fault and a lacking instruction are not violations") {
  SECTION("fault") {
    b.FaultIf(Eq(b.Load(x, position), 70), "seventy");
    CHECK_THROWS_WITH(Run(), "seventy");
  }
  SECTION("unsupported") {
    b.Assembly("griddepcontrol.wait;");
    CHECK_THROWS_AS(Run(), Unsupported);
  }
}

}  // namespace
}  // namespace kiln::simulator
