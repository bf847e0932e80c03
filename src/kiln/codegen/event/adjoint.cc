#include "kiln/codegen/event/adjoint.h"

#include <map>

#include "kiln/base/error.h"

namespace kiln::event {
namespace {

using enum InstructionOp;

// The adjoint of a value is the sum of both members. A scalar is element 0.
struct Adjoint {
  std::map<int64_t, Complex> elements;
  Expr array;
};

class ReverseSweep {
 public:
  ReverseSweep(const Expansion& expansion, ValueId last, std::span<const uint32_t> parameters)
      : values_(expansion),
        kernel_(expansion.kernel()),
        zero_(expansion.graph().Constant(kernel_.precision, 0)),
        active_(last + 1),
        adjoints_(last + 1) {
    for (const uint32_t parameter : parameters) derivatives_[parameter] = zero_;
    for (ValueId value = 0; value <= last; ++value) {
      const KernelInstruction& instruction = kernel_.instructions[value];
      active_[value] = instruction.op == kParameter && derivatives_.contains(instruction.index);
      instruction.for_each_operand([&](ValueId operand) {
        if (active_[operand]) active_[value] = kernel_.kinds[value].form != ValueKind::Form::kU32;
      });
    }
  }

  std::map<uint32_t, Expr> Run(const Complex& seed) {
    Give(adjoints_.size() - 1, seed);
    for (ValueId value = adjoints_.size(); value-- > 0;) {
      if (adjoints_[value].elements.empty() && !adjoints_[value].array) continue;
      if (kernel_.kinds[value].IsScalar()) {
        FromScalar(value, adjoints_[value].elements.at(0));
      } else {
        FromArray(value, TakeArray(value));
      }
    }
    return derivatives_;
  }

 private:
  void Give(ValueId value, Complex adjoint, int64_t element = 0) {
    if (!kernel_.kinds[value].IsComplex()) adjoint.im = zero_;
    if (!active_[value] || adjoint.IsZero()) return;
    const auto [entry, is_new] = adjoints_[value].elements.emplace(element, adjoint);
    if (!is_new) entry->second = entry->second + adjoint;
  }

  void GiveArray(ValueId value, Expr adjoint) {
    Expr& sum = adjoints_[value].array;
    if (active_[value]) sum = sum ? ArraySum(sum, adjoint) : adjoint;
  }

  Expr TakeArray(ValueId value) {
    const Adjoint& adjoint = adjoints_[value];
    if (!adjoint.elements.empty()) {
      const ValueKind& kind = kernel_.kinds[value];
      std::vector<Complex> elements(kind.size(), Complex::FromReal(zero_));
      for (const auto& [position, element] : adjoint.elements) elements[position] = element;
      GiveArray(value, Pack(kind.rows, kind.cols, elements));
    }
    return adjoint.array;
  }

  void FromScalar(ValueId value, const Complex& g) {
    const KernelInstruction& instruction = kernel_.instructions[value];
    const std::span<const ValueId> in = instruction.operands();
    switch (instruction.op) {
      case kParameter:
        derivatives_[instruction.index] = LooseAdd(derivatives_[instruction.index], g.re);
        return;
      case kUnary:
        return Give(in[0], ThroughUnary(value, g));
      case kBinary:
        return FromBinary(value, g);
      case kAdd:
        for (const ValueId term : in) Give(term, g);
        return;
      case kMul:
        return FromProduct(in, g);
      case kComplex:
        Give(in[0], g);
        return Give(in[1], Complex::FromReal(g.im));
      case kSelect: {
        const Expr condition = Truth(values_.Scalar(in[0]).re);
        Give(in[1], Select(condition, g, Complex::FromReal(zero_)));
        return Give(in[2], Select(condition, Complex::FromReal(zero_), g));
      }
      case kComponent:
        return Give(in[0], g, instruction.index);
      case kMatrixElement:
        return Give(in[0], g, instruction.row * kernel_.kinds[in[0]].cols + instruction.col);
      case kDot:
        for (const int side : {0, 1}) {
          const Expr conjugate = ConjugateTranspose(Transpose(values_.Array(in[1 - side])));
          GiveArray(in[side], Product(conjugate, Pack(1, 1, {&g, 1})));
        }
        return;
      case kSolveRow:
        for (uint32_t j = 0; j < in.size(); ++j) {
          Give(in[j], g * Conj(values_.RowElement(instruction, j)));
        }
        return;
      default:
        Bug("a checked kernel asked for a derivative that does not exist");
    }
  }

  void FromArray(ValueId value, Expr g) {
    const KernelInstruction& instruction = kernel_.instructions[value];
    const std::span<const ValueId> in = instruction.operands();
    if (instruction.op == kVector || instruction.op == kMatrix) {
      for (uint32_t i = 0; i < in.size(); ++i) Give(in[i], Element(g, i / g->col, i % g->col));
    } else if (instruction.op == kSolve) {
      const Expr lambda = values_.solves().at(value).SolveAdjoint(g);
      GiveArray(in[1], lambda);
      const Complex minus_one = Complex::FromReal(zero_.Constant(-1));
      const Expr negated = Product(lambda, Pack(1, 1, {&minus_one, 1}));
      GiveArray(in[0], Product(negated, ConjugateTranspose(values_.Array(value))));
    } else {
      GiveArray(in[0], Product(g, ConjugateTranspose(values_.Array(in[1]))));
      GiveArray(in[1], Product(ConjugateTranspose(values_.Array(in[0])), g));
    }
  }

  Complex ThroughUnary(ValueId value, const Complex& g) const {
    const KernelInstruction& instruction = kernel_.instructions[value];
    const Complex& x = values_.Scalar(instruction.arguments[0]);
    const Complex& y = values_.Scalar(value);
    const bool is_complex = kernel_.kinds[value].IsComplex();
    switch (instruction.unary) {
      case UnaryFn::kNeg:
        return -g;
      case UnaryFn::kReal:
        return g;
      case UnaryFn::kImag:
        return {zero_, g.re};
      case UnaryFn::kConj:
        return Conj(g);
      case UnaryFn::kNormSqr:
        return x * (g.re * zero_.Constant(2));
      case UnaryFn::kSqrt:
        return g * zero_.Constant(0.5) * Conj(Reciprocal(y));
      case UnaryFn::kExp:
        return g * Conj(y);
      case UnaryFn::kSin:
        return is_complex ? g * Conj(Cos(x)) : g * Function(Op::kCos, x.re);
      case UnaryFn::kCos:
        return is_complex ? -g * Conj(Sin(x)) : -g * Function(Op::kSin, x.re);
      case UnaryFn::kLog:
        return g * Conj(Reciprocal(x));
      case UnaryFn::kPowI: {
        const int64_t n = instruction.exponent;
        return g * Conj(PowI(x, n - 1) * zero_.Constant(n));
      }
    }
    Bug("unknown unary fn");
  }

  void FromBinary(ValueId value, const Complex& g) {
    const KernelInstruction& instruction = kernel_.instructions[value];
    const ValueId lhs = instruction.arguments[0];
    const ValueId rhs = instruction.arguments[1];
    const Complex& a = values_.Scalar(lhs);
    const Complex& b = values_.Scalar(rhs);
    switch (instruction.binary) {
      case BinaryFn::kAdd:
      case BinaryFn::kSub:
        Give(lhs, g);
        return Give(rhs, instruction.binary == BinaryFn::kAdd ? g : -g);
      case BinaryFn::kMul:
        return FromProduct(instruction.operands(), g);
      case BinaryFn::kDiv: {
        const Complex inverse = Conj(Reciprocal(b));
        const Complex to_lhs = g * inverse;
        Give(lhs, to_lhs);
        // The divisor's square is avoided, as it may be out of range.
        return Give(rhs, -to_lhs * Conj(values_.Scalar(value)));
      }
      case BinaryFn::kAtan2: {
        const Complex inverse = Reciprocal({b.re, a.re});
        Give(lhs, g * inverse.re);
        return Give(rhs, g * inverse.im);
      }
    }
  }

  // Never divides, so it is exact when factors are zero.
  void FromProduct(std::span<const ValueId> factors, Complex g) {
    std::vector<Complex> prefixes = {values_.Scalar(factors[0])};
    for (size_t i = 1; i + 1 < factors.size(); ++i) {
      prefixes.push_back(prefixes.back() * values_.Scalar(factors[i]));
    }
    for (size_t i = factors.size() - 1; i > 0; --i) {
      Give(factors[i], g * Conj(prefixes[i - 1]));
      g = g * Conj(values_.Scalar(factors[i]));
    }
    Give(factors[0], g);
  }

  const Expansion& values_;
  const EventKernel& kernel_;
  Expr zero_;
  std::vector<bool> active_;  // Whether a value depends on a requested parameter.
  std::vector<Adjoint> adjoints_;
  std::map<uint32_t, Expr> derivatives_;
};

}  // namespace

std::vector<Expr> Gradient(const Expansion& expansion, ValueId value, const Complex& seed,
                           std::span<const uint32_t> parameters) {
  const std::map<uint32_t, Expr> derivatives = ReverseSweep(expansion, value, parameters).Run(seed);
  std::vector<Expr> gradient;
  for (const uint32_t parameter : parameters) gradient.push_back(derivatives.at(parameter));
  return gradient;
}

}  // namespace kiln::event
