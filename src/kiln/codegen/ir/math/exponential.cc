#include <array>
#include <cmath>
#include <numbers>

#include "kiln/codegen/ir/math.h"
#include "kiln/codegen/ir/math/functions.h"
#include "kiln/codegen/ir/math/polynomials.h"

namespace kiln::ir {
namespace {

using std::numbers::ln2;
using std::numbers::log2e;

// A GPU has fast, approximate instructions for f32 only.
bool HasApproximations(Value x) { return OnCuda(x) && x.dtype() == kF32; }
Value ApproximateExp2(Value x) { return Intrinsic("ex2.approx.ftz.f32", {x}); }
Value ApproximateReciprocal(Value x) { return Intrinsic("rcp.approx.ftz.f32", {x}); }

// x = n log(2) + r, with a whole n and |r| <= log(2) / 2.
struct Reduced {
  Value n;
  Value r;
  Value biased;  // An unsigned integer whose low bits are n + `bias`.
};

// On the host, clamping keeps a NaN only with the bound first.
Value AtLeast(Value x, double as_f32, double as_f64) { return Max(Like(x, as_f32, as_f64), x); }
Value AtMost(Value x, double as_f32, double as_f64) { return Min(Like(x, as_f32, as_f64), x); }

Reduced Reduce(Value x, int bias) {
  // A sum this large has no bits left for a fraction.
  const double rounder = std::ldexp(1.5, FractionBits(x)) + bias;
  const Value sum = MulAdd(x, log2e, rounder);
  const Value n = sum - rounder;
  const Value biased = Bitcast(sum, x.dtype() == kF32 ? kU32 : kU64);
  // log(2) happens to lie so close to an f32 that one step costs at most 2 eps.
  if (x.dtype() == kF32 && HasFusedMulAdd(x)) return {n, MulAdd(n, -ln2, x), biased};
  // The first part is short, so its product with n is exact.
  const double head = x.dtype() == kF32 ? kLn2HeadF32 : kLn2Head;
  const double tail = (kLn2Head - head) + kLn2Tail;
  return {n, MulAdd(n, -tail, MulAdd(n, -head, x)), biased};
}

Value PowerOfTwo(Value exponent_field) {
  return FromBits(exponent_field << (exponent_field.dtype() == kU32 ? 23 : 52));
}

Value ExpOfReduced(Value r) { return MulAdd(Polynomial(r, kExpF32, kExpF64), r, 1.0); }

// The rough exponential may be 0 wherever the result is subnormal, and infinite wherever its
// reciprocal is. On a GPU it errs by up to (3 + |x|) eps, and takes x times this, which callers
// fold into their own constants.
double RoughScale(Value x) { return HasApproximations(x) ? log2e : 1.0; }
Value RoughlyScaled(Value x) { return HasApproximations(x) ? x * log2e : x; }

Value RoughExpOfNonPositive(Value scaled) {
  if (OnCuda(scaled)) return HasApproximations(scaled) ? ApproximateExp2(scaled) : Exp(scaled);
  if (HasAvx512(scaled)) {
    // Far enough to reach 0, since subnormals are slow.
    const Reduced x = Reduce(AtLeast(scaled, -150, -1100), 0);
    return Intrinsic("x86.scalef", {ExpOfReduced(x.r), x.n});
  }
  const Reduced x = Reduce(AtLeast(scaled, -88, -709), ExponentBias(scaled));
  return ExpOfReduced(x.r) * PowerOfTwo(x.biased);
}

Value RoughExp(Value scaled) {
  return RoughExpOfNonPositive(OnCuda(scaled) ? scaled : AtMost(scaled, 89, 710));
}

// x / (1 + exp(y)). An error in the exponential matters only where the quotient is small beside x.
Value Gate(Value x, Value scaled_y) {
  const Value divisor = RoughExp(scaled_y) + 1.0;
  return HasApproximations(x) ? x * ApproximateReciprocal(divisor) : x / divisor;
}

// exp(x) as a product. The second factor makes up for rounding x log2(e).
std::array<Value, 2> ApproximateExpFactors(Value x) {
  const Value exponent = x * log2e;
  constexpr double kHead = static_cast<float>(ln2);
  const Value rest = MulAdd(exponent, kHead - ln2, MulAdd(exponent, -kHead, x));
  // For a huge x the rest is noise or NaN, which must not spoil a first factor of 0 or infinity.
  return {ApproximateExp2(exponent), Max(rest + 1.0, 0.5)};
}

Value Expm1OfReduced(Value r) { return MulAdd(Polynomial(r, kExpm1F32, kExpm1F64), r * r, r); }

}  // namespace

Value ExpWithTail(Value x, Value tail) {
  const Value bounded = AtMost(AtLeast(x, -150, -1100), 150, 1100);
  const Reduced reduced = Reduce(bounded, 2 * ExponentBias(x));
  const Value fraction = ExpOfReduced(tail ? reduced.r + tail : reduced.r);
  if (HasAvx512(x)) return Intrinsic("x86.scalef", {fraction, reduced.n});
  // 2^n itself may be out of range, but its halves are not.
  const Value half = reduced.biased >> 1;
  return fraction * PowerOfTwo(half) * PowerOfTwo(reduced.biased - half);
}

Value Exp(Value x) {
  if (!OnCuda(x)) return ExpWithTail(x, {});
  if (!HasApproximations(x)) return Library("exp", {x});
  const auto [power, correction] = ApproximateExpFactors(x);
  return power * correction;
}

Value ExpOfNonPositive(Value x) { return RoughExpOfNonPositive(RoughlyScaled(x)); }

Value Expm1(Value x) {
  if (OnCuda(x)) return Library("expm1", {x});
  // Works on half of the result, whose power of two is always in range.
  const Reduced reduced = Reduce(AtMost(AtLeast(x, -20, -40), 89, 710), ExponentBias(x) - 1);
  const Value power = PowerOfTwo(reduced.biased);
  const Value half = MulAdd(Expm1OfReduced(reduced.r), power, power - 0.5);
  return Select(Abs(x) < 0x1p-60, x, half + half);
}

Value TanhNearZero(Value x) { return x * MulAdd(Polynomial(x * x, kTanhF32), x * x, 1.0); }

Value Tanh(Value x) {
  if (HasApproximations(x)) {
    const Value power = ApproximateExp2(Abs(x) * (2 * log2e));
    const Value far = MulAdd(ApproximateReciprocal(power + 1.0), -2.0, 1.0);
    return Select(Abs(x) < kTanhNearZero, TanhNearZero(x), CopySign(far, x));
  }
  if (OnCuda(x)) return Library("tanh", {x});
  const Reduced reduced = Reduce(AtLeast(Abs(x) * -2.0, -20, -40), ExponentBias(x));
  const Value power = PowerOfTwo(reduced.biased);
  const Value expm1 = MulAdd(Expm1OfReduced(reduced.r), power, power - 1.0);
  return CopySign(expm1 / (expm1 + 2.0), x);
}

Value Sigmoid(Value x) {
  if (!HasApproximations(x)) return Gate(Like(x, 1.0), -x);
  const auto [power, correction] = ApproximateExpFactors(-x);
  return ApproximateReciprocal(MulAdd(power, correction, 1.0));
}

Value Silu(Value x) { return Gate(x, RoughlyScaled(-x)); }

// (1 + tanh(u)) / 2 = 1 / (1 + exp(-2 u)).
Value GeluTanh(Value x) {
  const double linear = -2 * std::sqrt(2 / std::numbers::pi) * RoughScale(x);
  return Gate(x, x * MulAdd(x * x, 0.044715 * linear, linear));
}

Value Gelu(Value x) {
  if (x.dtype() == kF64) return x * MulAdd(Erf(x * (1 / std::numbers::sqrt2)), 0.5, 0.5);
  // Past the range of the fit the polynomial still falls, and by here the tail is 0.
  const Value a = AtMost(Abs(x), 15, 15);
  std::array coefficients = kLogGaussianTailF32;
  for (double& coefficient : coefficients) coefficient *= RoughScale(x);
  const Value tail =
      RoughExpOfNonPositive(MulAdd(Polynomial(a, coefficients), a, -ln2 * RoughScale(x)));
  return x * Select(x < 0.0, tail, 1.0 - tail);
}

Value Erf(Value x) {
  if (OnCuda(x)) return Library("erf", {x});
  const Value a = AtMost(Abs(x), 6, 6);
  const Value near = a * Polynomial(a * a, kErfF32, kErfF64);
  const Value far = 1.0 - RoughExpOfNonPositive(Polynomial(a - 1.0, kLogErfcF32, kLogErfcF64));
  return CopySign(Select(a > 1.0, far, near), x);
}

}  // namespace kiln::ir
