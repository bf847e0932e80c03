#include "kiln/codegen/product/position_conditions.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

namespace kiln {
namespace {

constexpr size_t kMostCases = 6;
// Terms share their parts, so a recursion over one needs a limit.
constexpr int kMostSteps = 400;
// Sums of a few of these still fit an i32.
constexpr int64_t kLargestOffset = 1 << 27;

bool Represents(DType dtype, double value) {
  if (value == 0 || value == 1 || dtype == kF64) return true;
  if (std::isinf(value)) return IsFloat(dtype) && SizeOf(dtype) > 1;
  if (dtype == kF32) return std::abs(value) < 1e38 && static_cast<float>(value) == value;
  return IsSigned(dtype) && value == -1;
}

std::optional<double> Compute(Op op, double a, double b) {
  switch (op) {
    case Op::kNeg:
      return -a;
    case Op::kLog:
      return a == 0 || a == 1 ? std::optional(std::log(a)) : std::nullopt;
    case Op::kAdd:
      return a + b;
    case Op::kSub:
      return a - b;
    case Op::kMul:
      return a * b;
    case Op::kEqual:
      return a == b;
    case Op::kNe:
      return a != b;
    case Op::kLt:
      return a < b;
    case Op::kLe:
      return a <= b;
    case Op::kGt:
      return a > b;
    case Op::kGe:
      return a >= b;
    default:
      break;
  }
  if ((a != 0 && a != 1) || (b != 0 && b != 1)) return std::nullopt;
  if (op == Op::kBitAnd || op == Op::kMinimum) return std::min(a, b);
  if (op == Op::kBitOr || op == Op::kMaximum) return std::max(a, b);
  return op == Op::kBitXor ? std::optional<double>(a != b) : std::nullopt;
}

class Reader {
 public:
  explicit Reader(Terms& terms) : terms_(terms) {}

  std::optional<std::vector<PositionCase>> Cases(TermId id) {
    if (const auto number = terms_.AsConstant(id)) {
      const double value = ToDouble(*number);
      if (!IsFloat(terms_[id].dtype) && std::abs(value) > kLargestOffset) return std::nullopt;
      return {{{Terms::kTrue, value}}};
    }
    if (terms_[id].dtype != kBool) return Computed(id);
    if (!IsPositional(terms_, id)) return std::nullopt;
    return {{{id, 1}, {terms_.Not(id), 0}}};
  }

  TermId Sufficient(TermId id, bool value) {
    if (IsUniform(terms_, id)) return value ? id : terms_.Not(id);
    if (++steps_ > kMostSteps) return Terms::kFalse;
    const Term& term = terms_[id];
    if (term.kind == TermKind::kHolds) return Holds(value ? term.index : term.index * -1 - 1);
    if (term.kind != TermKind::kApply) return Terms::kFalse;
    if (terms_[term.operands[0]].dtype == kBool) {
      if (term.op == Op::kBitNot) return Sufficient(term.operands[0], !value);
      const TermId a = Sufficient(term.operands[0], value);
      const TermId b = Sufficient(term.operands[1], value);
      return (term.op == Op::kBitAnd) == value ? terms_.And(a, b) : terms_.Or(a, b);
    }
    if (const auto cases = Computed(id)) {
      const auto match = std::ranges::find(*cases, value ? 1.0 : 0.0, &PositionCase::value);
      return match == cases->end() ? Terms::kFalse : Sufficient(match->condition, true);
    }
    return Comparison(term, value);
  }

 private:
  // From the cases of the operands.
  std::optional<std::vector<PositionCase>> Computed(TermId id) {
    const Term& term = terms_[id];
    const bool is_select = term.kind == TermKind::kSelect;
    if (++steps_ > kMostSteps ||
        (term.kind != TermKind::kCast && term.kind != TermKind::kApply && !is_select)) {
      return std::nullopt;
    }
    std::vector<std::vector<PositionCase>> operands;
    for (const TermId operand : term.operands) {
      std::optional<std::vector<PositionCase>> cases = Cases(operand);
      if (!cases) return std::nullopt;
      operands.push_back(*std::move(cases));
    }
    std::map<double, TermId> conditions;
    for (const PositionCase& a : operands[0]) {
      std::vector<PositionCase> others = {{Terms::kTrue, 0}};
      if (operands.size() > 1) others = operands[is_select && a.value == 0 ? 2 : 1];
      for (const PositionCase& b : others) {
        std::optional<double> value = is_select ? b.value : a.value;
        if (term.kind == TermKind::kApply) value = Compute(term.op, a.value, b.value);
        if (!value || std::isnan(*value) || !(is_select || Represents(term.dtype, *value))) {
          return std::nullopt;
        }
        TermId& condition = conditions.try_emplace(*value, Terms::kFalse).first->second;
        condition = terms_.Or(condition, terms_.And(a.condition, b.condition));
      }
    }
    if (conditions.size() > kMostCases) return std::nullopt;
    std::vector<PositionCase> cases;
    cases.reserve(conditions.size());
    for (const auto& [value, condition] : conditions) cases.push_back({condition, value});
    return cases;
  }

  bool HasBounds(const Index& index) const {
    return std::ranges::all_of(index.addends, [&](const Index::Addend& addend) {
      const Term& atom = terms_[addend.atom];
      if (!addend.weight.IsNonNegative() && !(-addend.weight).IsNonNegative()) return false;
      if (IsUniform(terms_, addend.atom) || atom.kind == TermKind::kAxis) return true;
      return atom.kind == TermKind::kQuotient && IsNeverNegative(atom.index) &&
             HasBounds(atom.index);
    });
  }

  bool IsNeverNegative(const Index& index) const {
    const std::optional<Range> range = terms_.RangeOf(index);
    return range && range->lowest.IsNonNegative();
  }

  TermId Holds(const Index& index) {
    const TermId holds = terms_.Holds(index);
    return IsUniform(terms_, holds) || HasBounds(terms_[holds].index) ? holds : Terms::kFalse;
  }

  TermId Comparison(const Term& term, bool value) {
    const TermId a = term.operands[0];
    const TermId b = term.operands[1];
    if (term.op == Op::kEqual || term.op == Op::kNe) {
      return (term.op == Op::kEqual) == value ? terms_.And(Exceeds(a, b, 0), Exceeds(b, a, 0))
                                              : terms_.Or(Exceeds(a, b, 1), Exceeds(b, a, 1));
    }
    const bool is_strict = (term.op == Op::kLt || term.op == Op::kGt) == value;
    const bool a_is_larger = (term.op == Op::kGt || term.op == Op::kGe) == value;
    return a_is_larger ? Exceeds(a, b, is_strict) : Exceeds(b, a, is_strict);
  }

  // Implies that large >= small + margin. Either may be an absolute value.
  TermId Exceeds(TermId large, TermId small, int margin) {
    TermId is_exact = Terms::kTrue;
    const auto signs = [&](TermId id) -> std::vector<Index> {
      const Term& term = terms_[id];
      const bool is_abs = term.kind == TermKind::kApply && term.op == Op::kAbs;
      const std::optional<Index> index = Linear(is_abs ? term.operands[0] : id, is_exact);
      if (!index) return {};
      return is_abs ? std::vector{*index, *index * -1} : std::vector{*index};
    };
    const std::vector<Index> smalls = signs(small);
    TermId any = Terms::kFalse;
    for (const Index& upper : signs(large)) {
      TermId all = smalls.empty() ? Terms::kFalse : Terms::kTrue;
      for (const Index& lower : smalls) all = terms_.And(all, Holds(upper - lower - margin));
      any = terms_.Or(any, all);
    }
    return terms_.And(any, is_exact);
  }

  // A whole number as an index. `is_exact` gains the uniform condition that nothing wraps or
  // rounds.
  std::optional<Index> Linear(TermId id, TermId& is_exact) {
    const DType dtype = terms_[id].dtype;
    if (SizeOf(dtype) < 4 || ++steps_ > kMostSteps) return std::nullopt;
    std::optional<Index> index = Unchecked(id, is_exact);
    const std::optional<Range> range = index ? terms_.RangeOf(*index) : std::nullopt;
    if (!range) return std::nullopt;
    const int64_t limit = dtype == kF32 ? 1 << 24 : INT32_MAX;
    is_exact = terms_.And(is_exact, terms_.Holds(limit - range->highest));
    is_exact = terms_.And(is_exact, terms_.Holds(range->lowest + (IsUnsigned(dtype) ? 0 : limit)));
    return index;
  }

  std::optional<Index> Unchecked(TermId id, TermId& is_exact) {
    const Term& term = terms_[id];
    if (term.kind == TermKind::kIndex) return term.index;
    if (const auto number = terms_.AsConstant(id)) {
      const double value = ToDouble(*number);
      if (value != std::trunc(value) || std::abs(value) > INT32_MAX) return std::nullopt;
      return static_cast<int64_t>(value);
    }
    if (IsUniform(terms_, id) && IsSigned(term.dtype)) {
      const TermId shifted =
          terms_.Apply(Op::kAdd, {terms_.Cast(id, kI64), terms_.Constant(kI64, kLargestOffset)});
      const Index clamped = terms_.Clamp(shifted, 2 * kLargestOffset);
      is_exact = terms_.And(is_exact, terms_.Apply(Op::kEqual, {shifted, terms_.ValueOf(clamped)}));
      return clamped - kLargestOffset;
    }
    if (term.kind != TermKind::kCast && term.kind != TermKind::kApply) return std::nullopt;
    std::optional<Index> a = Linear(term.operands[0], is_exact);
    if (!a || term.kind == TermKind::kCast) return a;
    if (term.op == Op::kNeg) return *a * -1;
    const auto b = term.operands.size() == 2 ? Linear(term.operands[1], is_exact) : std::nullopt;
    if (!b) return std::nullopt;
    if (term.op == Op::kAdd) return *a + *b;
    if (term.op == Op::kSub) return *a - *b;
    const bool divides = term.op == Op::kDiv && IsInteger(term.dtype) && IsNeverNegative(*a);
    if (divides && b->IsConstant() && (b->constant - 1).IsNonNegative()) {
      return terms_.FloorDiv(*a, b->constant);
    }
    return std::nullopt;
  }

  Terms& terms_;
  int steps_ = 0;
};

}  // namespace

bool IsPositional(const Terms& terms, TermId term) {
  bool reads_data = false;
  terms.Walk({&term, 1}, [&](TermId part) {
    const TermKind kind = terms[part].kind;
    if (kind == TermKind::kResult || (kind == TermKind::kLoad && !IsUniform(terms, part))) {
      reads_data = true;
    }
    return !reads_data;
  });
  return !reads_data;
}

std::optional<std::vector<PositionCase>> AsCases(Terms& terms, TermId term) {
  return Reader(terms).Cases(term);
}

TermId SufficientFor(Terms& terms, TermId predicate, bool value) {
  return Reader(terms).Sufficient(predicate, value);
}

}  // namespace kiln
