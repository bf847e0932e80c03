#include "kiln/codegen/tensor/rewriter.h"

#include <utility>

namespace kiln {

Substitution Substitution::Of(const Point& point) {
  Substitution substitution;
  for (size_t slot = 0; slot < point.size(); ++slot) substitution.axes.emplace(slot, point[slot]);
  return substitution;
}

Rewriter::Rewriter(Terms& terms, Substitution substitution)
    : terms_(terms),
      substitution_(std::move(substitution)),
      changes_only_axes_(substitution_.symbols.empty() && substitution_.guard == Terms::kTrue &&
                         !substitution_.load && substitution_.terms.empty()) {
  values_.insert(substitution_.terms.begin(), substitution_.terms.end());
  for (const auto& [slot, index] : substitution_.axes) changed_axes_ |= AxisBit(slot);
}

Extent Rewriter::operator()(const Extent& extent) {
  if (substitution_.symbols.empty()) return extent;
  return extent.Substitute([&](SymbolId symbol) {
    const auto replacement = substitution_.symbols.find(symbol);
    return replacement == substitution_.symbols.end() ? Extent::Symbol(symbol)
                                                      : replacement->second;
  });
}

const Index& Rewriter::Atom(TermId atom) {
  if (const auto done = atoms_.find(atom); done != atoms_.end()) return done->second;
  const Term& term = terms_[atom];
  const Extent extent = (*this)(term.extent);
  Index index;
  if (term.kind == TermKind::kQuotient) {
    index = terms_.FloorDiv((*this)(term.index), extent);
  } else if (term.kind == TermKind::kClamp) {
    index = terms_.Clamp((*this)(term.operands[0]), extent);
  } else if (term.kind == TermKind::kIteration) {
    index = terms_.Iteration(extent);
  } else if (const auto axis = substitution_.axes.find(term.id); axis != substitution_.axes.end()) {
    index = axis->second;
  } else {
    index = terms_.Axis(term.id, extent);
  }
  return atoms_.emplace(atom, std::move(index)).first->second;
}

Index Rewriter::operator()(const Index& index) {
  Index sum = (*this)(index.constant);
  for (const auto& [atom, weight] : index.addends) sum = sum + Atom(atom) * (*this)(weight);
  return sum;
}

TermId Rewriter::operator()(TermId id) {
  if (changes_only_axes_ && (terms_.AxesOf(id) & changed_axes_) == 0) return id;
  if (const auto done = values_.find(id); done != values_.end()) return done->second;
  Term term = terms_[id];
  for (TermId& operand : term.operands) operand = (*this)(operand);
  term.index = (*this)(term.index);
  const bool is_load = term.kind == TermKind::kLoad;
  if (is_load || term.kind == TermKind::kCheck) {
    term.operands.back() = terms_.And(term.operands.back(), substitution_.guard);
  }
  TermId result = terms_.Make(std::move(term));
  if (is_load && substitution_.load && terms_[result].kind == TermKind::kLoad) {
    result = substitution_.load(result);
  }
  return values_[id] = result;
}

}  // namespace kiln
