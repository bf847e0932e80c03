#include "kiln/graph/grad/adjoint.h"

#include <algorithm>
#include <numeric>

#include "kiln/graph/assembler.h"

namespace kiln::grad {
namespace {

// These keep the backward graph within a constant multiple of the forward one.
constexpr size_t kMostTerms = 4;
constexpr size_t kMostFactors = 4;

Value Product(const std::vector<Value>& factors) {
  return std::accumulate(factors.begin() + 1, factors.end(), factors[0], std::multiplies());
}

// Axes count from the end here, from 1, as broadcasting aligns them.
Extent ExtentAt(const Shape& shape, size_t from_end) {
  return from_end <= shape.size() ? shape[shape.size() - from_end] : 1;
}

bool IsFolded(const Shape& from, const Shape& to, size_t from_end) {
  return ExtentAt(from, from_end) != ExtentAt(to, from_end);
}

// What is left of `shape` once it is folded like `from` to `to`.
Shape FoldedShape(const Shape& shape, const Shape& to) {
  Shape folded(shape.end() - std::min(shape.size(), to.size()), shape.end());
  for (size_t axis = 1; axis <= folded.size(); ++axis) {
    if (ExtentAt(to, axis) == 1) folded[folded.size() - axis] = 1;
  }
  return folded;
}

bool Varies(Value factor, const Shape& to) {
  for (int axis = 1; axis <= factor.rank(); ++axis) {
    if (ExtentAt(to, axis) == 1 && ExtentAt(factor.shape(), axis) != 1) return true;
  }
  return false;
}

// True for x - mean(x) over the very axes that are folded: its sum is zero.
bool IsCentred(Value value, const Shape& to) {
  const GraphAssembler& graph = value.graph();
  const Node* node = &graph.At(value.id());
  if (node->op == Op::kCast && IsFloat(graph.TypeOf(node->operands[0]).dtype)) {
    node = &graph.At(node->operands[0]);
  }
  if (node->op != Op::kSub) return false;
  const Node& mean = graph.At(node->operands[1]);
  const bool aligned =
      mean.op == Op::kMeanAll || (mean.op == Op::kMeanDim && mean.attributes.keepdim);
  if (!aligned || mean.operands[0] != node->operands[0]) return false;
  return std::ranges::all_of(mean.attributes.axes,
                             [&](int axis) { return ExtentAt(to, value.rank() - axis) == 1; });
}

}  // namespace

void Adjoint::Add(const Adjoint& other) {
  terms_.insert(terms_.end(), other.terms_.begin(), other.terms_.end());
  if (terms_.size() > kMostTerms) *this = Evaluate();
}

Adjoint Adjoint::Negated() const {
  Adjoint negated = *this;
  for (Term& term : negated.terms_) term.negative = !term.negative;
  return negated;
}

Adjoint Adjoint::Times(Value factor) const {
  const bool has_room = terms_.size() == 1 && terms_[0].factors.size() < kMostFactors;
  Adjoint product = has_room ? *this : Adjoint(Evaluate());
  std::vector<Value>& factors = product.terms_[0].factors;
  if (factors.back().shape() == factor.shape()) {
    factors.back() = factors.back() * factor;
  } else {
    factors.push_back(factor);
  }
  return product;
}

Adjoint Adjoint::Times(double factor) const { return Times(Full(terms_[0].factors[0], factor)); }

Adjoint Adjoint::Over(Value divisor) const {
  const Value dividend = Evaluate();
  const Value quotient = dividend / divisor;
  // A divisor that is broadcast is inverted once, instead of dividing at every element.
  return quotient.shape() == divisor.shape() ? quotient : Times(Recip(divisor));
}

Value Adjoint::Evaluate() const {
  Value sum = Product(terms_[0].factors);
  if (terms_[0].negative) sum = -sum;
  for (size_t i = 1; i < terms_.size(); ++i) {
    const Value product = Product(terms_[i].factors);
    sum = terms_[i].negative ? sum - product : sum + product;
  }
  return sum;
}

Adjoint Adjoint::SumTo(const Shape& from, const Shape& to) const {
  if (IsZero() || from == to) return *this;
  if (IsComplex(terms_[0].factors[0].dtype())) return ReduceSumTo(Expand(from), to);
  Adjoint sum;
  Adjoint together;  // The terms that have nothing to leave out share one fold.
  for (const Term& term : terms_) {
    const auto stays = [&](Value factor) { return Varies(factor, to); };
    if (std::ranges::all_of(term.factors, stays)) {
      together.terms_.push_back(term);
    } else {
      sum.Add(FoldTerm(term, from, to));
    }
  }
  if (!together.IsZero()) sum.Add(FoldTerm({{together.Evaluate()}}, from, to));
  return sum;
}

Adjoint Adjoint::FoldTerm(const Term& term, const Shape& from, const Shape& to) {
  std::vector<Value> varying;
  std::vector<Value> factors;
  for (const Value& factor : term.factors) {
    const bool varies = Varies(factor, to);
    if (varies) varying.push_back(factor);
    if (!varies) factors.push_back(Reshape(factor, FoldedShape(factor.shape(), to)));
  }
  if (varying.size() == 1 && IsCentred(varying[0], to)) return {};

  const Value any = term.factors[0];
  const Value inner = varying.empty() ? Full(any, 1.0) : Product(varying);
  Extent count = 1;
  Extent repeats = 1;  // How often the broadcast repeats each element of `inner`.
  for (size_t axis = 1; axis <= from.size(); ++axis) {
    if (!IsFolded(from, to, axis)) continue;
    count *= ExtentAt(from, axis);
    if (ExtentAt(inner.shape(), axis) == 1) repeats *= ExtentAt(from, axis);
  }
  Adjoint folded = ReduceSumTo(inner, FoldedShape(inner.shape(), to));
  if (repeats != 1) folded = folded.Times(ValueOf(repeats, any, any.dtype()));
  for (const Value& factor : factors) folded = folded.Times(factor);
  // An empty sum is zero, even if a factor that was left out is not finite.
  if ((repeats != 1 || !factors.empty()) && !(count - 1).IsNonNegative()) {
    folded = Where(ValueOf(count, any, kI64) > 0, folded.Evaluate(), 0);
  }
  return term.negative ? folded.Negated() : folded;
}

Value OrZero(const Adjoint& adjoint, Value value) {
  if (!adjoint.IsZero()) return adjoint.Expand(value.shape());
  return Filled(value, 0.0, ComputeType(value.dtype()), value.shape());
}

Value Filled(Value any, const Number& value, DType dtype, const Shape& shape) {
  return ops::Constant(any.graph(), value, dtype, shape);
}

Value ValueOf(const Extent& extent, Value any, DType dtype) {
  if (extent.IsConstant()) return Filled(any, extent.constant(), dtype);
  return ReducedCount(Filled(any, 0.0, kU8, {extent}), {}, dtype);
}

Value Positions(Value x, int axis) {
  const AttributeSpec spec{.length = x.shape()[axis], .dtype = kI64};
  Value positions(x.graph(), x.graph().AddNode(Op::kIota, {}, spec));
  while (positions.rank() < x.rank() - axis) positions = Unsqueeze(positions, 1);
  return positions;
}

}  // namespace kiln::grad
