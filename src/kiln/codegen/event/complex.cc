#include "kiln/codegen/event/complex.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace kiln::event {
namespace {

Zeros Join(const Complex& a, const Complex& b) { return std::max(a.zeros, b.zeros); }

Expr Plus(Zeros zeros, Expr a, Expr b) { return zeros == Zeros::kSigned ? a + b : LooseAdd(a, b); }

// A fused product would turn the exact zero of a cancellation into a residue of either sign.
Expr Times(Zeros zeros, Expr a, Expr b) {
  return zeros == Zeros::kSigned ? RoundedMul(a, b) : LooseMul(a, b);
}

// The real part of a * conj(b), always rounded the same way.
Expr RealDot(const Complex& a, const Complex& b) {
  if (a.re.IsConstant(0) || b.re.IsConstant(0)) return LooseMul(a.im, b.im);
  if (a.im.IsConstant(0) || b.im.IsConstant(0)) return a.re * b.re;
  return Apply(NodeOp::kMulAdd, {a.re, b.re, RoundedMul(a.im, b.im)});
}

Expr UnfusedMul(Expr a, Expr b) {
  return a.IsConstant(0) || b.IsConstant(0) ? a.Constant(0) : RoundedMul(a, b);
}

// A divisor is scaled by this, so that its squared magnitude stays in range.
Expr UnitScale(const Complex& z) { return Apply(NodeOp::kUnitScale, {z.re, z.im}); }

Complex ComplexFunction(Op op, const Complex& z) {
  return Complex::FromPair(
      Apply(NodeOp::kComplexFunction, {z.re, z.im}, static_cast<uint64_t>(op)));
}

struct Hyperbolic {
  Expr sinh;
  Expr cosh;
};

// Through exp(|x| / 2), which stays finite for as long as the results do.
Hyperbolic HyperbolicOf(Expr x) {
  const Expr magnitude = Function(Op::kAbs, x);
  const Expr root = Function(Op::kExp, magnitude * x.Constant(0.5));
  const Expr half_exp = root * x.Constant(0.5) * root;
  const Expr decay = Function(Op::kExpm1, magnitude * x.Constant(-2));
  return {Function(Op::kCopysign, decay * half_exp, x), (decay + x.Constant(2)) * half_exp};
}

template <typename T>
T Power(T base, const T& one, int64_t exponent) {
  if (exponent < 0) base = one / base;
  std::optional<T> result;
  for (int64_t bits = std::abs(exponent); bits != 0; bits >>= 1) {
    if (bits & 1) result = result ? *result * base : base;
    base = base * base;
  }
  return result.value_or(one);
}

}  // namespace

Complex operator-(const Complex& z) { return {-z.re, -z.im, z.zeros}; }
Complex operator-(const Complex& a, const Complex& b) { return a + -b; }
Complex Conj(const Complex& z) { return {z.re, -z.im, z.zeros}; }
Expr NormSqr(const Complex& z) { return RealDot(z, z); }
Expr InverseOfNorm(Expr norm) { return Apply(NodeOp::kInverseOfNorm, {norm}); }

Complex operator+(const Complex& a, const Complex& b) {
  const Zeros zeros = Join(a, b);
  return {Plus(zeros, a.re, b.re), Plus(zeros, a.im, b.im), zeros};
}

Complex operator*(const Complex& a, const Complex& b) {
  const Zeros zeros = Join(a, b);
  return {Plus(zeros, Times(zeros, a.re, b.re), -Times(zeros, a.im, b.im)),
          Plus(zeros, Times(zeros, a.re, b.im), Times(zeros, a.im, b.re)), zeros};
}

Complex operator*(const Complex& a, Expr scale) {
  return {Times(a.zeros, a.re, scale), Times(a.zeros, a.im, scale), a.zeros};
}

Complex operator/(const Complex& a, const Complex& b) {
  if (Join(a, b) == Zeros::kUnsigned) return a * Reciprocal(b);
  const Expr scale = UnitScale(b);
  const Complex divisor = b.With(Zeros::kSigned) * scale;
  const Complex numerator = a * Conj(divisor);
  const Expr norm = NormSqr(divisor);
  return Complex{numerator.re / norm, numerator.im / norm, Zeros::kSigned} * scale;
}

Complex Reciprocal(const Complex& z) {
  const Expr one = z.re.Constant(1);
  if (z.im.IsConstant(0)) return Complex::FromReal(one / z.re);
  if (z.re.IsConstant(0)) return {z.re, -(one / z.im)};
  const Expr scale = UnitScale(z);
  const Complex scaled = z * scale;
  return Conj(scaled) * (InverseOfNorm(NormSqr(scaled)) * scale);
}

Complex ExactRatio(const Complex& a, const Complex& b, Expr norm_of_b) {
  if (Join(a, b) == Zeros::kSigned) return a / b;
  const Expr scale = InverseOfNorm(norm_of_b);
  const Expr im = LooseMul(LooseAdd(UnfusedMul(a.im, b.re), -UnfusedMul(a.re, b.im)), scale);
  const Expr dot = RealDot(a, b);
  if (dot.IsConstant(0)) return {dot, im};
  const Expr estimate = dot * scale;
  const Expr residual = Apply(NodeOp::kMulAdd, {-estimate, norm_of_b, dot});
  return {Apply(NodeOp::kMulAdd, {residual, scale, estimate}), im};
}

Complex Select(Expr condition, const Complex& then, const Complex& otherwise) {
  return {Select(condition, then.re, otherwise.re), Select(condition, then.im, otherwise.im),
          Join(then, otherwise)};
}

Complex Sqrt(const Complex& z) {
  if (!z.im.IsConstant(0)) return ComplexFunction(Op::kSqrt, z);
  // Phase-space factors take this form: a real that may be negative.
  const Expr zero = z.re.Constant(0);
  const Expr root = Function(Op::kSqrt, Function(Op::kAbs, z.re));
  const Expr on_cut = Compare(Op::kLt, z.re, zero);
  const Expr signed_root = std::signbit(z.im->constant()) ? -root : root;
  return {Select(on_cut, zero, root), Select(on_cut, signed_root, z.im)};
}

Complex Exp(const Complex& z) {
  if (z.im.IsConstant(0)) return {Function(Op::kExp, z.re), z.im};
  if (z.re.IsConstant(0)) return {Function(Op::kCos, z.im), Function(Op::kSin, z.im)};
  return ComplexFunction(Op::kExp, z);
}

Complex Log(const Complex& z) { return ComplexFunction(Op::kLog, z); }

Complex Sin(const Complex& z) {
  const auto [sinh, cosh] = HyperbolicOf(z.im);
  return {Function(Op::kSin, z.re) * cosh, Function(Op::kCos, z.re) * sinh};
}

Complex Cos(const Complex& z) {
  const auto [sinh, cosh] = HyperbolicOf(z.im);
  return {Function(Op::kCos, z.re) * cosh, -(Function(Op::kSin, z.re) * sinh)};
}

Complex PowI(const Complex& z, int64_t exponent) {
  return Power(z, Complex::FromReal(z.re.Constant(1)), exponent);
}

Expr PowI(Expr x, int64_t exponent) { return Power(x, x.Constant(1), exponent); }

}  // namespace kiln::event
