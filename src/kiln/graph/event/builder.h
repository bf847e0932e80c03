#pragma once

#include <complex>
#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kiln/graph/event/event_kernel.h"

namespace kiln {

class EventBuilder;

// Terms and their functions, which argument-dependent lookup finds.
namespace terms {

// A value in an event kernel that is being built. It is valid for as long as its builder is.
class Term {
 public:
  Term(EventBuilder& builder, ValueId id) : builder_(&builder), id_(id) {}

  EventBuilder& builder() const { return *builder_; }
  ValueId id() const { return id_; }
  ValueKind kind() const;

  Term operator[](uint32_t index) const;
  Term operator()(uint32_t row, uint32_t col) const;

 private:
  EventBuilder* builder_;
  ValueId id_;
};

// A term, or a number that becomes a constant. A std::complex stays complex even on the real axis.
struct Operand {
  Operand(Term term) : term(term) {}
  Operand(std::integral auto number) : re(static_cast<double>(number)), is_integer(true) {}
  Operand(double number) : re(number) {}
  Operand(std::complex<double> number) : re(number.real()), im(number.imag()) {}

  std::optional<Term> term;
  double re = 0;
  std::optional<double> im;
  bool is_integer = false;
};

Term operator+(const Operand& a, const Operand& b);
Term operator-(const Operand& a, const Operand& b);
Term operator*(const Operand& a, const Operand& b);
Term operator/(const Operand& a, const Operand& b);
Term operator-(Term x);
Term Atan2(const Operand& y, const Operand& x);
Term Complex(const Operand& re, const Operand& im);

Term Real(Term x);
Term Imag(Term x);
Term Conj(Term x);
Term NormSqr(Term x);
Term Sqrt(Term x);
Term Exp(Term x);
Term Sin(Term x);
Term Cos(Term x);
Term Log(Term x);
Term PowI(Term x, int32_t exponent);
Term PowI(Term x, std::floating_point auto exponent) = delete;  // Use Sqrt, or Exp and Log.

// A matrix times a matrix or a vector.
Term MatMul(Term a, Term b);
// Neither side is conjugated.
Term Dot(Term a, Term b);
Term Solve(Term matrix, Term rhs);
// `row` is a vector column that holds one row of each event's inverse matrix.
Term SolveRow(Term row, const std::vector<Operand>& rhs);
Term SolveRowAdjointElement(Term row, uint32_t index, const Operand& adjoint);
Term SubgroupReduce(SubgroupReduceOp op, Term x, uint32_t width);

// Of two reals or two u32s. Each gives a u32 of 0 or 1.
Term Equal(const Operand& a, const Operand& b);
Term Ne(const Operand& a, const Operand& b);
Term operator<(const Operand& a, const Operand& b);
Term operator<=(const Operand& a, const Operand& b);
Term operator>(const Operand& a, const Operand& b);
Term operator>=(const Operand& a, const Operand& b);
// `then` where the condition, a u32, is not 0.
Term Select(Term condition, const Operand& then, const Operand& otherwise);

// Of u32s and integers. So are +, - and *, unless an operand is neither: then, and in /, a u32
// counts as a real.
Term FloorDiv(const Operand& a, const Operand& b);
Term operator%(const Operand& a, const Operand& b);
Term operator&(const Operand& a, const Operand& b);
Term operator|(const Operand& a, const Operand& b);
Term operator^(const Operand& a, const Operand& b);
Term operator<<(const Operand& a, const Operand& b);
Term operator>>(const Operand& a, const Operand& b);
Term Minimum(const Operand& a, const Operand& b);
Term Maximum(const Operand& a, const Operand& b);
Term BitNot(Term x);
Term Popcount(Term x);
Term Clz(Term x);
Term Ctz(Term x);
Term ToReal(Term x);
Term ToU32(Term x);  // Truncates and saturates.

}  // namespace terms

// Builds an event kernel from formulas:
//
//   EventBuilder e;
//   auto s = e.Column("s");
//   auto mass = e.Parameter(), width = e.Parameter();
//   auto intensity = NormSqr(1 / (mass * mass - s - 1i * mass * width));
//   e.Output("nll", intensity, {.reduce = EventReduce::kNll});
//   e.Output("grad", intensity, {.reduce = EventReduce::kNll, .gradient = {mass, width}});
//   EventKernel kernel = e.Build();
//
// An instruction that breaks a rule throws kInvalid at once; names and outputs wait for Build().
class EventBuilder {
 public:
  using Term = terms::Term;
  using Operand = terms::Operand;

  struct OutputOptions {
    EventReduce reduce = EventReduce::kNone;
    std::optional<Term> weights;  // A real column.
    std::vector<Term> gradient;   // Parameters.
  };

  explicit EventBuilder(DType precision = kF64);
  EventBuilder(const EventBuilder&) = delete;
  EventBuilder& operator=(const EventBuilder&) = delete;

  // An input with one entry for each event: a scalar, or of shape {n} or {rows, cols}.
  Term Column(const std::string& name, DType dtype = kF64, const std::vector<int64_t>& shape = {});
  // The next of a launch's scalars.
  Term Parameter();
  std::vector<Term> Parameters(int count);
  Term Lift(const Operand& operand);

  Term Sum(const std::vector<Operand>& terms);
  Term Product(const std::vector<Operand>& factors);
  Term Vector(const std::vector<Operand>& elements);
  Term Matrix(const std::vector<std::vector<Operand>>& rows);
  // Any instruction. `operands` become its arguments.
  Term Emit(KernelInstruction instruction, const std::vector<Operand>& operands = {});

  void Output(const std::string& name, const Operand& value, const OutputOptions& options);
  void Output(const std::string& name, const Operand& value) { Output(name, value, {}); }
  EventKernel Build() const;

  ValueKind KindOf(Term term) const { return kernel_.kinds[term.id()]; }
  // The input's number. Throws kInvalid unless the term is a column.
  uint32_t SlotOf(Term column) const;

 private:
  const KernelInstruction& Definition(Term term) const;

  EventKernel kernel_;
  uint32_t parameter_count_ = 0;
};

}  // namespace kiln
