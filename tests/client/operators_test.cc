// The C++ builder's operators give what NumPy's do.

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>

#include "kiln/client/client.h"
#include "kiln/graph/builder.h"
#include "kiln/runtime/array.h"
#include "tests/cache/temporary_folder.h"

namespace kiln::test {
namespace {

using Catch::Matchers::ContainsSubstring;
using ops::Value;
using Reals = std::vector<double>;

struct Fixture {
  // These go into one graph, so that they take one compile.
  void Expect(Value y, DType dtype, Reals wanted) {
    CAPTURE(expected.size());
    CHECK((y.is_mask() ? kBool : y.dtype()) == dtype);
    g.Output("y" + std::to_string(expected.size()), Cast(y, kF64));
    expected.push_back(std::move(wanted));
  }

  void Run() {
    const TemporaryFolder folder;
    Client client({.server = "", .stores = {.cache_dir = folder.path()}});
    const Array input(kF64, std::vector<int64_t>{4});
    std::ranges::copy(Reals{-7, 0, 1, 100}, input.elements<double>().begin());
    const auto outputs = RunOnArrays(*client.Compile(g.Build(), Target::Host()), {&input, 1});
    for (size_t number = 0; number < expected.size(); ++number) {
      CAPTURE(number);
      const std::span<double> got = outputs[number].elements<double>();
      CHECK(Reals(got.begin(), got.end()) == expected[number]);
    }
  }

  GraphBuilder g;
  Value x = g.Input("x", kF64, {4});
  Value i8 = Cast(x, kI8);
  Value u8 = Cast(i8, kU8);
  Value mask = x > 0;
  std::vector<Reals> expected;
};

TEST_CASE_METHOD(Fixture, "scans of several carries, top k, complex products and random numbers") {
  const auto step = [](const auto& carries, const auto& rows) {
    return ops::ScanManyStep{{carries[1], carries[0] + rows[0]}, {carries[0]}};
  };
  const Value zero = g.Const(0.0, kF64);
  const auto [ys, carries] = ops::ScanMany({zero, zero}, {x}, 4, step, {.reverse = true});
  Expect(ys[0], kF64, {1, 100, 0, 0});
  Expect(carries[1], kF64, {-6});
  Expect(TopK(x, 2), kF64, {100, 1});
  Expect(ArgTopK(x, 1, 0, /*largest=*/false), kI64, {0});
  const Value z = Complex(x, 1.0);
  Expect(Real(Sum(z * Conj(z))), kF64, {10'054});
  const ops::RandomState state{g.Const(0.0, kU64)};
  Expect(RandomBits(state, {2}), kU32, {0x6627e8d5, 0xe169c58d});
  Expect(Dropout(x, 0.5, state), kF64, {0, 0, 2, 200});
  Run();
}

TEST_CASE_METHOD(Fixture, "a mask is a bool") {
  Expect(~mask, kBool, {1, 1, 0, 0});
  Expect(MaskedFill(x, ~Flip(mask, 0), 5.0), kF64, {-7, 0, 5, 5});
  Expect(mask + (x > 50), kBool, {0, 0, 1, 1});
  Expect(mask ^ true, kBool, {1, 1, 0, 0});
  Expect(As(mask, kU8) + (x > 50), kU8, {0, 0, 1, 2});
  Expect(Where(1 - mask, 2, 3), kI64, {2, 2, 3, 3});
  Expect(mask * 0.5, kF32, {0, 0, 0.5, 0.5});
  Expect(Sum(BroadcastTo(mask, {500, 4})), kI64, {1000});
  Expect(Mean(mask), kF64, {0.5});
  Expect(Min(Slice(mask, 0, 0, 0)), kBool, {1});
  Expect(~Cast(u8, kBool), kBool, {0, 1, 0, 0});
  Expect(MatMul(g.Const(1.0, kBool, {1, 256}), g.Const(1.0, kBool, {256, 1})), kBool, {1});
  const auto step = [](Value seen, const auto& row) { return ops::ScanStep{seen | row[0], ~seen}; };
  Expect(Scan(g.Const(0.0, kBool), {mask}, 4, step).ys, kBool, {1, 1, 1, 0});
  Run();
}

TEST_CASE_METHOD(Fixture, "integers promote, divide and compare as in NumPy") {
  Expect(i8 / 2, kF32, {-3.5, 0, 0.5, 50});
  Expect(Div(i8, 2), kI8, {-3, 0, 0, 50});
  Expect(FloorDiv(i8, 2), kI8, {-4, 0, 0, 50});
  Expect(i8 % 3, kI8, {2, 0, 1, 1});
  Expect(Pow(i8, 2), kI8, {49, 0, 1, 16});
  Expect(i8 + u8, kI16, {242, 0, 2, 200});
  Expect(CumSum(u8, 0), kI64, {249, 249, 250, 350});
  Expect(Mean(i8, {}, kKeepDim), kF64, {23.5});
  Expect(u8 < 300, kBool, {1, 1, 1, 1});
  Expect(-1 >= u8, kBool, {0, 0, 0, 0});
  Expect(0.5 < i8, kBool, {0, 0, 1, 1});
  Expect(i8 >= -6.5, kBool, {0, 1, 1, 1});
  Expect(Equal(i8, 0.5), kBool, {0, 0, 0, 0});
  Expect(Ne(i8, NAN), kBool, {1, 1, 1, 1});
  Expect(Clamp(i8, 0.5, 2.0), kF32, {0.5, 0.5, 1, 2});
  Expect(Sqrt(Slice(u8, 0, 1, 3)), kF32, {0, 1, 10});
  Expect(x * g.Iota(4), kF64, {0, 0, 2, 300});
  const Value large = Slice(g.Iota((1 << 24) + 2), 0, -2, 2);
  Expect(large, kI64, {0x1p24, 0x1p24 + 1});
  Expect(large > g.Const(0x1p24, kF32), kBool, {0, 1});
  Run();
}

TEST_CASE_METHOD(Fixture, "an operand is not rounded to a narrow float") {
  const Value half = g.Const(1024.0, kF16);
  Expect(half / 131072, kF16, {0x1p-7});
  Expect(131072 / half, kF16, {128});
  Expect(half / g.Const(131072.0, kI32), kF16, {0x1p-7});
  Expect(Cast(half, kBF16) - 1025, kBF16, {-1});
  Expect(half + Cast(half, kBF16), kF32, {2048});
  Expect(g.Const(448.0, kF8E4M3FN) < 1000, kBool, {1});
  Expect(FloorDiv(x, 0.1), kF64, {-70, 0, 9, 999});
  Run();
}

TEST_CASE_METHOD(Fixture, "an operator with no sure meaning says what to write") {
  CHECK_THROWS_WITH(-mask, ContainsSubstring("~mask"));
  CHECK_THROWS_WITH(mask - (x > 1), ContainsSubstring("cast one"));
  CHECK_THROWS_WITH(~u8, ContainsSubstring("kBool"));
  CHECK_THROWS_WITH(u8 + 300, ContainsSubstring("300"));
  CHECK_THROWS_WITH(Pow(2, i8), ContainsSubstring("cast the base"));
  CHECK_THROWS_WITH(Cast(x, kU64) + i8, ContainsSubstring("u64"));
}

}  // namespace
}  // namespace kiln::test
