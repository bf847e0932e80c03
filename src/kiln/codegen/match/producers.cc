#include "kiln/codegen/match/producers.h"

#include <ranges>

namespace kiln {

std::optional<Producers::Producer> Producers::Of(TermId load) const {
  const Term& term = terms[load];
  if (term.kind != TermKind::kLoad || term.operands[0] != Terms::kTrue || plan_.IsInput(term.id)) {
    return std::nullopt;
  }
  for (const Stage& stage : stages_ | std::views::reverse) {
    const std::vector<Store>& writes = stage.totals.empty() ? stage.stores : stage.totals;
    if (writes.size() != 1 || writes[0].buffer != term.id) continue;
    const Shape kept = Restrict(stage.shape, ~stage.folded);
    if (ElementCount(kept) != plan_.ElementsOf(term.id) ||
        writes[0].offset != DenseOffset(terms, kept)) {
      break;
    }
    return Producer{&stage, terms.Digits(term.index, kept)};
  }
  return std::nullopt;
}

TermId Producers::ValueAt(const Producer& producer, TermId value) const {
  if (producer.point == terms.Axes(producer.stage->shape)) return value;
  return Rewriter(terms, Substitution::Of(producer.point))(value);
}

TermId Producers::Open(TermId term) const {
  // A map that only copies may load from another, and so on without end.
  constexpr int kMostCopies = 4;
  for (int copies = 0; copies < kMostCopies; ++copies) {
    const std::optional<Producer> producer = Of(Narrowest(terms, term));
    if (!producer || producer->stage->kind != Stage::Kind::kMap) break;
    term = terms.Cast(ValueAt(*producer, producer->stage->values[0]), terms[term].dtype);
  }
  return term;
}

std::optional<TermId> Producers::Folded(TermId total, Monoid monoid, const Shape& shape,
                                        AxisSet axes) const {
  std::optional<Producer> producer = (terms.AxesOf(total) & axes) == 0 ? Of(total) : std::nullopt;
  if (!producer) return std::nullopt;
  const Stage& fold = *producer->stage;
  if (fold.kind != Stage::Kind::kFold || fold.monoid != monoid ||
      CountAlong(fold.shape, fold.folded) != CountAlong(shape, axes)) {
    return std::nullopt;
  }
  const Point columns =
      terms.Digits(DenseOffset(terms, Restrict(shape, axes)), Restrict(fold.shape, fold.folded));
  for (size_t slot = 0; slot < columns.size(); ++slot) {
    if ((fold.folded & AxisBit(slot)) != 0) producer->point[slot] = columns[slot];
  }
  return ValueAt(*producer, fold.values[0]);
}

std::optional<Producers::Pair> Producers::Binary(TermId term, Op op) const {
  const Term& opened = terms[Open(term)];
  const bool matches = (opened.kind == TermKind::kApply && opened.op == op) ||
                       (opened.kind == TermKind::kSoftExp && op == Op::kExp);
  if (!matches) return std::nullopt;
  return Pair{opened.operands.front(), opened.operands.back()};
}

std::optional<TermId> Producers::Unary(TermId term, Op op) const {
  const std::optional<Pair> operands = Binary(term, op);
  return operands ? std::optional(operands->first) : std::nullopt;
}

std::optional<Producers::Pair> Producers::Difference(TermId term) const {
  if (const std::optional<Pair> sum = Binary(term, Op::kAdd)) {
    if (const auto b = Unary(sum->second, Op::kNeg)) return Pair{sum->first, *b};
    if (const auto b = Unary(sum->first, Op::kNeg)) return Pair{sum->second, *b};
  }
  return Binary(term, Op::kSub);
}

std::optional<Producers::Pair> Producers::Quotient(TermId term) const {
  const auto inverted = [&](TermId factor) {
    const std::optional<Pair> quotient = Binary(factor, Op::kDiv);
    return quotient && IsConstant(quotient->first, 1) ? quotient->second
                                                      : Unary(factor, Op::kRecip);
  };
  if (const std::optional<Pair> product = Binary(term, Op::kMul)) {
    if (const auto b = inverted(product->second)) return Pair{product->first, *b};
    if (const auto b = inverted(product->first)) return Pair{product->second, *b};
  }
  return Binary(term, Op::kDiv);
}

bool Producers::IsConstant(TermId term, double value) const {
  return IsFloat(terms[term].dtype) && term == terms.Constant(terms[term].dtype, value);
}

}  // namespace kiln
