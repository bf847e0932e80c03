#include "kiln/graph/event/builder.h"

#include "kiln/base/error.h"
#include "kiln/graph/context.h"

namespace kiln {

using enum InstructionOp;
using terms::Term;

EventBuilder::EventBuilder(DType precision) { kernel_.precision = precision; }

Term EventBuilder::Column(const std::string& name, DType dtype, const std::vector<int64_t>& shape) {
  Input input{name, {dtype, {Extent::Symbol(0)}}};
  input.type.shape.insert(input.type.shape.end(), shape.begin(), shape.end());
  InContext([&] { return "input " + Quote(name); }, [&] { kiln::KindOf(input); });
  kernel_.symbols = {"events"};
  kernel_.inputs.push_back(std::move(input));
  return Emit({.op = kCached, .slot = static_cast<uint32_t>(kernel_.inputs.size() - 1)});
}

Term EventBuilder::Parameter() { return Emit({.op = kParameter, .index = parameter_count_++}); }

std::vector<Term> EventBuilder::Parameters(int count) {
  std::vector<Term> parameters;
  while (std::ssize(parameters) < count) parameters.push_back(Parameter());
  return parameters;
}

Term EventBuilder::Lift(const Operand& operand) {
  if (operand.term) {
    Definition(*operand.term);
    return *operand.term;
  }
  if (!operand.im) return Emit({.op = kRealConstant, .value = operand.re});
  // A ComplexConstant on the real axis would count as real.
  if (*operand.im == 0) return Emit({.op = kComplex}, {operand.re, *operand.im});
  return Emit({.op = kComplexConstant, .value = {operand.re, *operand.im}});
}

Term EventBuilder::Sum(const std::vector<Operand>& terms) { return Emit({.op = kAdd}, terms); }

Term EventBuilder::Product(const std::vector<Operand>& factors) {
  return Emit({.op = kMul}, factors);
}

Term EventBuilder::Vector(const std::vector<Operand>& elements) {
  return Emit({.op = kVector}, elements);
}

Term EventBuilder::Matrix(const std::vector<std::vector<Operand>>& rows) {
  KernelInstruction matrix{.op = kMatrix, .row = static_cast<uint32_t>(rows.size())};
  std::vector<Operand> elements;
  for (const std::vector<Operand>& row : rows) {
    if (row.size() != rows[0].size()) Invalid("Matrix: the rows differ in length");
    matrix.col = row.size();
    elements.insert(elements.end(), row.begin(), row.end());
  }
  return Emit(std::move(matrix), elements);
}

Term EventBuilder::Emit(KernelInstruction instruction, const std::vector<Operand>& operands) {
  for (const Operand& operand : operands) instruction.arguments.push_back(Lift(operand).id());
  kernel_.kinds.push_back(
      InContext([&] { return instruction.diagnostic_name(); },
                [&] { return InferKind(instruction, kernel_.kinds, kernel_.inputs); }));
  kernel_.instructions.push_back(std::move(instruction));
  return {*this, static_cast<ValueId>(kernel_.instructions.size() - 1)};
}

void EventBuilder::Output(const std::string& name, const Operand& value,
                          const OutputOptions& options) {
  EventOutput output{name, Lift(value).id(), options.reduce};
  if (options.weights) output.weights = SlotOf(*options.weights);
  for (const Term parameter : options.gradient) {
    if (Definition(parameter).op != kParameter) {
      Invalid("output {}: a gradient is taken by parameters, not by a {}", Quote(name),
              Definition(parameter).diagnostic_name());
    }
    output.gradient.push_back(Definition(parameter).index);
  }
  kernel_.outputs.push_back(std::move(output));
}

EventKernel EventBuilder::Build() const {
  EventKernel kernel = kernel_;
  Check(kernel);
  return kernel;
}

uint32_t EventBuilder::SlotOf(Term column) const {
  const KernelInstruction& definition = Definition(column);
  if (definition.op != kCached)
    Invalid("expected a column, not a {}", definition.diagnostic_name());
  return definition.slot;
}

const KernelInstruction& EventBuilder::Definition(Term term) const {
  if (&term.builder() != this) Invalid("a term belongs to another builder");
  return kernel_.instructions[term.id()];
}

namespace terms {
namespace {

using Operands = std::vector<Operand>;

EventBuilder& BuilderOf(const Operands& operands) {
  for (const Operand& operand : operands) {
    if (operand.term) return operand.term->builder();
  }
  Invalid("one operand at least must be a term");
}

Term Apply(KernelInstruction instruction, const Operands& operands) {
  return BuilderOf(operands).Emit(std::move(instruction), operands);
}

bool IsU32(const Operand& x) { return x.term && x.term->kind().form == ValueKind::Form::kU32; }

bool AreU32s(const Operand& a, const Operand& b) {
  return (IsU32(a) && (IsU32(b) || b.is_integer)) || (a.is_integer && IsU32(b));
}

Operands AsU32s(Operands operands) {
  for (Operand& x : operands) {
    if (!x.is_integer) continue;
    if (x.re < 0 || x.re > UINT32_MAX) Invalid("a u32 cannot hold {}; use ToReal first", x.re);
    x = BuilderOf(operands).Emit({.op = kU32Constant, .index = static_cast<uint32_t>(x.re)});
  }
  return operands;
}

Operands AsScalars(Operands operands) {
  for (Operand& x : operands) x = IsU32(x) ? ToReal(*x.term) : x;
  return operands;
}

Operands Promoted(const Operand& a, const Operand& b) {
  return AreU32s(a, b) ? AsU32s({a, b}) : AsScalars({a, b});
}

Term Unary(UnaryFn fn, Term x) { return Apply({.op = kUnary, .unary = fn}, AsScalars({x})); }

Term Binary(BinaryFn fn, const Operand& a, const Operand& b) {
  return Apply({.op = kBinary, .binary = fn}, AsScalars({a, b}));
}

Term U32Unary(Op fn, Term x) { return Apply({.op = kU32Unary, .function = fn}, {x}); }

Term U32Binary(Op fn, const Operand& a, const Operand& b) {
  return Apply({.op = kU32Binary, .function = fn}, AsU32s({a, b}));
}

Term Arithmetic(BinaryFn of_scalars, Op of_u32s, const Operand& a, const Operand& b) {
  return AreU32s(a, b) ? U32Binary(of_u32s, a, b) : Binary(of_scalars, a, b);
}

Term Compare(Op fn, const Operand& a, const Operand& b) {
  return Apply({.op = kCompare, .function = fn}, Promoted(a, b));
}

}  // namespace

ValueKind Term::kind() const { return builder_->KindOf(*this); }

Term Term::operator[](uint32_t index) const {
  return Apply({.op = kComponent, .index = index}, {*this});
}

Term Term::operator()(uint32_t row, uint32_t col) const {
  return Apply({.op = kMatrixElement, .row = row, .col = col}, {*this});
}

Term operator+(const Operand& a, const Operand& b) {
  return Arithmetic(BinaryFn::kAdd, Op::kAdd, a, b);
}
Term operator-(const Operand& a, const Operand& b) {
  return Arithmetic(BinaryFn::kSub, Op::kSub, a, b);
}
Term operator*(const Operand& a, const Operand& b) {
  return Arithmetic(BinaryFn::kMul, Op::kMul, a, b);
}
Term operator/(const Operand& a, const Operand& b) { return Binary(BinaryFn::kDiv, a, b); }
Term operator-(Term x) { return Unary(UnaryFn::kNeg, x); }
Term Atan2(const Operand& y, const Operand& x) { return Binary(BinaryFn::kAtan2, y, x); }
Term Complex(const Operand& re, const Operand& im) { return Apply({.op = kComplex}, {re, im}); }

Term Real(Term x) { return Unary(UnaryFn::kReal, x); }
Term Imag(Term x) { return Unary(UnaryFn::kImag, x); }
Term Conj(Term x) { return Unary(UnaryFn::kConj, x); }
Term NormSqr(Term x) { return Unary(UnaryFn::kNormSqr, x); }
Term Sqrt(Term x) { return Unary(UnaryFn::kSqrt, x); }
Term Exp(Term x) { return Unary(UnaryFn::kExp, x); }
Term Sin(Term x) { return Unary(UnaryFn::kSin, x); }
Term Cos(Term x) { return Unary(UnaryFn::kCos, x); }
Term Log(Term x) { return Unary(UnaryFn::kLog, x); }

Term PowI(Term x, int32_t exponent) {
  return Apply({.op = kUnary, .unary = UnaryFn::kPowI, .exponent = exponent}, AsScalars({x}));
}

Term MatMul(Term a, Term b) {
  return Apply({.op = b.kind().form == ValueKind::Form::kVector ? kMatVec : kMatMul}, {a, b});
}

Term Dot(Term a, Term b) { return Apply({.op = kDot}, {a, b}); }
Term Solve(Term matrix, Term rhs) { return Apply({.op = kSolve}, {matrix, rhs}); }

Term SolveRow(Term row, const std::vector<Operand>& rhs) {
  return row.builder().Emit({.op = kSolveRow, .slot = row.builder().SlotOf(row)}, rhs);
}

Term SolveRowAdjointElement(Term row, uint32_t index, const Operand& adjoint) {
  const KernelInstruction instruction{.op = kSolveRowAdjointElement,
                                      .slot = row.builder().SlotOf(row),
                                      .index = index,
                                      .length = row.kind().rows};
  return row.builder().Emit(instruction, {adjoint});
}

Term SubgroupReduce(SubgroupReduceOp op, Term x, uint32_t width) {
  return Apply({.op = kSubgroupReduce, .subgroup = op, .length = width}, {x});
}

Term Equal(const Operand& a, const Operand& b) { return Compare(Op::kEqual, a, b); }
Term Ne(const Operand& a, const Operand& b) { return Compare(Op::kNe, a, b); }
Term operator<(const Operand& a, const Operand& b) { return Compare(Op::kLt, a, b); }
Term operator<=(const Operand& a, const Operand& b) { return Compare(Op::kLe, a, b); }
Term operator>(const Operand& a, const Operand& b) { return Compare(Op::kGt, a, b); }
Term operator>=(const Operand& a, const Operand& b) { return Compare(Op::kGe, a, b); }

Term Select(Term condition, const Operand& then, const Operand& otherwise) {
  const Operands sides = Promoted(then, otherwise);
  return Apply({.op = kSelect}, {condition, sides[0], sides[1]});
}

Term FloorDiv(const Operand& a, const Operand& b) { return U32Binary(Op::kDiv, a, b); }
Term operator%(const Operand& a, const Operand& b) { return U32Binary(Op::kRem, a, b); }
Term operator&(const Operand& a, const Operand& b) { return U32Binary(Op::kBitAnd, a, b); }
Term operator|(const Operand& a, const Operand& b) { return U32Binary(Op::kBitOr, a, b); }
Term operator^(const Operand& a, const Operand& b) { return U32Binary(Op::kBitXor, a, b); }
Term operator<<(const Operand& a, const Operand& b) { return U32Binary(Op::kShl, a, b); }
Term operator>>(const Operand& a, const Operand& b) { return U32Binary(Op::kShr, a, b); }
Term Minimum(const Operand& a, const Operand& b) { return U32Binary(Op::kMinimum, a, b); }
Term Maximum(const Operand& a, const Operand& b) { return U32Binary(Op::kMaximum, a, b); }
Term BitNot(Term x) { return U32Unary(Op::kBitNot, x); }
Term Popcount(Term x) { return U32Unary(Op::kPopcount, x); }
Term Clz(Term x) { return U32Unary(Op::kClz, x); }
Term Ctz(Term x) { return U32Unary(Op::kCtz, x); }
Term ToReal(Term x) { return Apply({.op = kToReal}, {x}); }
Term ToU32(Term x) { return Apply({.op = kToU32}, {x}); }

}  // namespace terms
}  // namespace kiln
