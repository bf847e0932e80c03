#include "kiln/codegen/steps/step_work.h"

#include <algorithm>
#include <set>
#include <utility>

#include "kiln/codegen/ir/math.h"

namespace kiln::steps {
namespace {

// No plan has this many buffers.
constexpr BufferId kFirstOperandName = BufferId{1} << 31;

// A scope works these out from their indices, and not from their operands' values.
bool IsLeaf(const Term& term) {
  using enum TermKind;
  return term.kind == kLoad || term.kind == kRandom || term.kind == kIndex || term.kind == kHolds ||
         term.kind == kResult || term.kind == kConstant || term.kind == kScalar;
}

std::vector<TermId> KeptTerms(const Terms& terms, const StepWork& work) {
  if (!work.loop.IsTwoWay()) return {};
  std::vector<TermId> nexts;
  for (const Loop::Carry& carry : work.loop.carries) {
    if (!carry.is_reversed) nexts.push_back(carry.next);
  }
  std::set<TermId> costly;
  terms.Walk(nexts, [&](TermId term) {
    if (OwnCost(terms[term]) >= ir::ElementwiseCost(Op::kExp) && work.IsFull(terms, term)) {
      costly.insert(term);
    }
    return !IsLeaf(terms[term]);
  });
  std::vector<TermId> kept;
  terms.Walk(work.loop.StepRoots(), [&](TermId term) {
    // That is the following step's state, which is kept anyway.
    if (std::ranges::count(nexts, term) > 0) return false;
    if (costly.contains(term)) kept.push_back(term);
    return !costly.contains(term) && !IsLeaf(terms[term]);
  });
  return kept;
}

}  // namespace

StepWork::StepWork(Terms& terms, const Loop& whole) : loop(whole) {
  const AxisSet sides = AxesIn(loop.shape) & kBothSides;
  const int shorter = Nominal(loop.shape[kRows]) < Nominal(loop.shape[kColumns]) ? kRows : kColumns;
  Substitution names;
  terms.Walk(loop.StepRoots(), [&](TermId term) {
    const TermKind kind = terms[term].kind;
    const AxisSet axes = terms.AxesOf(term);
    const bool is_resident = (axes & AxisBit(kTime)) == 0;
    if (kind == TermKind::kConstant || kind == TermKind::kScalar ||
        (!is_resident && (axes & kBothSides) == kBothSides) ||
        !terms.Find({&term, 1}, TermKind::kResult).empty()) {
      return !IsLeaf(terms[term]);
    }
    Operand operand{static_cast<BufferId>(kFirstOperandName + names.terms.size()), term,
                    axes & sides};
    if (!is_resident && operand.sides == 0) operand.sides = AxisBit(shorter);
    const Index place = DenseOffset(terms, Restrict(loop.shape, axes | operand.sides));
    names.terms[term] = terms.Result(operand.name, terms[term].dtype, place);
    (is_resident ? residents : staged).push_back(operand);
    return false;
  });
  Rewriter rewrite(terms, std::move(names));
  for (Loop::Carry& carry : loop.carries) carry.next = rewrite(carry.next);
  for (Loop::Fold& fold : loop.folds) fold.value = rewrite(fold.value);
  for (Loop::Output& output : loop.outputs) {
    if (output.folded == 0) output.value = rewrite(output.value);
  }
  kept = KeptTerms(terms, *this);
}

bool StepWork::IsFull(const Terms& terms, TermId term) const {
  return (AxesIn(loop.shape) & kBothSides & ~terms.AxesOf(term)) == 0;
}

}  // namespace kiln::steps
