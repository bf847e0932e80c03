#include "kiln/codegen/product/mask_finder.h"

#include <limits>
#include <map>

#include "kiln/codegen/product/position_conditions.h"

namespace kiln {
namespace {

// Follows -inf from a mask to the score.
class MaskFinder {
 public:
  explicit MaskFinder(Terms& terms) : terms_(terms) {}

  Masked operator()(TermId id) {
    if (const auto known = known_.find(id); known != known_.end()) return known->second;
    const Masked masked = Find(id);
    return known_[id] = masked.hidden == Terms::kFalse ? Masked{Terms::kFalse, id} : masked;
  }

 private:
  Masked Find(TermId id) {
    const Term& term = terms_[id];
    const Masked none{Terms::kFalse, id};
    if (!IsFloat(term.dtype) || SizeOf(term.dtype) == 1) return none;
    if (const auto cases = AsCases(terms_, id)) {
      if (cases->front().value != -std::numeric_limits<double>::infinity()) return none;
      return {cases->size() == 1 ? Terms::kTrue : cases->front().condition,
              cases->size() == 2 ? terms_.Constant(term.dtype, cases->back().value) : id};
    }
    if (term.kind == TermKind::kSelect) return OfSelect(id);
    Masked masked = none;
    Term rest = term;
    for (size_t i = 0; i < term.operands.size(); ++i) {
      if (!KeepsMinusInfinity(term, i)) continue;
      const Masked operand = (*this)(term.operands[i]);
      masked.hidden = terms_.Or(masked.hidden, operand.hidden);
      rest.operands[i] = operand.rest;
    }
    if (masked.hidden != Terms::kFalse) masked.rest = WithoutZero(std::move(rest));
    return masked;
  }

  Masked OfSelect(TermId id) {
    const std::vector<TermId>& operands = terms_[id].operands;
    const TermId condition = operands[0];
    const Masked a = (*this)(operands[1]);
    const Masked b = (*this)(operands[2]);
    const bool is_mask = terms_.Find({&condition, 1}, TermKind::kResult).empty();
    if (a.hidden != Terms::kTrue && b.hidden != Terms::kTrue) {
      if (!is_mask) return {terms_.And(a.hidden, b.hidden), id};
      return {
          terms_.Or(terms_.And(condition, a.hidden), terms_.And(terms_.Not(condition), b.hidden)),
          terms_.Select(condition, a.rest, b.rest)};
    }
    const bool hides_when = a.hidden == Terms::kTrue;
    const Masked& other = hides_when ? b : a;
    if (is_mask) {
      return {terms_.Or(hides_when ? condition : terms_.Not(condition), other.hidden), other.rest};
    }
    return {terms_.Or(SufficientFor(terms_, condition, hides_when), other.hidden),
            hides_when ? terms_.Select(condition, operands[1], b.rest)
                       : terms_.Select(condition, a.rest, operands[2])};
  }

  bool KeepsMinusInfinity(const Term& term, size_t operand) const {
    const auto other_is_positive = [&] {
      const std::optional<Number> other = terms_.AsConstant(term.operands[1 - operand]);
      return other && ToDouble(*other) > 0 && ToDouble(*other) < std::numeric_limits<float>::max();
    };
    if (term.kind == TermKind::kMulAdd) return operand == 2 || other_is_positive();
    if (term.kind != TermKind::kApply) return term.kind == TermKind::kCast;
    if (term.op == Op::kAdd || term.op == Op::kMinimum) return true;
    if (term.op == Op::kMul) return other_is_positive();
    return operand == 0 && (term.op == Op::kSub || (term.op == Op::kDiv && other_is_positive()));
  }

  // Softmax does not see the sign of a zero.
  TermId WithoutZero(Term term) {
    const TermId zero = terms_.Constant(term.dtype, 0.0);
    const std::vector<TermId>& x = term.operands;
    if (term.kind == TermKind::kMulAdd && x[2] == zero) return terms_.Apply(Op::kMul, {x[0], x[1]});
    if (term.kind == TermKind::kApply && term.op == Op::kAdd && (x[0] == zero || x[1] == zero)) {
      return x[x[0] == zero ? 1 : 0];
    }
    return terms_.Make(std::move(term));
  }

  Terms& terms_;
  std::map<TermId, Masked> known_;
};

// Follows 0 from exp(-inf) to the weight.
class ZeroFinder {
 public:
  explicit ZeroFinder(Terms& terms) : terms_(terms), masks_(terms) {}

  TermId operator()(TermId id) {
    if (const auto known = known_.find(id); known != known_.end()) return known->second;
    const TermId zeros = Find(id);
    return known_[id] = zeros;
  }

 private:
  TermId Find(TermId id) {
    const Term& term = terms_[id];
    const auto of = [&](size_t operand) { return (*this)(term.operands[operand]); };
    if (!IsFloat(term.dtype)) return Terms::kFalse;
    if (IsExponential(term)) return masks_(term.operands[0]).hidden;
    if (id == terms_.Constant(term.dtype, 0.0)) return Terms::kTrue;
    if (term.kind == TermKind::kCast) return of(0);
    if (term.kind == TermKind::kSelect) return terms_.And(of(1), of(2));
    if (term.kind == TermKind::kMulAdd) return terms_.And(OfFactors(term), of(2));
    if (term.kind != TermKind::kApply) return Terms::kFalse;
    if (term.op == Op::kMul) return OfFactors(term);
    if (term.op == Op::kAdd || term.op == Op::kSub) return terms_.And(of(0), of(1));
    return term.op == Op::kNeg || term.op == Op::kDiv ? of(0) : Terms::kFalse;
  }

  // A constant 0 masks nothing: its product with an infinity must stay NaN.
  TermId OfFactors(const Term& product) {
    TermId zeros = Terms::kFalse;
    for (const TermId factor : {product.operands[0], product.operands[1]}) {
      if ((*this)(factor) != Terms::kTrue) zeros = terms_.Or(zeros, (*this)(factor));
    }
    return zeros;
  }

  Terms& terms_;
  MaskFinder masks_;
  std::map<TermId, TermId> known_;
};

void AddImplied(Terms& terms, TermId condition, std::map<TermId, TermId>& known) {
  if (condition == Terms::kTrue || !known.emplace(condition, Terms::kTrue).second) return;
  const TermId opposite = terms.Not(condition);
  known[opposite] = Terms::kFalse;
  const auto is = [&](TermId id, Op op) {
    return terms[id].kind == TermKind::kApply && terms[id].op == op;
  };
  if (is(condition, Op::kBitAnd)) {
    for (const TermId part : terms[condition].operands) AddImplied(terms, part, known);
  } else if (is(opposite, Op::kBitOr)) {
    for (const TermId part : terms[opposite].operands) AddImplied(terms, terms.Not(part), known);
  }
}

}  // namespace

Masked FindMask(Terms& terms, TermId score) { return MaskFinder(terms)(score); }

TermId FindZeros(Terms& terms, TermId weight) { return ZeroFinder(terms)(weight); }

TermId Assuming(Terms& terms, TermId condition, TermId term) {
  Substitution known;
  if (condition != Terms::kFalse) AddImplied(terms, condition, known.terms);
  return Rewriter(terms, std::move(known))(term);
}

}  // namespace kiln
