#pragma once

#include <cstdint>

#include "kiln/codegen/event/expression.h"

namespace kiln::event {

// Whether the sign of a zero can change an output, by reaching a branch cut or a real divisor.
enum class Zeros : uint8_t {
  kUnsigned,  // Parts known to be zero cost nothing, and products are fused.
  kSigned,    // The textbook formulas are followed to the letter.
};

// Arithmetic keeps the signs of zeros if either operand asks for it.
struct Complex {
  Expr re;
  Expr im;
  Zeros zeros = Zeros::kUnsigned;

  static Complex FromReal(Expr re) { return {re, re.Constant(0)}; }
  // `re` is a node that has an imaginary part.
  static Complex FromPair(Expr re) { return {re, Apply(NodeOp::kImaginaryPart, {re})}; }

  Complex With(Zeros wanted) const { return {re, im, wanted}; }
  bool IsZero() const { return re.IsConstant(0) && im.IsConstant(0); }
};

Complex operator-(const Complex& z);
Complex operator+(const Complex& a, const Complex& b);
Complex operator-(const Complex& a, const Complex& b);
Complex operator*(const Complex& a, const Complex& b);
Complex operator*(const Complex& a, Expr scale);
Complex operator/(const Complex& a, const Complex& b);

Complex Conj(const Complex& z);
Complex Reciprocal(const Complex& z);
Expr NormSqr(const Complex& z);
Expr InverseOfNorm(Expr norm);
// a / b, and exactly 1 if they are equal, for less than a division.
Complex ExactRatio(const Complex& a, const Complex& b, Expr norm_of_b);
Complex Select(Expr condition, const Complex& then, const Complex& otherwise);

Complex Sqrt(const Complex& z);
Complex Exp(const Complex& z);
Complex Log(const Complex& z);
Complex Sin(const Complex& z);
Complex Cos(const Complex& z);
Complex PowI(const Complex& z, int64_t exponent);
Expr PowI(Expr x, int64_t exponent);

}  // namespace kiln::event
