#include "kiln/codegen/product/cuda/soft_cap.h"

#include <cmath>
#include <vector>

#include "kiln/codegen/ir/math/functions.h"
#include "kiln/codegen/tensor/rewriter.h"

namespace kiln::cuda {

std::optional<TermId> FindCap(const Terms& terms, std::span<const TermId> roots, BufferId product) {
  const auto is_product = [&](TermId id) {
    return terms[id].kind == TermKind::kResult && terms[id].id == product;
  };
  const auto is_cap = [&](TermId id) {
    const Term& term = terms[id];
    if (term.kind != TermKind::kApply || term.op != Op::kTanh || term.dtype != kF32) return false;
    const std::vector<TermId> results = terms.Find({&id, 1}, TermKind::kResult);
    return results.size() == 1 && is_product(results[0]) && terms[results[0]].dtype == kF32;
  };
  std::vector<TermId> ways;
  terms.Walk(roots, [&](TermId id) {
    if (!is_cap(id) && !is_product(id)) return true;
    ways.push_back(id);
    return false;
  });
  return ways.size() == 1 && is_cap(ways[0]) ? std::optional(ways[0]) : std::nullopt;
}

TermId WithoutDivisions(Terms& terms, TermId term) {
  for (const TermId id : terms.Find({&term, 1}, TermKind::kApply)) {
    const Term quotient = terms[id];
    if (quotient.op != Op::kDiv || quotient.dtype != kF32 ||
        terms.Find({&id, 1}, TermKind::kResult).empty())
      continue;
    const double reciprocal = 1 / ToDouble(terms.AsConstant(quotient.operands[1]).value_or(0.0));
    if (!std::isnormal(static_cast<float>(reciprocal))) continue;
    const TermId product =
        terms.Apply(Op::kMul, {quotient.operands[0], terms.Constant(kF32, reciprocal)});
    return WithoutDivisions(terms, Rewriter(terms, {.terms = {{id, product}}})(term));
  }
  return term;
}

void ApplyTanh(const Sums& sums) {
  Value largest = ir::Abs(sums.at(0, 0).Get());
  for (const ir::Variable& four : sums.variables()) largest = Max(largest, ir::Abs(four.Get()));
  largest.builder().If(
      AnyLane(largest >= ir::kTanhNearZero), [&] { sums.Change(ir::Tanh); },
      [&] { sums.Change(ir::TanhNearZero); });
}

}  // namespace kiln::cuda
