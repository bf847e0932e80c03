#include <array>
#include <numeric>

#include "kiln/runtime/formulas.h"
#include "tests/runtime/handmade.h"

namespace kiln::test {
namespace {

using Values = std::vector<int32_t>;
using enum Formula::Op;

TEST_CASE("formulas round as their names say, and report overflow") {
  const auto evaluate = [](Formula::Op op, int64_t a, int64_t b) -> std::optional<int64_t> {
    std::array<int64_t, 3> table{a, b, 0};
    if (!EvaluateFormulas({.symbol_count = 2, .formulas = {{op, 0, 1}}}, table)) return {};
    return table[2];
  };
  CHECK(evaluate(kFloorDiv, 7, 2) == 3);
  CHECK(evaluate(kFloorDiv, -7, 2) == -4);
  CHECK(evaluate(kCeilDiv, 7, 2) == 4);
  CHECK(evaluate(kCeilDiv, -7, 2) == -3);
  CHECK(evaluate(kCeilDiv, 7, 0) == 0);
  CHECK(evaluate(kCeilLog2, 8, 0) == 3);
  CHECK(evaluate(kCeilLog2, 9, 0) == 4);
  CHECK(!evaluate(kMul, INT64_MAX, 2));
  CHECK(!evaluate(kAdd, INT64_MAX, 1));
  CHECK(!evaluate(kFloorDiv, INT64_MIN, -1));
}

TEST_CASE("one kernel serves every extent") {
  const Kernel kernel(Reversal());
  const std::vector<Number> scalars = {-2.0};
  for (const int count : {3, 0, 1, 100'001, 3}) {
    Values x(count);
    std::iota(x.begin(), x.end(), 0);
    Values y(count);
    kernel.Launch(Ints(x), Ints(y), {.scalars = scalars});
    Values wanted;
    for (int i = count - 1; i >= 0; --i) wanted.push_back(-2 * i);
    CHECK(y == wanted);
  }
}

TEST_CASE("a bad launch names the tensor and writes nothing") {
  const Kernel kernel(Reversal(), {{"x"}, {"y"}});
  const Values data = {1, 2, 3, 4};
  Values result(4);
  Ints x(data);
  Ints y(result);
  std::vector<Number> scalars = kTimesOne;
  int64_t stride = 2;
  std::string wanted;
  const auto blame = [&](const char* name, const char* cause) { wanted = Quote(name) + cause; };
  SECTION("dtype") { x.view.dtype = ToDLPack(kF32), blame("x", " has dtype f32"); }
  SECTION("rank") { x.view.ndim = 0, blame("x", " has rank 0"); }
  SECTION("symbol") { y.extent = 3, blame("y", " has shape [3], but the kernel takes [4]"); }
  SECTION("negative extent") { x.extent = -1, blame("x", " has shape [-1]"); }
  SECTION("too large") { x.extent = int64_t{1} << 48, wanted = "2^48"; }
  SECTION("device") { y.view.device = {kDLCUDA, 1}, blame("y", " is on GPU 1"); }
  SECTION("input strides") { x.view.strides = &stride, blame("x", " has strides [2]"); }
  SECTION("output strides") { y.view.strides = &stride, blame("y", " has strides [2]"); }
  SECTION("null") { x.view.data = nullptr, blame("x", " has no data"); }
  SECTION("no scalar") { scalars.clear(), wanted = "takes 1 scalar, but got 0"; }
  SECTION("fractional scalar") { scalars = {0.5}, wanted = "scalar 0 is 0.5"; }
  SECTION("wide scalar") { scalars = {int64_t{128}}, wanted = "fits i8"; }
  CHECK_THROWS_WITH(kernel.Launch(x, y, {.scalars = scalars}), ContainsSubstring(wanted));
  CHECK(result == Values(4));
}

TEST_CASE("a stride does not matter along an extent of 1") {
  const Values data = {7};
  Values result(1);
  Ints x(data);
  int64_t stride = 99;
  x.view.strides = &stride;
  Kernel(Reversal()).Launch(x, Ints(result), {.scalars = kTimesOne});
  CHECK(result == data);
}

TEST_CASE("a launch that breaks a requirement is refused each time") {
  Artifact artifact = Reversal();
  Plan& plan = artifact.plan;
  const auto slot = static_cast<Slot>(1 + plan.formulas.size());
  plan.formulas.insert(plan.formulas.end(), {{kConstant, -2}, {kAdd, 0, slot}});
  plan.requirements = {{slot + 1, "needs two elements"}};
  const Kernel kernel(artifact);
  for (int attempt = 0; attempt < 2; ++attempt) {
    CHECK_THROWS_WITH(Call(kernel, Ints(nullptr, 1)), "needs two elements");
  }
  CHECK(Call(kernel, Ints(nullptr, 2)).output_shape(0)[0] == 2);
}

TEST_CASE("any alignment and any overlap give the right result") {
  constexpr int kCount = 20;
  for (const uint32_t alignment : {4, 64}) {
    const Kernel kernel(Reversal(alignment));
    for (const int from : {0, 1, 16, 32}) {
      for (const int to : {0, 3, 16, 36}) {
        alignas(64) std::array<int32_t, 64> memory{};
        std::iota(memory.begin(), memory.end(), 0);
        auto wanted = memory;
        for (int i = 0; i < kCount; ++i) wanted[to + i] = from + kCount - 1 - i;
        kernel.Launch(Ints(&memory[from], kCount), Ints(&memory[to], kCount),
                      {.scalars = kTimesOne});
        CHECK(memory == wanted);
      }
    }
  }
}

TEST_CASE("an allowed alias runs in place, and other overlaps use the caller's allocator") {
  struct Counts {
    alignas(256) std::array<std::byte, 1024> memory;
    int allocated = 0;
    int released = 0;
  } counts;
  const Allocator allocator{[](void* context, size_t) -> void* {
                              ++static_cast<Counts*>(context)->allocated;
                              return &static_cast<Counts*>(context)->memory[1];
                            },
                            [](void* context, void*) { ++static_cast<Counts*>(context)->released; },
                            &counts};
  Artifact artifact = Reversal();
  artifact.plan.aliases = {{0, 0}};
  const Kernel kernel(artifact);
  Values data = {1, 2, 3};
  const LaunchOptions options{.scalars = kTimesOne, .allocator = allocator};
  kernel.Launch(Ints(data.data(), 1), Ints(data.data(), 1), options);
  CHECK(counts.allocated == 0);
  kernel.Launch(Ints(data.data(), 2), Ints(&data[1], 2), options);
  CHECK(data == Values{1, 2, 1});
  CHECK((counts.allocated == 1 && counts.released == 1));
}

TEST_CASE("outputs may not overlap each other") {
  Artifact artifact = Reversal();
  artifact.plan.outputs.push_back(artifact.plan.outputs[0]);
  Values data(8);
  const Ints first(&data[2], 2);
  const Ints second(&data[3], 2);
  CHECK_THROWS_WITH(
      Kernel(artifact).Launch(Ints(data.data(), 2), std::array{first.view, second.view},
                              {.scalars = kTimesOne}),
      "output 1 overlaps output 0");
}

TEST_CASE("steps clear, repeat and share the scratch") {
  const HostKernel accumulate = [](const uint64_t* words, int64_t, int64_t, void*) {
    *reinterpret_cast<int32_t*>(words[1]) = *reinterpret_cast<int32_t*>(words[2]) +=
        static_cast<int32_t>(words[3]);
  };
  Handmade made(0);
  const Slot one = made.Constant(1);
  const Slot four = made.Constant(4);
  made.plan.outputs = {{.dtype = kI32, .shape = {one}}};
  made.plan.scratch_bytes = made.Constant(8);
  made.plan.steps = {
      {.kind = Step::Kind::kZero, .count = four, .arguments = {{Kind::kScratch, four}}},
      {.kind = Step::Kind::kRepeat, .count = made.Constant(5), .body_steps = 1}};
  made.Launch(accumulate, one, {{Kind::kOutput, 0}, {Kind::kScratch, four}, {Kind::kIteration, 0}});
  const Kernel kernel(made.artifact);

  Values sum(1);
  alignas(256) std::array<int32_t, 2> own = {-1, -1};
  const std::span<std::byte> scratch = std::as_writable_bytes(std::span(own));
  for (const std::span<std::byte> given : {{}, {}, scratch}) {
    kernel.Launch({}, Ints(sum), {.scratch = given});
    CHECK(sum[0] == 10);
  }
  CHECK(own == std::array{-1, 10});
  CHECK_THROWS_WITH(kernel.Launch({}, Ints(sum), {.scratch = scratch.first(4)}),
                    ContainsSubstring("8 bytes"));
}

}  // namespace
}  // namespace kiln::test
