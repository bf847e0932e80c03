#include <cmath>
#include <numbers>

#include "kiln/codegen/ir/math.h"
#include "kiln/codegen/ir/math/functions.h"
#include "kiln/codegen/ir/math/polynomials.h"

namespace kiln::ir {
namespace {

// x = mantissa * 2^exponent, with the mantissa in [0.75, 1.5). For other x than positive, finite
// ones, one part is log(x) and the other does not change that.
struct Decomposed {
  Value mantissa;
  Value exponent;
};

Decomposed Decompose(Value x) {
  if (HasAvx512(x)) {
    const Value mantissa = Intrinsic("x86.getmant", {x});
    return {mantissa, Intrinsic("x86.getexp", {x}) - Intrinsic("x86.getexp", {mantissa})};
  }
  const int fraction_bits = FractionBits(x);
  const Value is_subnormal = x < std::ldexp(1.0, 1 - ExponentBias(x));
  const Value normal = Select(is_subnormal, x * std::ldexp(1.0, fraction_bits), x);
  const auto bits_of = [&](Value value) { return Bitcast(value, x.dtype() == kF32 ? kU32 : kU64); };
  // Adding half of the leading place carries into the exponent from a mantissa of 1.5 on.
  const uint64_t half = uint64_t{1} << (fraction_bits - 1);
  const Value carried = bits_of(normal) + half;
  const Value mantissa = FromBits((carried & (2 * half - 1)) + bits_of(Like(x, 0.75)));

  // As the low bits of a large float, an integer needs no conversion instruction.
  const double large = std::ldexp(1.0, fraction_bits);
  const Value field = FromBits(carried >> fraction_bits | bits_of(Like(x, large)));
  const double bias = large + ExponentBias(x);
  const Value exponent = field - Select(is_subnormal, Like(x, bias + fraction_bits), bias);
  const Value special = Select(x < 0.0, kNan, Select(Eq(x, 0.0), -kInfinity, x));
  return {mantissa, Select((x > 0.0) & (x < kInfinity), exponent, special)};
}

// A number with twice the precision.
struct Sum {
  Value head;
  Value tail;
};

// Exact if `a` is 0, or its exponent is at least b's.
Sum AddOrdered(Value a, Value b) {
  const Value head = a + b;
  return {head, (a - head) + b};
}

Sum Multiply(Value a, Operand b) {
  const Value head = a * b;
  return {head, MulAdd(a, b, -head)};
}

// To about 62 bits, since pow() magnifies the error by up to 745.
Sum PreciseLog(Value x) {
  const auto [mantissa, exponent] = Decompose(x);
  // s = f / (2 + f), and log(1 + f) = 2 atanh(s).
  const Value f = mantissa - 1.0;
  const Sum divisor = AddOrdered(Like(x, 2.0), f);
  const Value reciprocal = 1.0 / divisor.head;
  const Value s = f * reciprocal;
  const Value s_tail = MulAdd(-s, divisor.tail, MulAdd(-s, divisor.head, f)) * reciprocal;

  constexpr double kTwoThirds = 2.0 / 3;
  constexpr double kTwoThirdsTail = 0x1p-53 / 3;
  const Sum square = Multiply(s, s);
  const Sum cube = Multiply(square.head, s);
  const Sum third = Multiply(cube.head, kTwoThirds);
  Value small =
      cube.head * MulAdd(square.head, Polynomial(square.head, kAtanhTailF64), kTwoThirdsTail);
  small = MulAdd(MulAdd(square.tail, s, cube.tail), kTwoThirds, small + third.tail);
  // The derivative of 2 atanh(s) is 2 / (1 - s^2).
  small = MulAdd(s_tail + s_tail, MulAdd(square.head, square.head + 1.0, 1.0), small);

  const Sum series = AddOrdered(s + s, third.head);
  const Sum whole = AddOrdered(exponent * kLn2Head, series.head);
  const Sum log =
      AddOrdered(whole.head, MulAdd(exponent, kLn2Tail, whole.tail + series.tail + small));
  return {Select(IsFinite(exponent), log.head, exponent), log.tail};
}

Value PowOfMagnitude(Value x, Value y) {
  if (x.dtype() == kF32) return Convert(Exp(Convert(y, kF64) * Log(Convert(x, kF64))), kF32);
  const Sum log = PreciseLog(x);
  const Sum product = Multiply(y, log.head);
  const Value tail = MulAdd(y, log.tail, product.tail);
  return ExpWithTail(product.head, Select(Abs(product.head) < 1000.0, tail, 0.0));
}

Value IsWhole(Value x) { return Eq(Unary(Opcode::kTrunc, x), x); }

bool IsConstant(Value x, double value) { return x.id() == Like(x, value).id(); }

}  // namespace

Value Log(Value x) {
  if (OnCuda(x)) return Library("log", {x});
  const auto [mantissa, exponent] = Decompose(x);
  const Value f = mantissa - 1.0;
  Value of_mantissa;
  if (x.dtype() == kF32) {
    of_mantissa = MulAdd(Polynomial(f, kLog1pF32), f * f, f);
  } else {
    const Value s = f / (mantissa + 1.0);
    const Value square = s * s;
    // 2 s = f - s f, which leaves the rounding of s in a small term only.
    of_mantissa = MulAdd(s, MulAdd(Polynomial(square, kAtanhF64), square, -f), f);
  }
  return MulAdd(exponent, std::numbers::ln2, of_mantissa);
}

Value Log1p(Value x) {
  if (OnCuda(x)) return Library("log1p", {x});
  const Value sum = x + 1.0;
  const Value lost = x - (sum - 1.0);
  const Value log = Log(sum);
  return Select(Eq(sum, 1.0), x, Select(IsFinite(log), log + lost / sum, log));
}

Value Pow(Value x, Value y) {
  for (const int exponent : {2, 3}) {
    if (IsConstant(y, exponent)) return PowI(x, exponent);
  }
  if (OnCuda(x) || (x.dtype() == kF64 && !HasFusedMulAdd(x))) return Library("pow", {x, y});
  const Value magnitude = Abs(x);
  Value result = Select(Eq(magnitude, 1.0) | Eq(y, 0.0), 1.0, PowOfMagnitude(magnitude, y));
  const Value is_odd = IsWhole(y) & ~IsWhole(y * 0.5);
  result = Select(is_odd, CopySign(result, x), result);
  return Select((x < 0.0) & (x > -kInfinity) & ~IsWhole(y), kNan, result);
}

Value Lgamma(Value x) {
  constexpr int kLowestShifted = -4;
  constexpr int kStirlingFrom = 8;
  // Gamma(x + 1) = x Gamma(x) leads from x, up or down, to [2, 3).
  const Value whole = Unary(Opcode::kFloor, x);
  const Value is_below = whole < 2.0;
  const Value direction = Select(is_below, Like(x, 1.0), -1.0);
  const Value first = Select(is_below, x, x - 1.0);
  const Value steps = Abs(whole - 2.0);
  Value product = Select(steps > 0.0, first, 1.0);
  for (int step = 1; step < 2 - kLowestShifted; ++step) {
    product = Select(steps > step, product * MulAdd(direction, step, first), product);
  }
  const Value is_large = x >= kStirlingFrom;
  const Value log = Log(Select(is_large, x, Abs(product)));
  const Value t = x - whole;
  const Value shifted = MulAdd(Polynomial(t, kLgammaF32, kLgammaF64), t, -direction * log);

  constexpr double kHalfLogOfTwoPi = 0.91893853320467274178;
  const Value r = 1.0 / x;
  const Value tail =
      MulAdd(Polynomial(r * r, kStirlingF32, kStirlingF64), r, kHalfLogOfTwoPi - 0.5);
  const Value usual = Select(is_large, MulAdd(x - 0.5, log - 1.0, tail), shifted);
  return Unless(x < kLowestShifted, usual, [&] {
    if (!OnCuda(x)) return Intrinsic(x.dtype() == kF32 ? "lgammaf_r" : "lgamma_r", {x});
    // CUDA states no bound for its f32 function among the zeros on the negative axis.
    return Convert(ColdLibrary("lgamma", {Convert(x, kF64)}), x.dtype());
  });
}

}  // namespace kiln::ir
