#include "kiln/graph/grad/sweep.h"

#include <algorithm>
#include <utility>

#include "kiln/graph/analysis.h"
#include "kiln/graph/grad/rules.h"

namespace kiln::grad {
namespace {

// Whether each element's adjoint is multiplied by a slope that depends on data.
bool HasVaryingSlope(const Site& site, size_t operand) {
  using enum Op;
  constexpr Op kPassing[] = {kNeg,   kAdd,  kSub,     kAddScalar, kMulScalar, kCast,
                             kWhere, kRelu, kClamp,   kMaximum,   kMinimum,   kMaskedFill,
                             kReal,  kImag, kComplex, kFmax,      kFmin};
  const Op op = site.node().op;
  if (op == kMul || (op == kDiv && operand == 0)) {
    return site.result.graph().At(site.operand(1 - operand).id()).op != kConst;
  }
  return std::ranges::count(kPassing, op) == 0;
}

// The side that a `where` does not take may be singular, and 0 times its slope is then NaN.
Adjoint KeepZeros(const Site& site, const Adjoint& passed) {
  if (passed.IsZero()) return passed;
  const Value product = passed.Evaluate();
  return Where(Equal(site.adjoint.Evaluate(), 0) & Ne(product, product), 0, product);
}

Adjoint OperandAdjoint(const Site& site, size_t operand, const Extent& offset, bool is_masked) {
  const Op op = site.node().op;
  if (IsElementwise(op)) {
    Adjoint passed = ElementwiseAdjoint(site, operand);
    if (is_masked && HasVaryingSlope(site, operand)) passed = KeepZeros(site, passed);
    return passed.SumTo(site.result.shape(), site.operand(operand).shape());
  }
  const bool is_softmax =
      op == Op::kLogSoftmaxLastDim || (op == Op::kFused && site.node().operands.size() == 1);
  if (is_masked && is_softmax) return KeepZeros(site, FoldAdjoint(site, operand));
  const OpCategory category = Describe(op).category;
  if (category == OpCategory::kReduction || category == OpCategory::kContraction)
    return FoldAdjoint(site, operand);
  return MovementAdjoint(site, operand, offset);
}

}  // namespace

bool IsActive(const Node& node, const Activity& activity) {
  if (node.op == Op::kReducedCount || node.op == Op::kStopGradient) return false;
  // A scan's other slots may be floats even if this one is not.
  if (node.op != Op::kScan && !HasAdjoint(node.type.dtype)) return false;
  return std::ranges::any_of(node.operands,
                             [&](ValueId operand) -> bool { return activity[operand]; });
}

void Sweep::Add(ValueId value, const Adjoint& adjoint, bool is_masked) {
  if (!activity_[value] || adjoint.IsZero()) return;
  adjoints_[value].Add(adjoint);
  if (!is_masked) unmasked_.insert(value);
}

std::map<ValueId, Adjoint> Sweep::Run() && {
  while (!adjoints_.empty() && adjoints_.rbegin()->first >= first_) {
    const auto last = adjoints_.extract(std::prev(adjoints_.end()));
    Propagate({graph_, last.key()}, last.mapped());
  }
  return std::move(adjoints_);
}

void Sweep::Propagate(Value result, const Adjoint& adjoint) {
  const Node& node = graph_.At(result.id());
  if (node.op == Op::kView) {
    slots_[node.operands[0]][node.attributes.slot].Add(adjoint);
    adjoints_.try_emplace(node.operands[0]);
    return;
  }
  if (node.op == Op::kScan) {
    SlotAdjoints& slots = slots_[result.id()];
    slots[OwnSlot(node.attributes)].Add(adjoint);
    for (const auto& [value, part] : ScanAdjoints(result, slots, activity_)) Add(value, part);
    return;
  }
  const Site site{result, adjoint};
  const bool is_masked =
      node.op == Op::kWhere || node.op == Op::kMaskedFill || !unmasked_.contains(result.id());
  Extent offset;
  size_t first = 0;
  if (node.op == Op::kMatMul && !is_masked && activity_[node.operands[0]]) {
    if (const auto scores = AttentionAdjoint(site, activity_)) {
      Add(scores->first.id(), scores->second);
      first = 1;
    }
  }
  for (size_t i = first; i < node.operands.size(); ++i) {
    const Value operand = site.operand(i);
    if (activity_[operand.id()] && HasAdjoint(operand.dtype()))
      Add(operand.id(), OperandAdjoint(site, i, offset, is_masked), is_masked);
    if (node.op == Op::kConcat) offset += operand.shape()[node.attributes.axis];
  }
}

}  // namespace kiln::grad
