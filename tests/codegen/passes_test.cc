#include "kiln/codegen/rewrite/passes.h"

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "tests/codegen/handmade.h"

namespace kiln::test {
namespace {

using Catch::Matchers::ContainsSubstring;
using enum Op;

constexpr AxisSet kColumns = AxisBit(1);

bool Changes(Handmade& made, void (*pass)(LoweredProgram&)) {
  const std::string before = made.After({});
  return made.After({pass}) != before;
}

TEST_CASE("a stage that no output depends on is removed") {
  Handmade made(kAvx2, {4, 8});
  const TermId x = made.Input();
  made.Fold(Monoid::kAdd, AxisBit(0), {made.Fold(Monoid::kMin, kColumns, {x})});
  made.Output(made(kSub, x, made.Fold(Monoid::kMax, kColumns, {x})));
  CHECK(made.After({RemoveUnusedStages}) == R"(
t3[i0] = fold.max[i1](in0[8*i0 + i1])  for i0 < 4, i1 < 8
out0[8*i0 + i1] = in0[8*i0 + i1] - t3[i0]  for i0 < 4, i1 < 8
)");
}

TEST_CASE("a maximum and a sum of exponentials become one fold") {
  const auto sum_of_exponentials = [](Handmade& made, bool is_own_maximum = true) {
    const TermId x = made.Input();
    const TermId highest = made.Fold(Monoid::kMax, kColumns, {is_own_maximum ? x : made.Input()});
    made.Output(made.Fold(Monoid::kAdd, kColumns, {made(kExp, made(kSub, x, highest))}));
  };
  Handmade made(kGpu, {4, 50000});
  SECTION("on a long row") {
    sum_of_exponentials(made);
    CHECK(made.After({UseOnlineSoftmax, RemoveUnusedStages}) == R"(
t1[i0], t4[i0] = fold.scaled_sum[i1](in0[50000*i0 + i1], 1)  for i0 < 4, i1 < 50000
out0[50000*i0 + i1] = t4[i0] + (t1[i0] - t1[i0])  for i0 < 4, i1 < 50000
)");
  }
  SECTION("but not on a short one") {
    made.shape[1] = 1000;
    sum_of_exponentials(made);
    CHECK_FALSE(Changes(made, UseOnlineSoftmax));
  }
  SECTION("nor with the maximum of something else") {
    sum_of_exponentials(made, false);
    CHECK_FALSE(Changes(made, UseOnlineSoftmax));
  }
}

TEST_CASE("a variance is taken about the true mean") {
  const auto squares = [](Handmade& made, double divisor) {
    const TermId x = made.Input();
    const TermId sum = made.Fold(Monoid::kAdd, kColumns, {x});
    const TermId d = made(kSub, x, made(kMul, sum, made.terms.Constant(kF32, 1 / divisor)));
    made.Output(made.Fold(Monoid::kAdd, kColumns, {made(kMul, d, d)}));
  };
  Handmade made(GENERATE(kGpu, kAvx2), {4, 300000});
  SECTION("in the mean's own pass on a long row") {
    squares(made, 300000);
    CHECK_THAT(made.After({UseRunningVariance, RemoveUnusedStages}),
               ContainsSubstring("fold.moments") && !ContainsSubstring("fold.add"));
  }
  SECTION("by also summing the deviations on a short one") {
    made.shape[1] = 100;
    squares(made, 100);
    CHECK_THAT(made.After({UseRunningVariance}),
               ContainsSubstring("fold.add[i1](in0[100*i0 + i1] - (t1[i0] * 0.01))"));
  }
  SECTION("but another multiple of the sum is no mean") {
    squares(made, 299999);
    CHECK_FALSE(Changes(made, UseRunningVariance));
  }
}

TEST_CASE("a scan that is read flipped runs in reverse") {
  Handmade made(kAvx2, {9});
  const Store prefixes = made.Temporary(kF32);
  made.Add({.kind = Stage::Kind::kScan,
            .folded = AxisBit(0),
            .values = {made.Input()},
            .stores = {prefixes},
            .totals = {made.Temporary(kF32, AxisBit(0))}});
  SECTION("flipped") {
    made.Output(made.Load({prefixes.buffer, Index(8) - prefixes.offset}));
    CHECK(made.After({ReverseFlippedScans, RemoveUnusedStages}) == R"(
t4[i0], t2[0] = scan.add.reverse[i0](in0[-i0 + 8])  for i0 < 9
out0[i0] = t4[i0]  for i0 < 9
)");
  }
  SECTION("but not otherwise") {
    made.Output(made.Load(prefixes));
    CHECK_FALSE(Changes(made, ReverseFlippedScans));
  }
}

// h = op(a * h, b) along axis 0.
bool IsScanned(const Shape& shape, const Shape& strides, Op op = kAdd) {
  Handmade made(kAvx2, shape);
  const Store states = made.Temporary(kF32);
  const TermId scaled = made(kMul, made.Input(kF32, strides), made.Load(states));
  made.Add({.kind = Stage::Kind::kRecurrence,
            .folded = AxisBit(0),
            .values = {made(op, scaled, made.Input(kF32, strides))},
            .stores = {states},
            .totals = {made.Temporary(kF32, AxisBit(0))},
            .initial = {made.terms.Constant(kF32, 0.0)}});
  return Changes(made, ScanAffineRecurrences);
}

TEST_CASE("an affine recurrence is a scan where chains may be few, or time is innermost") {
  CHECK(IsScanned({5000, 3}, {}));
  CHECK(IsScanned({5000, Extent::Symbol(0)}, {}));
  CHECK(IsScanned({100, 4096}, {1, 100}));
  CHECK(IsScanned({100, 4096}, {1, 100}, kSub));
  CHECK_FALSE(IsScanned({5000, 4096}, {}));
  CHECK_FALSE(IsScanned({5000, 3}, {}, kMaximum));
}

TEST_CASE("an argmax has the widths that the target selects fastest") {
  const auto fold = [](std::string_view target, DType dtype) {
    Handmade made(target, {1, 9});
    const TermId position = made.terms.ValueOf(made.terms.Axis(1, 9));
    made.Output(made.Fold(Monoid::kArgMax, kColumns, {made.Input(dtype), position}));
    return made.After({SizeArgFolds});
  };
  CHECK_THAT(fold(kGpu, kI8), ContainsSubstring("(in0[i1], i32(i1))"));
  CHECK_THAT(fold(kAvx2, kI8), ContainsSubstring("(i32(in0[i1]), i32(i1))"));
  CHECK_THAT(fold(kAvx2, kF64), ContainsSubstring("(in0[i1], i1)"));
}

TEST_CASE("an input that lies across the others is transposed once") {
  Handmade made(kGpu, {1000, 1000});
  const TermId x = made.Input();
  const TermId product = made(kMul, x, made.Input(kF32, {1, 1000}));
  made.Fold(Monoid::kAdd, kColumns, {product});
  made.Fold(Monoid::kMax, kColumns, {product});
  CHECK(made.After({TransposeStrayInputs}) == R"(
t4[1000*i0 + i1] = in1[1000*i1 + i0]  for i0 < 1000, i1 < 1000
t2[i0] = fold.add[i1](in0[1000*i0 + i1] * t4[1000*i0 + i1])  for i0 < 1000, i1 < 1000
t3[i0] = fold.max[i1](in0[1000*i0 + i1] * t4[1000*i0 + i1])  for i0 < 1000, i1 < 1000
)");
}

TEST_CASE("a fold whose runs are short takes its outer axis first") {
  Handmade made(kGpu, {32, 10, 49});
  made.Fold(Monoid::kAdd, AxisBit(0) | AxisBit(2), {made.Input()});
  CHECK(made.After({FoldInTwoSteps}) == R"(
t2[49*i1 + i2] = fold.add[i0](in0[490*i0 + 49*i1 + i2])  for i0 < 32, i1 < 10, i2 < 49
t1[i1] = fold.add[i2](t2[49*i1 + i2])  for i1 < 10, i2 < 49
)");
}

TEST_CASE("copies into one buffer are merged if their runs are short") {
  const auto is_merged = [](int64_t run) {
    Handmade made(kGpu, {100, run});
    const BufferId whole = made.plan.AddTemporary(kF32, 200 * run);
    const Index offset = Dot(made.terms.Axes(made.shape), {2 * run, 1});
    made.Add({.values = {made.Input()}, .stores = {{whole, offset}}});
    made.Add({.values = {made.Input()}, .stores = {{whole, offset + run}}});
    return Changes(made, MergeShortCopies);
  };
  CHECK(is_merged(3));
  CHECK_FALSE(is_merged(300));
}

TEST_CASE("the verifier names the rule that a stage breaks") {
  Handmade made(kAvx2, {4, 8});
  made.Output(made.Fold(Monoid::kAdd, kColumns, {made.Input()}));
  Stage& fold = made.program.sections[0].stages[0];
  Stage& map = made.program.sections[0].stages[1];
  const auto refuses = [&](const std::string& fault) {
    CHECK_THROWS_WITH(Verify(made.program), ContainsSubstring(fault));
  };
  SECTION("order") {
    std::swap(fold, map);
    refuses("out0 loads t1 before it is stored");
  }
  SECTION("bounds") {
    map.stores[0].offset = map.stores[0].offset + 1;
    refuses("reaches outside out0");
  }
  SECTION("axes") {
    fold.shape[1] = 7;
    refuses("uses an axis that it lacks");
  }
  SECTION("dtype") {
    map.values[0] = made.terms.Cast(map.values[0], kF64);
    refuses("stores the wrong dtype");
  }
  SECTION("monoid") {
    fold.monoid = Monoid::kMoments;
    refuses("wrong number of values");
  }
}

}  // namespace
}  // namespace kiln::test
