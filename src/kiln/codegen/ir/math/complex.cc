#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

#include "kiln/base/error.h"
#include "kiln/codegen/ir/math.h"
#include "kiln/codegen/ir/math/functions.h"

namespace kiln::ir {
namespace {

using Complex = ComplexValue;

Complex Choose(Value condition, Complex then, Complex otherwise) {
  return {Select(condition, then.re, otherwise.re), Select(condition, then.im, otherwise.im)};
}

Complex Scale(Complex z, Operand factor) { return {z.re * factor, z.im * factor}; }
Complex Conjugate(Complex z) { return {z.re, -z.im}; }
Value HasInfinity(Complex z) { return IsInfinite(z.re) | IsInfinite(z.im); }
Value AllFinite(Complex z) { return IsFinite(z.re) & IsFinite(z.im); }
Value IsZero(Complex z) { return Eq(z.re, 0.0) & Eq(z.im, 0.0); }

// The direction of an infinite number: 1 for each infinite part and 0 for the other.
Complex Direction(Complex z) {
  const auto part = [](Value x) { return CopySign(Convert(IsInfinite(x), x.dtype()), x); };
  return {part(z.re), part(z.im)};
}

// Annex G's remedy for a result that came out as two NaNs.
Complex Recover(Complex usual, const std::function<Complex()>& remedy) {
  Builder& builder = usual.re.builder();
  const Value lost = IsNan(usual.re) & IsNan(usual.im);
  const Variable re = builder.Var(usual.re);
  const Variable im = builder.Var(usual.im);
  builder.If(AnyLane(lost), [&] {
    const Complex result = Choose(lost, remedy(), usual);
    re.Set(result.re);
    im.Set(result.im);
  });
  return {re.Get(), im.Get()};
}

Complex Multiply(Complex z, Complex w) {
  const Complex usual = PlainProduct(z, w);
  return Recover(usual, [&] {
    const auto tame = [](Complex factor) {
      const auto number = [](Value x) { return Select(IsNan(x), 0.0, x); };
      return Choose(HasInfinity(factor), Direction(factor), {number(factor.re), number(factor.im)});
    };
    const Value overflowed = HasInfinity(Scale(z, w.re)) | HasInfinity(Scale(z, w.im));
    return Choose(HasInfinity(z) | HasInfinity(w) | overflowed,
                  Scale(PlainProduct(tame(z), tame(w)), kInfinity), usual);
  });
}

// The exponent of the larger part, kept where both it and its negative give normal powers of two.
Value ExponentOf(Complex z) {
  const int bias = ExponentBias(z.re);
  const Value field = Max(ToBits(Abs(z.re)), ToBits(Abs(z.im))) >> FractionBits(z.re);
  return Min(Max(field - bias, 1 - bias), bias - 1);
}

Complex ScaleByPowerOfTwo(Complex z, Value exponent) {
  return Scale(z, FromBits((exponent + ExponentBias(z.re)) << FractionBits(z.re)));
}

// Brings both operands near 1 first, so that only the result can leave the range.
Complex Divide(Complex z, Complex w) {
  const Value z_exponent = ExponentOf(z);
  const Value w_exponent = ExponentOf(w);
  const Complex dividend = ScaleByPowerOfTwo(z, -z_exponent);
  const Complex divisor = ScaleByPowerOfTwo(w, -w_exponent);
  const Value norm = divisor.re * divisor.re + divisor.im * divisor.im;
  const Complex product = PlainProduct(dividend, Conjugate(divisor));
  const Value exponent = z_exponent - w_exponent;
  const Value half = exponent >> 1;
  const Complex usual = ScaleByPowerOfTwo(
      ScaleByPowerOfTwo({product.re / norm, product.im / norm}, half), exponent - half);

  return Recover(usual, [&] {
    const Complex by_zero = Scale(z, CopySign(Like(z.re, kInfinity), w.re));
    const Complex infinite = Scale(PlainProduct(Direction(z), Conjugate(divisor)), kInfinity);
    const Complex zero = Scale(PlainProduct(dividend, Conjugate(Direction(w))), 0.0);
    return Choose(IsZero(w), by_zero,
                  Choose(HasInfinity(z) & AllFinite(w), infinite,
                         Choose(HasInfinity(w) & AllFinite(z), zero, usual)));
  });
}

Value Magnitude(Complex z) { return Sqrt(MulAdd(z.re, z.re, z.im * z.im)); }

Complex ComplexSqrt(Complex z) {
  const auto [factor, inverse] = RescalingFor(z.re, z.im);
  const Complex scaled = Scale(z, factor);
  Value larger = Sqrt((Abs(scaled.re) + Magnitude(scaled)) * 0.5) * Sqrt(inverse);
  larger = Select(IsInfinite(z.re), kInfinity, larger);
  const Value smaller = Select(IsZero(z), 0.0, Abs(z.im) / (larger + larger));
  const Complex root = Choose(z.re < 0.0, {smaller, larger}, {larger, smaller});
  const Value is_infinite = IsInfinite(z.im);
  return {Select(is_infinite, kInfinity, root.re),
          Select(is_infinite, z.im, CopySign(root.im, z.im))};
}

Complex ComplexExp(Complex z) {
  // exp(re) may overflow where its product with a small sine does not, so it is applied in steps.
  const Value limit = Like(z.re, 88, 709);
  const Value step = Like(z.re, std::exp(88.0), std::exp(709.0));
  const Value once = z.re > limit;
  const Value twice = z.re > limit + limit;
  const Value rest = Exp(Select(twice, z.re - (limit + limit), Select(once, z.re - limit, z.re)));
  Complex result{Cos(z.im), Sin(z.im)};
  result = Scale(Scale(Scale(result, Select(once, step, 1.0)), Select(twice, step, 1.0)), rest);

  const Value no_angle = ~IsFinite(z.im);
  const Value vanishes = no_angle & Eq(z.re, -kInfinity);
  result.re = Select(vanishes, 0.0, Select(no_angle & Eq(z.re, kInfinity), kInfinity, result.re));
  result.im = Select(vanishes, 0.0, Select(Eq(z.im, 0.0), z.im, result.im));
  return result;
}

Complex ComplexLog(Complex z) {
  const Value factor = RescalingFor(z.re, z.im).factor;
  const Complex scaled = Scale(z, factor);
  const Value exponent = Convert(
      Convert(ToBits(factor) >> FractionBits(factor), kI32) - ExponentBias(factor), factor.dtype());
  const Value norm = MulAdd(scaled.re, scaled.re, scaled.im * scaled.im);
  // Near the unit circle, pow() needs the digits that the norm has lost.
  const Value larger = Max(Abs(scaled.re), Abs(scaled.im));
  const Value smaller = Min(Abs(scaled.re), Abs(scaled.im));
  const Value excess = MulAdd(larger - 1.0, larger + 1.0, smaller * smaller);
  const Value lost = Select(Abs(excess) < 0.5, (excess - (norm - 1.0)) / norm, 0.0);
  const Value log_of_norm = Log(norm) + lost;
  const Value re = MulAdd(exponent, -std::numbers::ln2, log_of_norm * 0.5);
  return {Select(HasInfinity(z), kInfinity, re), Atan2(z.im, z.re)};
}

Complex ComplexPow(Complex z, Complex w) {
  const Complex one{Like(z.re, 1.0), Like(z.re, 0.0)};
  return Choose(IsZero(w), one, ComplexExp(Multiply(w, ComplexLog(z))));
}

}  // namespace

ComplexValue PlainProduct(ComplexValue z, ComplexValue w) {
  return {z.re * w.re - z.im * w.im, z.re * w.im + z.im * w.re};
}

ComplexValue ComplexElementwise(Op op, std::span<const ComplexValue> operands) {
  int lanes = 1;
  for (const auto& [re, im] : operands) lanes = std::max({lanes, re.lanes(), im.lanes()});
  const Complex z{Splat(operands.front().re, lanes), Splat(operands.front().im, lanes)};
  const Complex w{Splat(operands.back().re, lanes), Splat(operands.back().im, lanes)};
  // clang-format off
  switch (op) {
    case Op::kMul: return Multiply(z, w);
    case Op::kDiv: return Divide(z, w);
    case Op::kSqrt: return ComplexSqrt(z);
    case Op::kExp: return ComplexExp(z);
    case Op::kLog: return ComplexLog(z);
    case Op::kPow: return ComplexPow(z, w);
    default: Bug("not an elementwise op on complex numbers");
  }
  // clang-format on
}

}  // namespace kiln::ir
