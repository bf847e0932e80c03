#include <algorithm>
#include <bit>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>

#include "kiln/graph/float_format.h"
#include "tests/backend/harness.h"

namespace kiln::testing {
namespace {

constexpr DType kRealDTypes[] = {kF64, kF32, kF16, kBF16, kF8E4M3FN, kF8E5M2, kI8,
                                 kI16, kI32, kI64, kU8,   kU16,      kU32,    kU64};

long double Cast(long double x, DType from, DType to) {
  if (to == kF64) return static_cast<double>(x);
  if (IsFloat(to)) return RoundToFloatDType(static_cast<float>(x), to);
  const long double count = std::ldexp(1.0L, BitsOf(to));
  const long double lowest = IsSigned(to) ? -count / 2 : 0;
  if (IsInteger(from)) {
    x = std::fmod(x, count);
    if (x < lowest) return x + count;
    return x > lowest + count - 1 ? x - count : x + 0.0L;
  }
  return std::isnan(x) ? 0 : std::clamp(std::trunc(x), lowest, lowest + count - 1) + 0.0L;
}

void CheckConversions(const Target& target, int lanes, const Array& input,
                      std::span<const DType> to) {
  const auto got = Map(target, lanes, {input}, [&](const Values& x) {
    Values results;
    for (const DType dtype : to) results.push_back(Convert(x[0], dtype));
    return results;
  });
  const int64_t length = input.shape()[0];
  for (const Array& result : got) {
    const auto want = [&](int64_t i) {
      return Cast(NumberAt(input, i), input.dtype(), result.dtype());
    };
    int64_t i = 0;
    while (i < length && Identical(NumberAt(result, i), want(i))) ++i;
    CAPTURE(target.ToString(), lanes, NameOf(input.dtype()), NameOf(result.dtype()),
            NumberAt(input, i % length), NumberAt(result, i % length));
    CHECK(i == length);
  }
}

Array EveryCode(DType dtype) {
  return MakeArray(dtype, std::max(kBatch, int64_t{1} << BitsOf(dtype)), std::identity());
}

// Each value, the midpoint above it, and the f32 on either side of that midpoint.
Array RoundingEdges(DType narrow) {
  return MakeArray(kF32, int64_t{4} << BitsOf(narrow), [&](int64_t i) {
    const double below = DecodeFloatBits(i / 4, narrow);
    const double above = DecodeFloatBits(i / 4 + 1, narrow);
    const double gap =
        std::isfinite(above) ? above - below : below - DecodeFloatBits(i / 4 - 1, narrow);
    if (i % 4 == 3) return std::bit_cast<uint32_t>(static_cast<float>(below));
    return static_cast<uint32_t>(std::bit_cast<uint32_t>(static_cast<float>(below + gap / 2)) +
                                 i % 4 - 1);
  });
}

TEST_CASE("every narrow float widens exactly, and f32 rounds to the nearest even one") {
  const Target target = EachTarget();
  const DType dtype = GENERATE(kF16, kBF16, kF8E4M3FN, kF8E5M2);
  CheckConversions(target, 8, EveryCode(dtype), std::array{kF32});
  CheckConversions(target, 8, RoundingEdges(dtype), std::array{dtype});
}

TEST_CASE("every dtype converts to every other") {
  const Target target = EachTarget();
  const int lanes = GENERATE(1, 2, 16);
  for (const DType from : kRealDTypes) {
    const bool is_real = from == kF32 || from == kF64;
    const DType bits = IsNarrow(from) ? (SizeOf(from) == 1 ? kU8 : kU16) : from;
    const Array input =
        is_real ? SampleReals(from, 1, kBatch)[0] : SampleIntegers(bits, 1, kBatch)[0].As(from);
    CheckConversions(target, lanes, input, kRealDTypes);
  }
}

TEST_CASE("floats saturate at each power of two that bounds an integer") {
  const Target target = EachTarget();
  const auto edge = [](int64_t i) { return std::ldexp(i % 2 == 0 ? 1.0 : -1.0, i / 6 % 66); };
  const auto f32 = [&](int64_t i) { return std::bit_cast<uint32_t>(float(edge(i))) + i % 3 - 1; };
  const auto f64 = [&](int64_t i) { return std::bit_cast<uint64_t>(edge(i)) + i % 3 - 1; };
  CheckConversions(target, 4, MakeArray(kF32, kBatch, f32), kRealDTypes);
  CheckConversions(target, 4, MakeArray(kF64, kBatch, f64), kRealDTypes);
}

TEST_CASE("a narrow constant rounds as a conversion does") {
  const DType dtype = GENERATE(kF16, kBF16, kF8E4M3FN, kF8E5M2);
  const Array edges = RoundingEdges(dtype);
  ir::Builder builder(Target{});
  CHECK(std::ranges::all_of(edges.elements<float>(), [&](double x) {
    const uint64_t bits = builder.Definition(builder.Constant(dtype, x)).immediate;
    return Identical(DecodeFloatBits(bits, dtype), RoundToFloatDType(x, dtype));
  }));
}

}  // namespace
}  // namespace kiln::testing
