#include <algorithm>
#include <bit>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "kiln/codegen/ir/math.h"
#include "tests/backend/harness.h"

namespace kiln::testing {
namespace {

using Wide = __int128;

constexpr Op kOps[] = {Op::kNeg,     Op::kAbs, Op::kRelu, Op::kSign, Op::kBitNot, Op::kPopcount,
                       Op::kClz,     Op::kCtz, Op::kAdd,  Op::kSub,  Op::kMul,    Op::kDiv,
                       Op::kFmod,    Op::kRem, Op::kShl,  Op::kShr,  Op::kBitXor, Op::kMaximum,
                       Op::kMinimum, Op::kLt,  Op::kGe};

Wide Reference(Op op, int width, Wide a, Wide b) {
  const uint64_t bits = static_cast<uint64_t>(a) & ~uint64_t{0} >> (64 - width);
  const Wide remainder = b == 0 ? 0 : a % b;
  const bool shifts_out = b < 0 || b >= width;
  // clang-format off
  switch (op) {
    case Op::kNeg: return -a;
    case Op::kAbs: return a < 0 ? -a : a;
    case Op::kRelu: return a < 0 ? 0 : a;
    case Op::kSign: return (a > 0) - (a < 0);
    case Op::kBitNot: return ~a;
    case Op::kPopcount: return std::popcount(bits);
    case Op::kClz: return width - std::bit_width(bits);
    case Op::kCtz: return std::min(std::countr_zero(bits), width);
    case Op::kAdd: return a + b;
    case Op::kSub: return a - b;
    case Op::kMul: return bits * static_cast<uint64_t>(b);
    case Op::kDiv: return b == 0 ? 0 : a / b;
    case Op::kFmod: return remainder;
    case Op::kRem: return remainder != 0 && (remainder < 0) != (b < 0) ? remainder + b : remainder;
    case Op::kShl: return shifts_out ? 0 : bits << b;
    case Op::kShr: return a >> (shifts_out ? 100 : b);
    case Op::kBitXor: return a ^ b;
    case Op::kMaximum: return std::max(a, b);
    case Op::kMinimum: return std::min(a, b);
    case Op::kLt: return a < b;
    default: return a >= b;
  }
  // clang-format on
}

uint64_t Expected(Op op, std::span<const Array> inputs, int64_t i) {
  const int width = BitsOf(inputs[0].dtype());
  const Wide result =
      Reference(op, width, Wide(NumberAt(inputs[0], i)), Wide(NumberAt(inputs[1], i)));
  return static_cast<uint64_t>(result) & ~uint64_t{0} >> (64 - width);
}

ir::Value Apply(Op op, const Values& x) {
  return ir::Elementwise(op, std::span(x).first(Describe(op).min_inputs));
}

TEST_CASE("integer ops wrap, and never trap") {
  const Target target = EachTarget();
  const DType dtype = GENERATE(kI8, kI16, kI32, kI64, kU8, kU16, kU32, kU64);
  const int lanes = GENERATE(1, 8);
  const auto inputs = SampleIntegers(dtype, 2, kBatch);
  const auto got = Map(target, lanes, inputs, [](const Values& x) {
    Values results;
    for (const Op op : kOps) results.push_back(Apply(op, x));
    return results;
  });
  for (size_t k = 0; k < got.size(); ++k) {
    int64_t i = 0;
    while (i < kBatch && BitsAt(got[k], i) == Expected(kOps[k], inputs, i)) ++i;
    CAPTURE(target.ToString(), NameOf(dtype), lanes, NameOf(kOps[k]));
    CHECK(i == kBatch);
  }
}

TEST_CASE("the builder folds integers as kernels compute them") {
  const DType dtype = GENERATE(kI8, kI16, kI32, kI64, kU8, kU16, kU32, kU64);
  const auto inputs = SampleIntegers(dtype, 2, 200);
  ir::Builder builder(Target{});
  for (const Op op : kOps) {
    if (op == Op::kPopcount || op == Op::kClz || op == Op::kCtz) continue;
    const auto folds = [&](int64_t i) {
      const ir::Value result = Apply(op, {builder.Bits({dtype, 4}, BitsAt(inputs[0], i)),
                                          builder.Bits({dtype}, BitsAt(inputs[1], i))});
      return AsInteger(result) && builder.Definition(result).immediate == Expected(op, inputs, i);
    };
    int64_t i = 0;
    while (i < 200 && folds(i)) ++i;
    CAPTURE(NameOf(dtype), NameOf(op));
    CHECK(i == 200);
  }
}

}  // namespace
}  // namespace kiln::testing
