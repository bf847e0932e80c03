#include "kiln/codegen/product/score_mask.h"

#include <algorithm>
#include <limits>
#include <map>

#include "kiln/codegen/product/position_conditions.h"

namespace kiln {
namespace {

using ir::Value;

struct Masked {
  TermId hidden;  // Positional. Where it holds, the term is -inf or has -inf added to it.
  TermId rest;    // The term everywhere else.
};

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
    const bool is_positional = IsPositional(terms_, condition);
    if (a.hidden != Terms::kTrue && b.hidden != Terms::kTrue) {
      if (!is_positional) return {terms_.And(a.hidden, b.hidden), id};
      return {
          terms_.Or(terms_.And(condition, a.hidden), terms_.And(terms_.Not(condition), b.hidden)),
          terms_.Select(condition, a.rest, b.rest)};
    }
    const bool hides_when = a.hidden == Terms::kTrue;
    const Masked& other = hides_when ? b : a;
    if (is_positional) {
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

// Evaluates a condition from SufficientFor() over a tile, by interval arithmetic.
class Tile {
 public:
  Tile(Scope& scope, Span queries, const Extent& query_count, Span keys, const Extent& key_count)
      : scope_(scope),
        b_(scope.builder()),
        terms_(scope.terms()),
        dtype_(queries.begin.dtype()),
        queries_(Within(queries, query_count)),
        keys_(Within(keys, key_count)),
        key_count_(b_.Int(key_count, dtype_)) {}

  Value HoldsThroughout(TermId condition) {
    if (IsUniform(terms_, condition)) return scope_(condition);
    const Term& term = terms_[condition];
    if (term.kind == TermKind::kHolds) return Bound(term.index, /*highest=*/false) >= 0;
    const Value a = HoldsThroughout(term.operands[0]);
    const Value b = HoldsThroughout(term.operands[1]);
    return term.op == Op::kBitAnd ? a & b : a | b;
  }

  // The keys outside which the condition holds for all the queries. If there are none, the span
  // may be inverted.
  Span KeysWithout(TermId condition) {
    const Term& term = terms_[condition];
    const Value zero = b_.Int(0, dtype_);
    if (!IsUniform(terms_, condition) && term.kind == TermKind::kApply) {
      const Span a = KeysWithout(term.operands[0]);
      const Span b = KeysWithout(term.operands[1]);
      if (term.op == Op::kBitAnd) return {Min(a.begin, b.begin), Max(a.end, b.end)};
      return {Max(a.begin, b.begin), Min(a.end, b.end)};
    }
    Index rest = term.index;
    const auto key = std::ranges::find_if(rest.addends, [&](const Index::Addend& addend) {
      const Term& atom = terms_[addend.atom];
      return atom.kind == TermKind::kAxis && atom.id == kNSlot && addend.weight.IsConstant();
    });
    if (key == rest.addends.end()) {
      const Value holds = HoldsThroughout(condition);
      return {Select(holds, key_count_, zero), Select(holds, zero, key_count_)};
    }
    const int64_t weight = key->weight.constant();
    rest.addends.erase(key);
    const Value lowest = Bound(rest, /*highest=*/false);
    const auto count = [&](Value distance) {
      const Value keys = (Max(distance, 0) + (std::abs(weight) - 1)) / std::abs(weight);
      return Convert(Min(keys, Convert(key_count_, keys.dtype())), dtype_);
    };
    return weight > 0 ? Span{zero, count(-lowest)} : Span{count(lowest + 1), key_count_};
  }

 private:
  struct Ends {
    Value lowest;
    Value highest;
  };

  Ends Within(Span span, const Extent& extent) const {
    const Value last = Min(span.end, b_.Int(extent, span.end.dtype())) - 1;
    return {Min(span.begin, last), last};
  }

  Value Bound(const Index& index, bool highest) {
    const std::optional<Range> range = terms_.RangeOf(index);
    const DType dtype = range && scope_.CounterType(range->lowest) == kI32
                            ? scope_.CounterType(range->highest)
                            : kI64;
    Value sum = b_.Int(index.constant, dtype);
    for (const auto& [atom, weight] : index.addends) {
      const Value end = AtomBound(atom, highest == weight.IsNonNegative());
      sum = sum + Convert(end, dtype) * b_.Int(weight, dtype);
    }
    return sum;
  }

  Value AtomBound(TermId id, bool highest) {
    if (IsUniform(terms_, id)) return scope_(id);
    const Term& atom = terms_[id];
    if (atom.kind == TermKind::kQuotient) {
      return Convert(Bound(atom.index, highest), kI64) / Max(b_.Int(atom.extent), 1);
    }
    const Ends& ends = atom.id == kMSlot ? queries_ : keys_;
    return highest ? ends.highest : ends.lowest;
  }

  Scope& scope_;
  KernelBuilder& b_;
  const Terms& terms_;
  DType dtype_;
  Ends queries_;
  Ends keys_;
  Value key_count_;
};

}  // namespace

ScoreMask::ScoreMask(Terms& terms, const Attention& attention)
    : query_count_(attention.scores.m), key_count_(attention.scores.n), unmasked_(attention.score) {
  // A fault must be found even under the mask.
  if (!terms.Find({&attention.score, 1}, TermKind::kCheck).empty()) return;
  const auto [hidden, rest] = MaskFinder(terms)(attention.score);
  live_ = terms.Not(hidden);
  unmasked_ = rest;
  surely_live_ = SufficientFor(terms, hidden, false);
  surely_masked_ = SufficientFor(terms, hidden, true);
}

Span ScoreMask::Keys(Scope& scope, Span queries) const {
  KernelBuilder& b = scope.builder();
  const Span all{b.Int(0, queries.begin.dtype()), b.Int(key_count_, queries.begin.dtype())};
  const Span keys = Tile(scope, queries, query_count_, all, key_count_).KeysWithout(surely_masked_);
  return {Min(keys.begin, keys.end), keys.end};
}

Value ScoreMask::IsWhole(Scope& scope, Span queries, Span keys) const {
  return Tile(scope, queries, query_count_, keys, key_count_).HoldsThroughout(surely_live_);
}

Value ScoreMask::IsEmpty(Scope& scope, Span queries, Span keys) const {
  return Tile(scope, queries, query_count_, keys, key_count_).HoldsThroughout(surely_masked_);
}

}  // namespace kiln
