#include "kiln/codegen/event/linear_algebra.h"

#include <cfloat>
#include <cmath>
#include <ranges>

namespace kiln::event {
namespace {

Expr ArrayNode(NodeOp op, uint32_t rows, uint32_t cols, std::initializer_list<Expr> operands) {
  const Expr first = *operands.begin();
  Node node{.op = op, .dtype = first->dtype, .row = rows, .col = cols};
  for (const Expr operand : operands) node.operands.push_back(operand.id());
  return first.graph().Add(std::move(node));
}

template <typename Function>
Expr Tabulate(uint32_t rows, uint32_t cols, const Function& element) {
  std::vector<Complex> elements;
  for (uint32_t row = 0; row < rows; ++row) {
    for (uint32_t col = 0; col < cols; ++col) elements.push_back(element(row, col));
  }
  return Pack(rows, cols, elements);
}

Expr Or(Expr a, Expr b) { return a ? Apply(NodeOp::kOr, {a, b}) : b; }

}  // namespace

Expr Pack(uint32_t rows, uint32_t cols, std::span<const Complex> elements) {
  Node node{.op = NodeOp::kPack, .dtype = elements[0].re->dtype, .row = rows, .col = cols};
  for (const Complex& element : elements) {
    node.operands.insert(node.operands.end(), {element.re.id(), element.im.id()});
  }
  return elements[0].re.graph().Add(std::move(node));
}

Complex Element(Expr array, uint32_t row, uint32_t col) {
  if (array->op == NodeOp::kPack) {
    const size_t position = 2 * (size_t{row} * array->col + col);
    return {array.operand(position), array.operand(position + 1)};
  }
  if (array->op == NodeOp::kInputArray) {
    return InputElement(array.graph(), array->dtype, array->index, row, col);
  }
  return Complex::FromPair(
      array.graph().Add({NodeOp::kElement, array->dtype, {array.id()}, 0, row, col}));
}

std::vector<Complex> Elements(Expr array, Zeros zeros) {
  std::vector<Complex> elements;
  for (uint32_t row = 0; row < array->row; ++row) {
    for (uint32_t col = 0; col < array->col; ++col) {
      elements.push_back(Element(array, row, col).With(zeros));
    }
  }
  return elements;
}

Complex InputElement(ExprGraph& graph, DType dtype, uint64_t slot, uint32_t row, uint32_t col) {
  const Expr re = graph.Add({NodeOp::kInput, dtype, {}, slot, row, col});
  return IsComplex(graph.InputType(slot)) ? Complex::FromPair(re) : Complex::FromReal(re);
}

Expr ArraySum(Expr a, Expr b) {
  if (a->size() > kUnrollLimit) return ArrayNode(NodeOp::kArraySum, a->row, a->col, {a, b});
  return Tabulate(a->row, a->col, [&](uint32_t row, uint32_t col) {
    const Complex first = Element(a, row, col);
    return first + Element(b, row, col);
  });
}

Expr Product(Expr a, Expr b, Zeros zeros) {
  if (a->size() * b->col > kUnrollLimit) return ArrayNode(NodeOp::kProduct, a->row, b->col, {a, b});
  return Tabulate(a->row, b->col, [&](uint32_t row, uint32_t col) {
    const auto term = [&](uint32_t k) {
      const Complex left = Element(a, row, k).With(zeros);
      return left * Element(b, k, col);
    };
    Complex sum = term(0);
    for (uint32_t k = 1; k < a->col; ++k) sum = sum + term(k);
    return sum;
  });
}

Expr ConjugateTranspose(Expr a) {
  if (a->size() > kUnrollLimit) return ArrayNode(NodeOp::kConjugateTranspose, a->col, a->row, {a});
  return Tabulate(a->col, a->row,
                  [&](uint32_t row, uint32_t col) { return Conj(Element(a, col, row)); });
}

Expr Transpose(Expr vector) {
  if (vector->size() > kUnrollLimit) {
    return ArrayNode(NodeOp::kTranspose, vector->col, vector->row, {vector});
  }
  return Pack(vector->col, vector->row, Elements(vector));
}

Factorization::Factorization(Expr matrix)
    : size_(matrix->row), looped_(ArrayNode(NodeOp::kFactor, size_ + 1, size_, {matrix})) {
  const Expr flag = Element(looped_, size_, 0).im;
  singular_ = Compare(Op::kNe, flag, flag.Constant(0));
}

Factorization::Factorization(uint32_t size, const ElementOf& element, Zeros zeros)
    : size_(size), zeros_(zeros), elements_(size_t{size} * size), swaps_(size) {
  for (uint32_t col = 0; col < size_; ++col) {
    for (uint32_t row = 0; row < size_; ++row) At(row, col) = element(row, col).With(zeros);
    Eliminate(col, &At(0, col), size_);
    FinishColumn(col);
  }
}

// Records the step's swap, and returns the pivot's squared magnitude.
Expr Factorization::ChoosePivot(uint32_t step) {
  Expr best = NormSqr(At(step, step));
  for (uint32_t row = step + 1; row < size_; ++row) {
    if (At(row, step).IsZero()) continue;
    const Expr norm = NormSqr(At(row, step));
    const Expr better = Compare(Op::kLt, best, norm);
    best = Select(better, norm, best);
    swaps_[step].push_back({row, better});
  }
  Expr beaten;  // By a later row.
  for (Swap& swap : swaps_[step] | std::views::reverse) {
    const Expr better = swap.condition;
    if (beaten) swap.condition = Apply(NodeOp::kAnd, {better, Apply(NodeOp::kNot, {beaten})});
    beaten = Or(beaten, better);
  }
  return best;
}

void Factorization::ApplySwap(uint32_t step, Complex* column, size_t stride) const {
  Complex& pivot = column[step * stride];
  const Complex displaced = pivot;
  for (const auto& [row, condition] : swaps_[step]) {
    Complex& other = column[row * stride];
    pivot = Select(condition, other, pivot);
    other = Select(condition, displaced, other);
  }
}

void Factorization::FinishColumn(uint32_t step) {
  const Expr norm = ChoosePivot(step);
  norms_.push_back(norm);
  const Expr smallest = norm.Constant(norm->dtype == kF32 ? FLT_MIN : DBL_MIN);
  singular_ = Or(singular_, Compare(Op::kLt, norm, smallest));
  singular_ = Or(singular_, Compare(Op::kEqual, norm, norm.Constant(HUGE_VAL)));
  ApplySwap(step, &At(0, step), size_);
  for (uint32_t row = step + 1; row < size_; ++row) {
    // Exact, so that two equal rows cancel and the matrix is found singular.
    At(row, step) = ExactRatio(At(row, step), At(step, step), norm);
  }
}

void Factorization::Eliminate(uint32_t steps, Complex* column, size_t stride) const {
  for (uint32_t step = 0; step < steps; ++step) {
    ApplySwap(step, column, stride);
    for (uint32_t row = step + 1; row < size_; ++row) {
      column[row * stride] = column[row * stride] - At(row, step) * column[step * stride];
    }
  }
}

Complex Factorization::InversePivot(uint32_t step) const {
  return Conj(At(step, step).With(Zeros::kUnsigned)) * InverseOfNorm(norms_[step]);
}

Expr Factorization::Solve(Expr rhs) const {
  if (looped_) return ArrayNode(NodeOp::kSubstitute, size_, 1, {looped_, rhs});
  std::vector<Complex> x = Elements(rhs, zeros_);
  Eliminate(size_, x.data(), 1);
  for (uint32_t step = size_; step-- > 0;) {
    x[step] = zeros_ == Zeros::kSigned ? x[step] / At(step, step) : x[step] * InversePivot(step);
    for (uint32_t row = 0; row < step; ++row) x[row] = x[row] - At(row, step) * x[step];
  }
  return Pack(size_, 1, x);
}

Expr Factorization::SolveAdjoint(Expr rhs) const {
  if (looped_) return ArrayNode(NodeOp::kSubstituteAdjoint, size_, 1, {looped_, rhs});
  const auto conjugate = [&](uint32_t row, uint32_t col) {
    return Conj(At(row, col).With(Zeros::kUnsigned));
  };
  std::vector<Complex> x = Elements(rhs);
  for (uint32_t step = 0; step < size_; ++step) {
    x[step] = x[step] * Conj(InversePivot(step));
    for (uint32_t col = step + 1; col < size_; ++col) {
      x[col] = x[col] - conjugate(step, col) * x[step];
    }
  }
  for (uint32_t step = size_; step-- > 0;) {
    for (uint32_t row = step + 1; row < size_; ++row) {
      x[step] = x[step] - conjugate(row, step) * x[row];
    }
    ApplySwap(step, x.data(), 1);
  }
  return Pack(size_, 1, x);
}

}  // namespace kiln::event
