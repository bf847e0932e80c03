// The terms that are values. Every rewrite here is exact.

#include <algorithm>
#include <bit>
#include <cmath>

#include "kiln/base/error.h"
#include "kiln/codegen/tensor/terms.h"

namespace kiln {
namespace {

bool IsComparison(Op op) {
  return op == Op::kEqual || op == Op::kNe || op == Op::kLt || op == Op::kLe || op == Op::kGt ||
         op == Op::kGe;
}

// Whether `wide` holds every value of `narrow`.
bool Contains(DType wide, DType narrow) {
  if (narrow == kBool) return true;
  return IsFloat(narrow) && IsFloat(wide) && !IsNarrow(wide) && SizeOf(wide) > SizeOf(narrow);
}

bool HasExactReciprocal(double value) {
  int exponent = 0;
  return std::abs(std::frexp(value, &exponent)) == 0.5 && std::abs(exponent) < 100;
}

// A floor division is a truncated one, less one where the two remainders differ. This undoes that
// for positions, whose plain quotient a mask can bound.
std::optional<TermId> ApplyToIntegers(Terms& terms, Op op, std::span<const TermId> operands) {
  const DType dtype = terms[operands[0]].dtype;
  if (!IsInteger(dtype) || operands.size() != 2) return std::nullopt;
  const TermId a = operands[0];
  const TermId b = operands[1];
  if (op == Op::kNe && a == b) return Terms::kFalse;
  if (op == Op::kSub && b == terms.Constant(dtype, int64_t{0})) return a;
  const std::optional<Number> divisor = terms.AsConstant(b);
  if (op != Op::kRem || !divisor || ToDouble(*divisor) <= 0) return std::nullopt;
  const Term& dividend = terms[terms[a].kind == TermKind::kCast ? terms[a].operands[0] : a];
  const auto range =
      dividend.kind == TermKind::kIndex ? terms.RangeOf(dividend.index) : std::nullopt;
  const bool is_natural =
      range && range->lowest.IsNonNegative() &&
      (dtype == kI64 || (dtype == kI32 && (INT32_MAX - range->highest).IsNonNegative()));
  return is_natural ? std::optional(terms.Apply(Op::kFmod, {a, b})) : std::nullopt;
}

}  // namespace

TermId Terms::Constant(DType dtype, const Number& number) {
  if (IsNarrow(dtype)) return Cast(Constant(kF32, number), dtype);
  if (dtype == kBool) return ToDouble(number) != 0 ? kTrue : kFalse;
  if (IsInteger(dtype)) {
    return Intern({.dtype = dtype, .id = static_cast<int64_t>(*ToIntegerBits(number, dtype))});
  }
  const double value = dtype == kF32 ? static_cast<float>(ToDouble(number)) : ToDouble(number);
  return Intern({.dtype = dtype, .id = std::bit_cast<int64_t>(value)});
}

std::optional<Number> Terms::AsConstant(TermId term) const {
  const Term& constant = (*this)[term];
  if (constant.kind != TermKind::kConstant) return std::nullopt;
  if (IsFloat(constant.dtype)) return std::bit_cast<double>(constant.id);
  if (constant.dtype == kU64) return static_cast<uint64_t>(constant.id);
  return constant.id;
}

TermId Terms::Scalar(uint32_t slot, DType dtype) {
  return Intern({.kind = TermKind::kScalar, .dtype = dtype, .id = slot});
}

TermId Terms::ValueOf(const Index& index) {
  if (index.IsConstant() && index.constant.IsConstant()) {
    return Constant(kI64, index.constant.constant());
  }
  return Intern({.kind = TermKind::kIndex, .index = index});
}

TermId Terms::Load(BufferId buffer, DType dtype, const Index& offset, TermId guard) {
  if (guard == kFalse) return Constant(dtype, int64_t{0});
  return Intern({TermKind::kLoad, dtype, {}, buffer, {guard}, offset});
}

TermId Terms::Result(BufferId buffer, DType dtype, const Index& offset) {
  return Intern({TermKind::kResult, dtype, {}, buffer, {}, offset});
}

// The term as an index, if it is a whole number that its dtype holds exactly and that is far from
// overflowing. This is how masks made from `iota` become conditions on axes.
std::optional<Index> Terms::AsSmallIndex(TermId term) const {
  constexpr int64_t kLargestExact = 1 << 24;
  constexpr int64_t kLargestWeight = 1 << 8;
  const Term& value = (*this)[term];
  if (const auto number = AsConstant(term)) {
    const auto bits = value.dtype == kBool ? std::nullopt : ToIntegerBits(*number, kI32);
    return bits ? std::optional(Index(static_cast<int64_t>(*bits))) : std::nullopt;
  }
  if (value.kind == TermKind::kIndex) {
    const auto is_small = [](const Index::Addend& addend) {
      return addend.weight.IsConstant() && std::abs(addend.weight.constant()) <= kLargestWeight;
    };
    const Extent& constant = value.index.constant;
    const bool small = constant.terms().size() <= 2 && std::abs(constant.constant()) <= INT32_MAX &&
                       std::ranges::all_of(value.index.addends, is_small);
    return small ? std::optional(value.index) : std::nullopt;
  }
  if (value.kind != TermKind::kCast || SizeOf(value.dtype) < 4 || IsUnsigned(value.dtype) ||
      (*this)[value.operands[0]].kind != TermKind::kIndex) {
    return std::nullopt;
  }
  const std::optional<Range> range = RangeOf((*this)[value.operands[0]].index);
  const bool exact = range && (range->lowest + kLargestExact).IsNonNegative() &&
                     (kLargestExact - range->highest).IsNonNegative();
  return exact ? AsSmallIndex(value.operands[0]) : std::nullopt;
}

std::optional<TermId> Terms::ApplyToIndices(Op op, std::span<const TermId> operands) {
  const DType dtype = (*this)[operands[0]].dtype;
  const bool is_linear = (op == Op::kAdd || op == Op::kSub || op == Op::kMul) && IsInteger(dtype);
  if (!is_linear && !IsComparison(op)) return std::nullopt;
  const std::optional<Index> a = AsSmallIndex(operands[0]);
  const std::optional<Index> b = a ? AsSmallIndex(operands[1]) : std::nullopt;
  if (!b) return std::nullopt;
  switch (op) {
    case Op::kAdd:
      return Cast(ValueOf(*a + *b), dtype);
    case Op::kSub:
      return Cast(ValueOf(*a - *b), dtype);
    case Op::kMul:
      if (AsConstant(operands[0])) return Cast(ValueOf(*b * a->constant), dtype);
      if (AsConstant(operands[1])) return Cast(ValueOf(*a * b->constant), dtype);
      return std::nullopt;
    case Op::kLt:
      return Less(*a, *b);
    case Op::kGt:
      return Less(*b, *a);
    case Op::kLe:
      return Holds(*b - *a);
    case Op::kGe:
      return Holds(*a - *b);
    default:
      return std::nullopt;
  }
}

// Keeps the logic of masks in predicates.
std::optional<TermId> Terms::ApplyToMasks(Op op, std::span<const TermId> operands) {
  const auto predicate = [&](TermId mask) -> std::optional<TermId> {
    const Term& term = (*this)[mask];
    if (term.dtype == kBool) return mask;
    if (term.kind == TermKind::kCast && (*this)[term.operands[0]].dtype == kBool) {
      return term.operands[0];
    }
    return std::nullopt;
  };
  const DType dtype = (*this)[operands[0]].dtype;
  const std::optional<TermId> a = predicate(operands[0]);
  if (!a) return std::nullopt;
  if (op == Op::kBitNot && dtype == kBool) return Not(*a);
  if (operands.size() != 2) return std::nullopt;
  if (operands[1] == Constant(dtype, int64_t{0})) {
    if (op == Op::kNe) return a;
    if (op == Op::kEqual) return Not(*a);
  }
  const std::optional<TermId> b = predicate(operands[1]);
  if (b && (op == Op::kBitAnd || op == Op::kMul)) return Cast(And(*a, *b), dtype);
  if (b && op == Op::kBitOr) return Cast(Or(*a, *b), dtype);
  return std::nullopt;
}

TermId Terms::Apply(Op op, std::vector<TermId> operands) {
  const DType dtype = (*this)[operands[0]].dtype;
  if (dtype == kBool && op == Op::kBitAnd) return And(operands[0], operands[1]);
  if (dtype == kBool && op == Op::kBitOr) return Or(operands[0], operands[1]);
  if (const auto term = ApplyToMasks(op, operands)) return *term;
  if (const auto term = ApplyToIndices(op, operands)) return *term;
  if (const auto term = ApplyToIntegers(*this, op, operands)) return *term;
  if (op == Op::kDiv && IsFloat(dtype)) {
    const auto divisor = AsConstant(operands[1]);
    if (divisor && HasExactReciprocal(ToDouble(*divisor))) {
      return Apply(Op::kMul, {operands[0], Constant(dtype, 1 / ToDouble(*divisor))});
    }
  }
  return Intern({TermKind::kApply, IsComparison(op) ? kBool : dtype, op, 0, std::move(operands)});
}

TermId Terms::Cast(TermId value, DType dtype) {
  const Term& term = (*this)[value];
  if (term.dtype == dtype) return value;
  if (value == kFalse && IsInteger(dtype)) return Constant(dtype, int64_t{0});
  if (term.kind == TermKind::kCast) {
    const TermId source = term.operands[0];
    const DType original = (*this)[source].dtype;
    // Narrow floats convert only to and from f32.
    const bool direct = original == dtype || !(IsNarrow(original) || IsNarrow(dtype));
    if (Contains(term.dtype, original) && direct) return Cast(source, dtype);
  }
  if (term.dtype != kF32 && dtype != kF32 && (IsNarrow(term.dtype) || IsNarrow(dtype))) {
    return Cast(Cast(value, kF32), dtype);
  }
  if (const auto index = AsSmallIndex(value); index && term.kind == TermKind::kConstant) {
    const Number number = index->constant.constant();
    const bool fits = IsInteger(dtype) ? ToIntegerBits(number, dtype).has_value()
                                       : !IsNarrow(dtype) && IsInteger(term.dtype);
    if (fits) return Constant(dtype, number);
  }
  return Intern({.kind = TermKind::kCast, .dtype = dtype, .operands = {value}});
}

TermId Terms::Select(TermId condition, TermId then, TermId otherwise) {
  if (condition == kTrue || then == otherwise) return then;
  if (condition == kFalse) return otherwise;
  const Term& a = (*this)[then];
  const Term& b = (*this)[otherwise];
  KILN_CHECK(a.dtype == b.dtype);
  // Selecting before widening lets narrow values be stored and multiplied as they are.
  if (a.kind == TermKind::kCast && b.kind == TermKind::kCast) {
    const DType source = (*this)[a.operands[0]].dtype;
    if (IsNarrow(source) && source == (*this)[b.operands[0]].dtype) {
      return Cast(Select(condition, a.operands[0], b.operands[0]), a.dtype);
    }
  }
  return Intern({TermKind::kSelect, a.dtype, {}, 0, {condition, then, otherwise}});
}

TermId Terms::Check(TermId value, TermId fault) {
  if (fault == kFalse) return value;
  const Term& term = (*this)[value];
  if (term.kind == TermKind::kCast) return Cast(Check(term.operands[0], fault), term.dtype);
  return Intern({TermKind::kCheck, term.dtype, {}, 0, {value, fault}});
}

TermId Terms::Truth(TermId value) {
  return Apply(Op::kNe, {value, Constant((*this)[value].dtype, int64_t{0})});
}

TermId Terms::And(TermId a, TermId b) {
  if (a > b) std::swap(a, b);
  if (a == kFalse) return kFalse;
  if (a == kTrue || a == b) return b;
  return Intern({TermKind::kApply, kBool, Op::kBitAnd, 0, {a, b}});
}

TermId Terms::Or(TermId a, TermId b) {
  if (a > b) std::swap(a, b);
  if (a == kTrue || b == kTrue) return kTrue;
  if (a == kFalse || a == b) return b;
  return Intern({TermKind::kApply, kBool, Op::kBitOr, 0, {a, b}});
}

TermId Terms::Not(TermId a) {
  if (a == kTrue || a == kFalse) return a == kTrue ? kFalse : kTrue;
  const Term& term = (*this)[a];
  if (term.kind == TermKind::kHolds) return Less(term.index, 0);
  if (term.kind == TermKind::kApply && term.op == Op::kBitNot) return term.operands[0];
  return Intern({TermKind::kApply, kBool, Op::kBitNot, 0, {a}});
}

TermId Terms::Make(Term term) {
  const std::vector<TermId>& operands = term.operands;
  switch (term.kind) {
    case TermKind::kIndex:
      return ValueOf(term.index);
    case TermKind::kHolds:
      return Holds(term.index);
    case TermKind::kLoad:
      return Load(term.id, term.dtype, term.index, operands[0]);
    case TermKind::kApply:
      return Apply(term.op, std::move(term.operands));
    case TermKind::kCast:
      return Cast(operands[0], term.dtype);
    case TermKind::kSelect:
      return Select(operands[0], operands[1], operands[2]);
    case TermKind::kCheck:
      return Check(operands[0], operands[1]);
    default:
      return Intern(std::move(term));
  }
}

}  // namespace kiln
