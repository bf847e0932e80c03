#include "kiln/codegen/generate/masked_loads.h"

#include <map>
#include <set>

#include "kiln/codegen/generate/scope.h"

namespace kiln {
namespace {

// A scalar condition that holds if `condition` does in some lane.
TermId InSomeLane(Terms& terms, TermId condition, bool negated, int lanes) {
  const Term& term = terms[condition];
  if (term.kind == TermKind::kHolds) {
    const auto walk = WalkOfLanes(terms, negated ? term.index * -1 - 1 : term.index);
    return walk ? terms.Holds(walk->start + std::max<int64_t>(walk->stride, 0) * (lanes - 1))
                : Terms::kTrue;
  }
  if (term.kind != TermKind::kApply || terms[term.operands[0]].dtype != kBool) return Terms::kTrue;
  if (term.op == Op::kBitNot) return InSomeLane(terms, term.operands[0], !negated, lanes);
  const auto simple = [&](TermId operand) {
    return terms[operand].kind == TermKind::kHolds ? InSomeLane(terms, operand, negated, lanes)
                                                   : Terms::kTrue;
  };
  const TermId a = simple(term.operands[0]);
  const TermId b = simple(term.operands[1]);
  return (term.op == Op::kBitAnd) != negated ? terms.And(a, b) : terms.Or(a, b);
}

// The loads that the roots use other than through `select`'s operand number `side`.
std::set<TermId> UsedElsewhere(const Terms& terms, std::vector<TermId> roots, TermId select,
                               int side) {
  roots.insert(roots.end(), {terms[select].operands[0], terms[select].operands[3 - side]});
  std::set<TermId> loads;
  terms.Walk(roots, [&](TermId term) {
    if (terms[term].kind == TermKind::kLoad) loads.insert(term);
    return term != select;
  });
  return loads;
}

}  // namespace

void SkipMaskedLoads(Terms& terms, FusedKernel& kernel, int lanes) {
  const std::vector<TermId> roots = kernel.Roots();
  // An index that was never loaded could be reported as out of range.
  if (!terms.Find(roots, TermKind::kCheck).empty()) return;
  std::map<TermId, TermId> guarded;
  for (const TermId select : terms.Find(roots, TermKind::kSelect)) {
    for (const int side : {1, 2}) {
      const TermId wanted = InSomeLane(terms, terms[select].operands[0], side == 2, lanes);
      if (wanted == Terms::kTrue) continue;
      const std::set<TermId> elsewhere = UsedElsewhere(terms, roots, select, side);
      for (const TermId id : terms.Find({&terms[select].operands[side], 1}, TermKind::kLoad)) {
        const Term& load = terms[id];
        const bool is_vector = (terms.AxesOf(id) & AxisBit(kLaneSlot)) != 0;
        if (is_vector && load.operands[0] == Terms::kTrue && !elsewhere.contains(id)) {
          guarded.emplace(id, terms.Load(load.id, load.dtype, load.index, wanted));
        }
      }
    }
  }
  if (guarded.empty()) return;
  Rewriter rewrite(terms, {.load = [&](TermId load) {
                     return guarded.contains(load) ? guarded.at(load) : load;
                   }});
  for (Stage* stage : kernel.Stages()) stage->Rewrite(rewrite);
}

}  // namespace kiln
