#include <cmath>
#include <numbers>

#include "kiln/codegen/ir/math/functions.h"
#include "kiln/codegen/ir/math/polynomials.h"

namespace kiln::ir {
namespace {

using std::numbers::pi;

// Up to here, the parts of pi leave the reduced angle accurate even beside a zero.
Value NeedsLongReduction(Value x) { return Abs(x) > Like(x, 0x1p17, 0x1p20); }

std::span<const double> PartsOfPi(Value x) {
  if (!HasFusedMulAdd(x)) return kPiUnfused;
  return x.dtype() == kF32 ? kPiF32 : kPiF64;
}

// sin(|x|), or with `is_cosine` cos(x), as plus or minus the sine of an angle within pi / 2 of 0.
Value Wave(Value x, bool is_cosine) {
  if (x.dtype() == kF32 && !HasFusedMulAdd(x)) {
    return Convert(Wave(Convert(x, kF64), is_cosine), kF32);
  }
  const Value a = Abs(x);
  // A sum this large has no bits left for a fraction, and its lowest bit is the parity.
  const double rounder = std::ldexp(1.5, FractionBits(x));
  const Value sum = is_cosine ? MulAdd(a, 1 / pi, 0.5) + rounder : MulAdd(a, 1 / pi, rounder);
  const Value half_turns = is_cosine ? (sum - rounder) - 0.5 : sum - rounder;
  Value r = a;
  for (const double part : PartsOfPi(x)) r = MulAdd(half_turns, -part, r);
  r = FromBits(ToBits(r) ^ ToBits(sum) << (BitsOf(x.dtype()) - 1));
  const Value square = r * r;
  return MulAdd(Polynomial(square, kSinF32, kSinF64), square * r, r);
}

// For a ratio in [0, 1].
Value AtanOfRatio(Value t) {
  const Value square = t * t;
  return MulAdd(Polynomial(square, kAtanF32, kAtanF64), square * t, t);
}

}  // namespace

Value Sin(Value x) {
  const Value usual = FromBits(ToBits(Wave(x, /*is_cosine=*/false)) ^ SignBit(x));
  return Unless(NeedsLongReduction(x), usual, [&] { return ColdLibrary("sin", {x}); });
}

Value Cos(Value x) {
  // The polynomial is an ulp short at its end, and a rotation by 0 must change nothing.
  const Value usual = Select(Abs(x) < Like(x, 0x1p-12, 0x1p-27), 1.0, Wave(x, /*is_cosine=*/true));
  return Unless(NeedsLongReduction(x), usual, [&] { return ColdLibrary("cos", {x}); });
}

Value Atan(Value x) {
  if (OnCuda(x)) return Library("atan", {x});
  const Value a = Abs(x);
  const Value steep = a > 1.0;
  const Value angle = AtanOfRatio(Select(steep, 1.0 / a, a));
  return CopySign(Select(steep, pi / 2 - angle, angle), x);
}

Value Atan2(Value y, Value x) {
  if (OnCuda(x)) return Library("atan2", {y, x});
  const Value rise = Abs(y);
  const Value run = Abs(x);
  const Value steep = rise > run;
  const Value ratio = Select(steep, run, rise) / Select(steep, rise, run);
  // Two zeros give 0 and two infinities 1, where the division gives NaN.
  const Value on_tie = Select(Eq(run, 0.0), Like(x, 0.0), 1.0);
  Value angle = AtanOfRatio(Select(Eq(rise, run), on_tie, ratio));
  angle = Select(steep, pi / 2 - angle, angle);
  return CopySign(Select(HasSignBit(x), pi - angle, angle), y);
}

Rescaling RescalingFor(Value x, Value y) {
  const double limit = x.dtype() == kF32 ? 0x1p50 : 0x1p500;
  const double step = x.dtype() == kF32 ? 0x1p90 : 0x1p600;
  const Value largest = Max(Abs(x), Abs(y));
  const auto choose = [&](double if_small) {
    return Select(largest < 1 / limit, if_small,
                  Select(largest > limit, Like(x, 1 / if_small), 1.0));
  };
  return {choose(step), choose(1 / step)};
}

Value Hypot(Value x, Value y) {
  const auto [factor, inverse] = RescalingFor(x, y);
  const Value a = x * factor;
  const Value b = y * factor;
  return Select(IsInfinite(x) | IsInfinite(y), kInfinity, Sqrt(MulAdd(a, a, b * b)) * inverse);
}

}  // namespace kiln::ir
