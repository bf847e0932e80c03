#include "kiln/codegen/match/deviation.h"

namespace kiln {
namespace {

using Pair = Producers::Pair;

class MeanMatcher {
 public:
  MeanMatcher(const Producers& producers, const Stage& sum, TermId x)
      : producers_(producers),
        terms_(producers.terms),
        sum_(sum),
        x_(x),
        count_(CountAlong(sum.shape, sum.folded)) {}

  bool Matches(TermId mean) {
    mean = Uncast(mean);
    if (const std::optional<TermId> total = Dividend(mean)) return IsX(Summand(Uncast(*total)));
    const std::optional<TermId> share = Summand(mean);
    return share && IsX(Dividend(*share));
  }

  bool is_rounded() const { return is_rounded_; }

 private:
  TermId Uncast(TermId term) {
    for (term = producers_.Open(term); terms_[term].kind == TermKind::kCast;) {
      const DType dtype = terms_[term].dtype;
      if (!IsFloat(dtype)) break;
      is_rounded_ = is_rounded_ || SizeOf(dtype) < SizeOf(terms_[x_].dtype);
      term = producers_.Open(terms_[term].operands[0]);
    }
    return term;
  }

  std::optional<TermId> Summand(TermId total) const {
    return producers_.Folded(total, Monoid::kAdd, sum_.shape, sum_.folded);
  }

  // The sum may be taken in f64.
  bool IsX(std::optional<TermId> term) const {
    return term && (*term == x_ || *term == terms_.Cast(x_, kF64));
  }

  // The a of a / count.
  std::optional<TermId> Dividend(TermId term) {
    const std::optional<int64_t> known = count_.AsConstant();
    const auto is = [&](TermId operand, double value) {
      return producers_.IsConstant(Uncast(operand), value);
    };
    if (const std::optional<Pair> quotient = producers_.Quotient(term)) {
      const bool is_count = Uncast(quotient->second) == terms_.ValueOf(count_) ||
                            (known && is(quotient->second, static_cast<double>(*known)));
      return is_count ? std::optional(quotient->first) : std::nullopt;
    }
    const std::optional<Pair> product = producers_.Binary(term, Op::kMul);
    if (!product || !known || *known == 0) return std::nullopt;
    const double reciprocal = 1 / static_cast<double>(*known);
    const auto [a, b] = *product;
    if (terms_.AxesOf(b) == 0 && is(b, reciprocal)) return a;
    return terms_.AxesOf(a) == 0 && is(a, reciprocal) ? std::optional(b) : std::nullopt;
  }

  const Producers& producers_;
  Terms& terms_;
  const Stage& sum_;
  const TermId x_;
  const Extent count_;
  bool is_rounded_ = false;
};

std::optional<TermId> SquaredTerm(const Producers& producers, TermId id) {
  const Term& term = producers.terms[producers.Open(id)];
  if (term.kind == TermKind::kPowI && term.id == 2) return term.operands[0];
  if (const auto power = producers.Binary(id, Op::kPow)) {
    if (producers.IsConstant(power->second, 2)) return power->first;
  }
  const std::optional<Pair> product = producers.Binary(id, Op::kMul);
  if (!product || product->first != product->second) return std::nullopt;
  return product->first;
}

}  // namespace

std::optional<Deviations> MatchDeviations(const Producers& producers, const Stage& sum) {
  const Terms& terms = producers.terms;
  if (sum.kind != Stage::Kind::kFold || sum.monoid != Monoid::kAdd ||
      !IsFloat(terms[sum.values[0]].dtype)) {
    return std::nullopt;
  }
  const std::optional<TermId> root = SquaredTerm(producers, sum.values[0]);
  const std::optional<Pair> difference = producers.Difference(root.value_or(sum.values[0]));
  if (!difference) return std::nullopt;
  auto [x, mean] = *difference;
  if (root && (terms.AxesOf(mean) & sum.folded) != 0) std::swap(x, mean);
  MeanMatcher matcher(producers, sum, x);
  if ((terms.AxesOf(mean) & sum.folded) != 0 || !matcher.Matches(mean)) return std::nullopt;
  return Deviations{x, mean, root.has_value(), matcher.is_rounded()};
}

}  // namespace kiln
