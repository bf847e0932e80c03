#include <numbers>
#include <span>

#include "kiln/base/error.h"
#include "kiln/graph/assembler.h"
#include "kiln/graph/grad/rules.h"

namespace kiln::grad {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::pi;
using std::numbers::sqrt2;

// Zero where `mask` is false, even if the adjoint is not finite there.
Value Keep(Value mask, const Adjoint& adjoint) { return Where(mask, adjoint.Evaluate(), 0); }
Value Drop(Value mask, const Adjoint& adjoint) { return Where(mask, 0, adjoint.Evaluate()); }

// Reflects a negative x, steps up to where the asymptotic series holds, and sums that series.
Value Digamma(Value x) {
  // The Bernoulli numbers B(2k) / 2k, from k = 7 down to 1.
  constexpr double kSeries[] = {1.0 / 12,  -691.0 / 32760, 1.0 / 132, -1.0 / 240,
                                1.0 / 252, -1.0 / 120,     1.0 / 12};
  const bool is_double = x.dtype() == kF64;
  const int steps = is_double ? 10 : 6;
  const Value reflects = x < 0;
  const Value z = Where(reflects, 1 - x, x);
  const Value far = z + steps;
  const Value inverse_square = Sqr(Recip(far));
  Value series = Full(x, 0.0);
  for (const double coefficient : std::span(kSeries).last(is_double ? 7 : 3)) {
    series = (series + coefficient) * inverse_square;
  }
  Value digamma = Log(far) - 0.5 / far - series;
  for (int i = steps - 1; i >= 0; --i) digamma = digamma - Recip(z + i);
  const Value angle = (x - Round(x)) * pi;
  return Where(reflects, digamma - pi * Cos(angle) / Sin(angle), digamma);
}

Value GeluSlope(Value x) {
  return 0.5 * (1 + Erf(x * (1 / sqrt2))) + x * Exp(-0.5 * Sqr(x)) * (inv_sqrtpi / sqrt2);
}

// 0.5 (1 + tanh(u)) is sigmoid(2u).
Value GeluTanhSlope(Value x) {
  constexpr double kScale = 2 * sqrt2 * inv_sqrtpi;
  constexpr double kCubic = 0.044715 * kScale;
  const Value s = Sigmoid(x * (kScale + kCubic * Sqr(x)));
  const Value bell = s * (1 - s);
  return s + Where(Equal(bell, 0), 0, bell * x * (kScale + 3 * kCubic * Sqr(x)));
}

Adjoint PowIAdjoint(const Adjoint& g, Value x, Value y, int64_t exponent) {
  if (exponent == 0) return {};
  const Value lower = exponent == INT32_MIN ? y / x : PowI(x, exponent - 1);
  return g.Times(static_cast<double>(exponent)).Times(lower);
}

Adjoint ClampAdjoint(const Site& site) {
  const Value x = site.operand(0);
  Adjoint g = site.adjoint;
  if (const auto& min = site.attributes().min) g = Keep(x >= Full(x, *min), g);
  if (const auto& max = site.attributes().max) g = Keep(x <= Full(x, *max), g);
  return g;
}

Adjoint UnaryAdjoint(const Site& site) {
  using enum Op;
  const Adjoint& g = site.adjoint;
  const Value x = Widen(site.operand(0));
  const Value y = Widen(site.result);
  switch (site.node().op) {
    case kAbs:
      return g.Times(Sign(x));
    case kSqr:
      return g.Times(2).Times(x);
    case kSqrt:
      return g.Over(2 * y);
    case kRsqrt:
      return g.Times(-0.5 * y * Sqr(y));
    case kRecip:
      return g.Times(Sqr(y)).Negated();
    case kExp:
      return g.Times(y);
    case kLog:
      return g.Over(x);
    case kExpm1:
      return g.Times(Exp(x));
    case kLog1p:
      return g.Over(x + 1);
    case kSin:
      return g.Times(Cos(x));
    case kCos:
      return g.Times(Sin(x)).Negated();
    case kTanh:
      return g.Times(1 - Sqr(y));
    case kErf:
      return g.Times(2 * inv_sqrtpi * Exp(-Sqr(x)));
    case kAtan:
      return g.Over(Sqr(x) + 1);
    case kLgamma:
      return g.Times(Digamma(x));
    case kSigmoid:
      return g.Times(y * (1 - y));
    case kSilu:
      return g.Times(Sigmoid(x) * (1 + x * (1 - Sigmoid(x))));
    case kGelu:
      return g.Times(GeluSlope(x));
    case kGeluTanh:
      return g.Times(GeluTanhSlope(x));
    case kRelu:
      return Drop(x <= 0, g);
    case kStep:
    case kSign:
    case kFloor:
    case kCeil:
    case kTrunc:
    case kRound:
      return {};
    case kAddScalar:
      return g;
    case kMulScalar:
      return g.Times(ToDouble(*site.attributes().value));
    case kPowI:
      return PowIAdjoint(g, x, y, site.attributes().exponent);
    case kClamp:
      return ClampAdjoint(site);
    default:
      Bug("an op of one operand has no derivative");
  }
}

Adjoint PowAdjoint(const Adjoint& g, Value a, Value b, Value y, bool by_base) {
  if (by_base) return Drop(Equal(b, 0), g.Times(b * Pow(a, b - 1)));
  return Drop(Equal(a, 0) & (b >= 0), g.Times(y * Log(a)));
}

Adjoint BinaryAdjoint(const Site& site, size_t operand) {
  using enum Op;
  const Adjoint& g = site.adjoint;
  const Op op = site.node().op;
  const bool first = operand == 0;
  const Value a = Widen(site.operand(0));
  const Value b = Widen(site.operand(1));
  const Value y = Widen(site.result);
  const Value own = first ? a : b;
  const Value other = first ? b : a;
  switch (op) {
    case kMul:
      return g.Times(other);
    case kDiv:
      return first ? g.Over(b) : g.Times(y).Over(b).Negated();
    case kFmod:
    case kRem:
      return first ? g : g.Times(Round((y - a) / b));
    case kPow:
      return PowAdjoint(g, a, b, y, first);
    case kMaximum:
    case kMinimum: {
      const Value share = Where(Equal(a, b), g.Evaluate() * 0.5, g.Evaluate());
      return Drop(op == kMaximum ? own < other : own > other, share);
    }
    case kFmax:
    case kFmin: {
      const Value a_wins = (op == kFmax ? a >= b : a <= b) | Ne(b, b);
      return first ? Keep(a_wins, g) : Drop(a_wins, g);
    }
    case kAtan2: {
      const Value radius = Hypot(a, b);
      return Drop(Equal(radius, 0), g.Times((first ? b : -a) / radius / radius));
    }
    case kHypot:
      return Drop(Equal(y, 0), g.Times(own / y));
    case kCopysign:
      return first ? g.Times(Sign(a) * Sign(y)) : Adjoint();
    case kNextafter:
      return first ? g : Adjoint();
    case kComplex:
      return first ? Real(g.Evaluate()) : Imag(g.Evaluate());
    default:
      Bug("an op of two operands has no derivative");
  }
}

// The adjoint of z is dL/d(re z) + i dL/d(im z), so a holomorphic op passes on the adjoint times
// the conjugate of its derivative.
Adjoint ComplexAdjoint(const Site& site, size_t operand) {
  using enum Op;
  const Value g = site.adjoint.Evaluate();
  const Value a = site.operand(0);
  const Value y = site.result;
  switch (site.node().op) {
    case kReal:
      return Complex(g, 0);
    case kImag:
      return Complex(0, g);
    case kAbs:
      return Drop(Equal(y, 0), Complex(g * (Real(a) / y), g * (Imag(a) / y)));
    case kSqrt:
      return g / Conj(y + y);
    case kExp:
      return g * Conj(y);
    case kLog:
      return g / Conj(a);
    case kMul:
      return g * Conj(site.operand(1 - operand));
    case kDiv:
      return (operand == 0 ? g : -g * Conj(y)) / Conj(site.operand(1));
    case kPow: {
      const Value b = site.operand(1);
      if (operand == 0) return Drop(Equal(b, 0), g * Conj(b * Pow(a, b - 1)));
      return Drop(Equal(a, 0), g * Conj(y * Log(a)));
    }
    default:
      Bug("a complex op has no derivative");
  }
}

Adjoint CastAdjoint(const Site& site) {
  const DType to = ComputeType(site.operand(0).dtype());
  if (to == ComputeType(site.result.dtype())) return site.adjoint;
  const Value g = site.adjoint.Evaluate();
  return As(IsComplex(g.dtype()) && !IsComplex(to) ? Real(g) : g, to);
}

}  // namespace

const Node& Site::node() const { return result.graph().At(result.id()); }

Adjoint ElementwiseAdjoint(const Site& site, size_t operand) {
  const Adjoint& g = site.adjoint;
  switch (site.node().op) {
    case Op::kNeg:
      return g.Negated();
    case Op::kAdd:
      return g;
    case Op::kSub:
      return operand == 0 ? g : g.Negated();
    case Op::kCast:
      return CastAdjoint(site);
    case Op::kWhere:
      return operand == 1 ? Keep(site.operand(0), g) : Drop(site.operand(0), g);
    case Op::kMaskedFill:
      return Drop(site.operand(1), g);
    default:
      if (IsComplex(site.operand(0).dtype())) return ComplexAdjoint(site, operand);
      return site.node().operands.size() == 1 ? UnaryAdjoint(site) : BinaryAdjoint(site, operand);
  }
}

}  // namespace kiln::grad
