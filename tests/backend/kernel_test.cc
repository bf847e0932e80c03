#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "kiln/codegen/ir/math.h"
#include "kiln/jit/compile_kernels.h"
#include "kiln/runtime/artifact.h"
#include "tests/backend/harness.h"

namespace kiln::testing {
namespace {

using ir::Value;

constexpr int kLength = 256;
constexpr int kWarp = 32;

using Body = std::function<void(ir::Builder&, ir::MemoryId input, ir::MemoryId output)>;

// One task, or one block, from an input to an output that starts as zeros.
ScheduledProgram Single(const Target& target, DType dtype, int threads, const Body& body) {
  ir::Builder builder(target);
  const ir::MemoryId input = builder.Declare({.dtype = dtype, .argument = 0});
  const ir::MemoryId output = builder.Declare({.dtype = dtype, .argument = 1});
  builder.For(0, kLength, 1, [&](Value i) { builder.Store(output, i, builder.Bits({dtype}, 0)); });
  if (target.is_cuda()) builder.Barrier();
  body(builder, input, output);
  return OneLaunch(builder.Finish(2, {.threads = threads}), 1, kLength, {&dtype, 1}, {&dtype, 1});
}

// Checks the output when element i of the input holds the bits i.
void Expect(const Target& target, const ScheduledProgram& program,
            const std::function<uint64_t(int)>& expected) {
  const Array input = MakeArray(program.plan.inputs[0].dtype, kLength, std::identity());
  const Array output = Run(program, target, {&input, 1})[0];
  int i = 0;
  while (i < kLength && BitsAt(output, i) == expected(i)) ++i;
  CAPTURE(target.ToString(), ToString(program.kernels[0]));
  CHECK(i == kLength);
}

// Copies parts of the input under lane masks and scalar ones, with a gather and a scatter.
ScheduledProgram MaskedCopy(const Target& target, DType dtype, int lanes) {
  return Single(
      target, dtype, 1, [&](ir::Builder& builder, ir::MemoryId input, ir::MemoryId output) {
        const int alignment = std::min(SizeOf(dtype) * lanes, 64);
        builder.For(0, kLength / 2, lanes, [&](Value i) {
          const Value at = i + builder.LaneIndex({kI32, lanes});
          const Value low = builder.Load(input, i, lanes, {at < 67, alignment});
          builder.Store(output, i, low, {at < 99, alignment, ir::Hint::kStreaming});
          builder.Fence();
          const Value reversed = builder.Load(input, 255 - at, lanes, {.mask = Ne(at, 5)});
          builder.Store(output, Convert(at * 2 % 64 + 128, kU32), reversed, {.mask = at < 31});
          builder.Store(output, i + 192, builder.Load(input, i, lanes, {i < 32 + lanes}), {i < 64});
          builder.Prefetch(input, i + 100000);
        });
      });
}

TEST_CASE("masked lanes load as 0 and store nothing") {
  const Target target = EachTarget();
  const DType dtype = GENERATE(kI8, kBF16, kF32, kF64);
  const int lanes = GENERATE(1, 2, 16);
  Expect(target, MaskedCopy(target, dtype, lanes), [&](int i) {
    if (i < 128) return i < 67 ? i : 0;
    if (i >= 192) return i - 192 < 32 + lanes ? i - 192 : 0;
    const int from = (i - 128) / 2;
    return i % 2 == 0 && from != 5 && from < 31 ? 255 - from : 0;
  });
}

TEST_CASE("shuffles, selects, variables and local arrays move lanes of any size") {
  const Target target = EachTarget();
  const DType dtype = GENERATE(kF8E4M3FN, kI16, kBF16, kF32, kU64);
  const auto body = [&](ir::Builder& builder, ir::MemoryId input, ir::MemoryId output) {
    const ir::MemoryId local = builder.Local(dtype, 32);
    const ir::Access aligned{.alignment = 8};
    builder.For(
        0, 32, 8, [&](Value i) { builder.Store(local, i, builder.Load(input, i, 8, aligned)); }, 4);
    const Value rows[] = {builder.Load(local, 0, 8), builder.Load(local, 8, 8),
                          builder.Load(local, 16, 8)};
    const ir::Variable row = builder.Var(rows[0]);
    builder.If(builder.Argument(0, kU64) > 0,
               [&] { row.Set(Shuffle(rows, {4, 5, 6, 7, 16, 17, 18, 19})); });
    builder.Store(output, 0, row.Get(), aligned);
    builder.Store(output, 8, Shuffle(rows, {23, 1, 9, 9, 3, 2, 20, 11}), aligned);
    builder.Store(output, 16, Select(builder.LaneIndex({kI32, 8}) < 3, rows[1], rows[2]), aligned);
    builder.Store(output, 24,
                  Bitcast(Lanes(Bitcast(rows[2], kU32), SizeOf(dtype), SizeOf(dtype)), dtype));
  };
  constexpr std::array kExpected = {4,  5,  6, 7, 16, 17, 18, 19, 23, 1,  9,  9,  3,  2,
                                    20, 11, 8, 9, 10, 19, 20, 21, 22, 23, 20, 21, 22, 23};
  Expect(target, Single(target, dtype, 1, body), [&](int i) { return i < 28 ? kExpected[i] : 0; });
}

TEST_CASE("loops, branches and breaks nest") {
  const Target target = EachTarget();
  const auto collatz = [](ir::Builder& builder, ir::MemoryId input, ir::MemoryId output) {
    builder.For(
        0, kLength, 1,
        [&](Value i) {
          const ir::Variable n = builder.Var(builder.Load(input, i));
          builder.Loop([&] {
            builder.BreakIf(n.Get() <= 1);
            builder.If(
                Eq(n.Get() % 2, 0), [&] { n.Set(n.Get() / 2); }, [&] { n.Set(3 * n.Get() + 1); });
            builder.AtomicAdd(output, i, builder.Constant(kI32, 1.0));
          });
        },
        /*unroll=*/3);
  };
  Expect(target, Single(target, kI32, 1, collatz), [](int n) {
    int steps = 0;
    for (; n > 1; ++steps) n = n % 2 == 0 ? n / 2 : 3 * n + 1;
    return steps;
  });
}

// Reverses the threads' values through shared memory, then swaps those of neighbours.
ScheduledProgram Exchange(const Target& target, DType dtype) {
  return Single(target, dtype, 2 * kWarp,
                [&](ir::Builder& builder, ir::MemoryId input, ir::MemoryId output) {
                  const ir::MemoryId shared = builder.Shared(dtype, kLength);
                  const Value thread = builder.Thread();
                  builder.Store(shared, thread * 4, builder.Load(input, thread * 4, 4));
                  builder.Barrier();
                  const Value mirrored = builder.Load(shared, (63 - thread) * 4, 4);
                  builder.Store(output, thread * 4, WarpShuffle(mirrored, thread % kWarp ^ 1));
                });
}

TEST_CASE("a block's threads exchange values") {
  const Target target = EachTarget();
  if (!target.is_cuda()) return;
  const DType dtype = GENERATE(kI8, kF16, kF32, kF64);
  Expect(target, Exchange(target, dtype), [](int i) { return i ^ (62 * 4); });
}

ScheduledProgram Activations(const Target& target, DType narrow) {
  return MapProgram(target, 2, kBatch, std::array{narrow}, [&](const Values& x) {
    const Value gelu = ir::Elementwise(Op::kGelu, Convert(x[0], kF32));
    const Value max = ir::FoldCombine(FoldKind::kMax, gelu, ir::Elementwise(Op::kSin, gelu));
    return Values{Convert(max, narrow), Convert(max, kF16), Convert(max, kBF16),
                  Convert(max, kF8E5M2)};
  });
}

TEST_CASE("kernels compile for every GPU") {
  const Target target{Target::Kind::kCuda, GENERATE(75, 80, 86, 87, 89, 90, 100, 103, 120, 121)};
  ScheduledProgram program = Activations(target, kF8E4M3FN);
  program.kernels.push_back(MaskedCopy(target, kBF16, 8).kernels[0]);
  program.kernels.push_back(Exchange(target, kF64).kernels[0]);
  if (target.gpu().has_clusters) program.kernels.back().block.cluster = 2;
  const Artifact artifact = CompileScheduled(program, target);
  for (const CudaKernel& kernel : artifact.cuda_kernels) {
    const CudaModule& module = artifact.cuda_modules[kernel.module];
    CHECK(module.cubin.starts_with("\177ELF"));
    CHECK(module.ptx.find(".entry " + kernel.name) != std::string::npos);
  }
  CHECK(artifact.cuda_kernels[2].shared_bytes == kLength * sizeof(double));
}

TEST_CASE("an input that may be an output is read coherently, ahead of earlier stores") {
  const Target target{Target::Kind::kCuda, 90};
  ScheduledProgram program =
      Single(target, kF32, 1, [](ir::Builder& builder, ir::MemoryId input, ir::MemoryId output) {
        for (const int i : {0, 1}) builder.Store(output, i, builder.Load(input, i));
      });
  CHECK(EmitKernels(program, target)[0].find("ld.global.nc") != std::string::npos);
  program.plan.aliases = {{.output = 0, .input = 0}};
  const std::string text = EmitKernels(program, target)[0];
  CHECK(text.find(".nc") == std::string::npos);
  CHECK(text.rfind("ld.global") < text.find("st.global", text.find("ld.global")));
}

TEST_CASE("a program gives the same bytes whatever was compiled before it") {
  const Target target = Target::Parse(GENERATE("host:x86-64", "host:x86-64-v4", "cuda:sm_90"));
  const auto compile = [&](DType dtype) {
    return SerializeArtifact(CompileScheduled(Activations(target, dtype), target));
  };
  const std::string first = compile(kBF16);
  CHECK(compile(kF16) != first);
  CHECK(compile(kBF16) == first);
}

}  // namespace
}  // namespace kiln::testing
