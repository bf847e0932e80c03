#include "kiln/codegen/match/softmax.h"

#include <cmath>

namespace kiln {
namespace {

using Pair = Producers::Pair;

// Takes one guard or cast off the maximum, if it has any.
bool Unwrap(const Producers& producers, Exponentials& found) {
  const Terms& terms = producers.terms;
  found.highest = producers.Open(found.highest);
  const Term& term = terms[found.highest];
  const auto beside_constant = [&](TermId a, TermId b, bool is_maximum) {
    if (terms.AsConstant(a)) std::swap(a, b);
    const std::optional<Number> constant = terms.AsConstant(b);
    if (!constant) return false;
    const double value = ToDouble(*constant);
    const bool does_nothing = is_maximum && value == -HUGE_VAL;
    if (!does_nothing && !std::isfinite(value)) return false;
    found.shifts_by_highest = found.shifts_by_highest && does_nothing;
    found.highest = a;
    return true;
  };
  if (term.kind == TermKind::kSelect) {
    return beside_constant(term.operands[1], term.operands[2], false);
  }
  if (term.kind == TermKind::kApply && term.op == Op::kMaximum) {
    return beside_constant(term.operands[0], term.operands[1], true);
  }
  // The maximum of narrow values loses nothing by a cast to their dtype and back.
  const Term& narrow = terms[Narrowest(terms, found.highest)];
  if (narrow.kind != TermKind::kCast || !IsNarrow(narrow.dtype) ||
      narrow.dtype != terms[Narrowest(terms, found.x)].dtype) {
    return false;
  }
  found.highest = narrow.operands[0];
  return true;
}

std::optional<Exponentials> MatchCentred(const Producers& producers,
                                         const std::optional<Pair>& centred, const Shape& shape) {
  constexpr int kMostWrappers = 4;
  if (!centred) return std::nullopt;
  const Terms& terms = producers.terms;
  const auto [x, shift] = *centred;
  Exponentials found{x, shift, shift, AxesIn(shape) & terms.AxesOf(x) & ~terms.AxesOf(shift)};
  if (found.axes == 0) return std::nullopt;
  for (int i = 0; i < kMostWrappers && Unwrap(producers, found); ++i) {
  }
  if (producers.Folded(found.highest, Monoid::kMax, shape, found.axes) != x) return std::nullopt;
  return found;
}

std::optional<Pair> Exponent(const Producers& producers, std::optional<TermId> term) {
  const std::optional<TermId> exponent = term ? producers.Unary(*term, Op::kExp) : std::nullopt;
  return exponent ? producers.Difference(*exponent) : std::nullopt;
}

// For exp(x - shift) / sum.
std::optional<Exponentials> MatchParts(const Producers& producers,
                                       const std::optional<Pair>& centred,
                                       std::optional<TermId> sum, const Shape& shape) {
  const std::optional<Exponentials> found =
      sum ? MatchCentred(producers, centred, shape) : std::nullopt;
  if (!found || !found->shifts_by_highest) return std::nullopt;
  const std::optional<TermId> summand =
      producers.Folded(producers.Open(*sum), Monoid::kAdd, shape, found->axes);
  return Exponent(producers, summand) == centred ? found : std::nullopt;
}

}  // namespace

std::optional<Exponentials> MatchExponentials(const Producers& producers, TermId term,
                                              const Shape& shape) {
  return MatchCentred(producers, Exponent(producers, term), shape);
}

std::optional<Exponentials> MatchSoftmax(const Producers& producers, TermId term,
                                         const Shape& shape) {
  if (const std::optional<Pair> quotient = producers.Quotient(term)) {
    return MatchParts(producers, Exponent(producers, quotient->first), quotient->second, shape);
  }
  const std::optional<Pair> exponent = Exponent(producers, term);
  if (!exponent) return std::nullopt;
  // Either x - (shift + log(sum)), or (x - shift) - log(sum).
  if (const std::optional<Pair> both = producers.Binary(exponent->second, Op::kAdd)) {
    for (const auto& [shift, log] : {*both, Pair{both->second, both->first}}) {
      const auto found = MatchParts(producers, Pair{exponent->first, shift},
                                    producers.Unary(log, Op::kLog), shape);
      if (found) return found;
    }
  }
  return MatchParts(producers, producers.Difference(exponent->first),
                    producers.Unary(exponent->second, Op::kLog), shape);
}

}  // namespace kiln
