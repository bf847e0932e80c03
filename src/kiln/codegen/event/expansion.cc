#include "kiln/codegen/event/expansion.h"

#include <algorithm>
#include <optional>

#include "kiln/base/error.h"

namespace kiln::event {
namespace {

using enum InstructionOp;

// What an instruction needs of the zeros in one operand, given what is needed of its own.
Zeros ZerosOfOperand(const EventKernel& kernel, const KernelInstruction& instruction,
                     size_t position, Zeros own) {
  const bool is_real = !kernel.kinds[instruction.arguments[position]].IsComplex();
  bool signs_matter = instruction.op == kSubgroupReduce;
  if (instruction.op == kUnary) {
    const UnaryFn fn = instruction.unary;
    if (fn == UnaryFn::kNormSqr || (fn == UnaryFn::kLog && is_real)) return Zeros::kUnsigned;
    signs_matter = fn == UnaryFn::kSqrt || fn == UnaryFn::kLog ||
                   (fn == UnaryFn::kPowI && is_real && instruction.exponent < 0);
  } else if (instruction.op == kBinary) {
    signs_matter = instruction.binary == BinaryFn::kAtan2 ||
                   (instruction.binary == BinaryFn::kDiv && is_real && position == 1);
  }
  return signs_matter ? Zeros::kSigned : own;
}

std::vector<std::optional<Zeros>> NeededZeros(const EventKernel& kernel) {
  std::vector<std::optional<Zeros>> needs(kernel.instructions.size());
  for (const EventOutput& output : kernel.outputs) needs[output.value] = Zeros::kUnsigned;
  for (size_t value = needs.size(); value-- > 0;) {
    if (!needs[value]) continue;
    const KernelInstruction& instruction = kernel.instructions[value];
    for (size_t position = 0; position < instruction.arguments.size(); ++position) {
      std::optional<Zeros>& need = needs[instruction.arguments[position]];
      need = std::max(need.value_or(Zeros::kUnsigned),
                      ZerosOfOperand(kernel, instruction, position, *needs[value]));
    }
  }
  return needs;
}

Complex Unary(const KernelInstruction& instruction, const Complex& z, bool is_complex) {
  const auto real = [&](Op op) { return Complex::FromReal(Function(op, z.re)); };
  switch (instruction.unary) {
    case UnaryFn::kNeg:
      return is_complex ? -z : Complex::FromReal(-z.re);
    case UnaryFn::kReal:
      return Complex::FromReal(z.re);
    case UnaryFn::kImag:
      return Complex::FromReal(z.im);
    case UnaryFn::kConj:
      return is_complex ? Conj(z) : z;
    case UnaryFn::kNormSqr:
      return Complex::FromReal(NormSqr(z));
    case UnaryFn::kSqrt:
      return is_complex ? Sqrt(z) : real(Op::kSqrt);
    case UnaryFn::kExp:
      return is_complex ? Exp(z) : real(Op::kExp);
    case UnaryFn::kSin:
      return is_complex ? Sin(z) : real(Op::kSin);
    case UnaryFn::kCos:
      return is_complex ? Cos(z) : real(Op::kCos);
    case UnaryFn::kLog:
      return is_complex ? Log(z) : real(Op::kLog);
    case UnaryFn::kPowI:
      if (is_complex) return PowI(z, instruction.exponent);
      return Complex::FromReal(PowI(z.re, instruction.exponent));
  }
  Bug("unknown unary fn");
}

bool IsProduct(Expr x) { return (x->op == NodeOp::kNeg ? x.operand(0) : x)->op == NodeOp::kMul; }

// No product is fused where an equal one may cancel it.
Expr Arithmetic(BinaryFn fn, Expr a, Expr b) {
  if (fn == BinaryFn::kAdd) return IsProduct(a) && IsProduct(b) ? UnfusedAdd(a, b) : a + b;
  if (fn == BinaryFn::kSub) return UnfusedAdd(a, -b);
  return fn == BinaryFn::kMul ? a * b : a / b;
}

Complex Arithmetic(BinaryFn fn, const Complex& a, const Complex& b) {
  if (fn == BinaryFn::kAdd) return a + b;
  if (fn != BinaryFn::kSub) return fn == BinaryFn::kMul ? a * b : a / b;
  const Complex loose = a - b;
  const auto unfused = [](Expr part, Expr x, Expr y) {
    return x.IsConstant(0) || y.IsConstant(0) ? part : UnfusedAdd(x, -y);
  };
  return {unfused(loose.re, a.re, b.re), unfused(loose.im, a.im, b.im), loose.zeros};
}

}  // namespace

Expansion::Expansion(const EventKernel& kernel, ExprGraph& graph)
    : kernel_(kernel),
      graph_(graph),
      needs_(NeededZeros(kernel)),
      reached_(needs_.size()),
      values_(needs_.size()) {
  // Nodes run in the order in which they are made. Solves go first, so that each can have its
  // operands made just when it needs them.
  for (ValueId value = 0; value < needs_.size(); ++value) {
    if (needs_[value] && kernel.instructions[value].op == kSolve) ExpandSolve(value);
  }
  for (const EventOutput& output : kernel.outputs) Require(output.value);
}

const Complex& Expansion::Require(ValueId root) {
  std::vector<ValueId> missing;
  const auto reach = [&](ValueId value) {
    if (!reached_[value]) missing.push_back(value);
    reached_[value] = true;
  };
  reach(root);
  for (size_t next = 0; next < missing.size();) {
    kernel_.instructions[missing[next++]].for_each_operand(reach);
  }
  std::ranges::sort(missing);
  for (const ValueId value : missing) {
    values_[value] = Expand(value, *needs_[value]).With(Zeros::kUnsigned);
  }
  return values_[root];
}

void Expansion::ExpandSolve(ValueId value) {
  const ValueId matrix = kernel_.instructions[value].arguments[0];
  const uint32_t size = kernel_.kinds[matrix].rows;
  const auto element = [&](uint32_t row, uint32_t col) {
    const KernelInstruction& maker = kernel_.instructions[matrix];
    if (maker.op == kMatrix) return Require(maker.arguments[row * size + col]);
    return Element(Require(matrix).re, row, col);
  };
  const Factorization& factors =
      solves_
          .emplace(value, size > kLargestUnrolledSolve
                              ? Factorization(Require(matrix).re)
                              : Factorization(size, element, *needs_[value]))
          .first->second;
  values_[value] = {factors.Solve(Require(kernel_.instructions[value].arguments[1]).re)};
  reached_[value] = true;
}

Complex Expansion::RowElement(const KernelInstruction& instruction, uint32_t index) const {
  return InputElement(graph_, kernel_.precision, instruction.slot, index);
}

Complex Expansion::Cached(uint32_t slot, const ValueKind& kind) const {
  if (kind.IsScalar()) return InputElement(graph_, kernel_.precision, slot);
  if (!kind.IsComplex()) return {graph_.Add({NodeOp::kInput, kU32, {}, slot})};
  return {graph_.Add({NodeOp::kInputArray, kernel_.precision, {}, slot, kind.rows, kind.cols})};
}

std::vector<Complex> Expansion::Operands(const KernelInstruction& instruction, Zeros zeros) const {
  std::vector<Complex> operands;
  instruction.for_each_operand(
      [&](ValueId operand) { operands.push_back(values_[operand].With(zeros)); });
  return operands;
}

// From the left, in real arithmetic until a complex operand is met.
Complex Expansion::Fold(const KernelInstruction& instruction, BinaryFn fn, Zeros zeros) const {
  Complex result = values_[instruction.arguments[0]];
  bool is_complex = kernel_.kinds[instruction.arguments[0]].IsComplex();
  for (const ValueId operand : instruction.operands().subspan(1)) {
    is_complex |= kernel_.kinds[operand].IsComplex();
    result = is_complex ? Arithmetic(fn, result, values_[operand].With(zeros))
                        : Complex::FromReal(Arithmetic(fn, result.re, values_[operand].re));
  }
  return result;
}

Complex Expansion::Expand(ValueId value, Zeros zeros) {
  const KernelInstruction& instruction = kernel_.instructions[value];
  const ValueKind& kind = kernel_.kinds[value];
  const DType precision = kernel_.precision;
  const std::vector<Complex> in = Operands(instruction, zeros);
  switch (instruction.op) {
    case kCached:
      return Cached(instruction.slot, kind);
    case kRealConstant:
    case kComplexConstant:
      return {graph_.Constant(precision, instruction.value.real()),
              graph_.Constant(precision, kind.IsComplex() ? instruction.value.imag() : 0)};
    case kParameter:
      return Complex::FromReal(graph_.Add({NodeOp::kParameter, precision, {}, instruction.index}));
    case kUnary:
      return Unary(instruction, in[0], kernel_.kinds[instruction.arguments[0]].IsComplex());
    case kBinary:
      if (instruction.binary != BinaryFn::kAtan2) {
        return Fold(instruction, instruction.binary, zeros);
      }
      return Complex::FromReal(Function(Op::kAtan2, in[0].re, in[1].re));
    case kAdd:
      return Fold(instruction, BinaryFn::kAdd, zeros);
    case kMul:
      return Fold(instruction, BinaryFn::kMul, zeros);
    case kComplex:
      return {in[0].re, in[1].re};
    case kVector:
    case kMatrix:
      return {Pack(kind.rows, kind.cols, in)};
    case kComponent:
      return Element(in[0].re, instruction.index);
    case kMatrixElement:
      return Element(in[0].re, instruction.row, instruction.col);
    case kMatMul:
    case kMatVec:
      return {Product(in[0].re, in[1].re, zeros)};
    case kDot:
      return Element(Product(Transpose(in[0].re), in[1].re, zeros), 0);
    case kSolve:
      Bug("solves are expanded first");
    case kSolveRow: {
      Complex sum = RowElement(instruction, 0) * in[0];
      for (uint32_t j = 1; j < in.size(); ++j) sum = sum + RowElement(instruction, j) * in[j];
      return sum;
    }
    case kSolveRowAdjointElement:
      return in[0] * Conj(RowElement(instruction, instruction.index));
    case kU32Constant:
      return {graph_.Constant(kU32, instruction.index)};
    case kU32Unary:
      return {Function(instruction.function, in[0].re)};
    case kU32Binary:
      return {Function(instruction.function, in[0].re, in[1].re)};
    case kCompare:
      return {Convert(Compare(instruction.function, in[0].re, in[1].re), kU32)};
    case kSelect:
      if (!kind.IsScalar()) return {Select(Truth(in[0].re), in[1].re, in[2].re)};
      return Select(Truth(in[0].re), in[1], in[2]);
    case kToReal:
      return Complex::FromReal(Convert(in[0].re, precision));
    case kToU32:
      return {Convert(in[0].re, kU32)};
    case kSubgroupReduce: {
      const Expr input = in[0].re;
      const auto fn = static_cast<uint64_t>(instruction.subgroup);
      return {graph_.Add({NodeOp::kSubgroup, input->dtype, {input.id()}, fn, instruction.length}),
              graph_.Constant(precision, 0)};
    }
  }
  Bug("unknown instruction");
}

}  // namespace kiln::event
