// NumPy's and PyTorch's operators, spelled with ops that promote nothing and have no bool. Here
// kBool stands for a mask. python/kiln/_operators.py has the same rules.

#include <algorithm>
#include <cmath>
#include <compare>

#include "kiln/base/error.h"
#include "kiln/graph/expression.h"
#include "kiln/graph/float_format.h"

namespace kiln::ops {
namespace {

// 0 for a mask, then integers, floats and complex numbers.
int KindOf(DType dtype) {
  if (dtype == kBool) return 0;
  if (IsInteger(dtype)) return 1;
  return IsFloat(dtype) ? 2 : 3;
}

bool IsIntegral(DType dtype) { return KindOf(dtype) <= 1; }

DType DTypeOf(const Operand& x) {
  if (x.value) return x.value->is_mask() ? kBool : x.value->dtype();
  if (x.is_bool) return kBool;
  return std::holds_alternative<double>(x.number) ? kF32 : kI64;
}

// As PyTorch does, and for its missing pairs the smallest dtype that holds both.
DType Promote(DType a, DType b) {
  if (std::pair(KindOf(a), SizeOf(a)) > std::pair(KindOf(b), SizeOf(b))) std::swap(a, b);
  if (a == kF64 && b == kC64) return kC128;
  if (a == b || KindOf(a) < KindOf(b)) return b;
  if (!IsInteger(b)) return SizeOf(a) < SizeOf(b) ? b : kF32;
  if (IsSigned(a) == IsSigned(b)) return b;
  if (IsSigned(b)) std::swap(a, b);
  for (const DType wide : {kI16, kI32, kI64}) {
    if (SizeOf(wide) >= SizeOf(a) && SizeOf(wide) > SizeOf(b)) return wide;
  }
  Invalid("no dtype holds both u64 and {}: cast one of them", NameOf(a));
}

// A number changes the dtype only if it is of a higher kind.
DType CommonDType(const std::vector<Operand>& operands) {
  DType dtype = kBool;
  for (const Operand& x : operands) {
    if (x.value) dtype = Promote(dtype, DTypeOf(x));
  }
  for (const Operand& x : operands) {
    if (KindOf(DTypeOf(x)) > KindOf(dtype)) dtype = DTypeOf(x);
  }
  return dtype;
}

// `any` gives the graph.
Value Convert(const Operand& x, DType dtype, Value any) {
  return x.value ? As(*x.value, dtype) : Constant(any.graph(), x.number, dtype);
}

Value TensorOf(const Operand& a, const Operand& b) {
  if (!a.value && !b.value) Invalid("one of two operands must be a tensor, to give the dtype");
  return a.value ? *a.value : *b.value;
}

Value ApplyIn(DType dtype, Op op, const Operand& a, const Operand& b) {
  const Value any = TensorOf(a, b);
  return Apply(op, {Convert(a, dtype, any), Convert(b, dtype, any)});
}

DType NumericDType(Op op, const Operand& a, const Operand& b) {
  const DType dtype = CommonDType({a, b});
  if (dtype == kBool) Invalid("{}: it does not take two masks; cast one of them", NameOf(op));
  return dtype;
}

// Rounds only the result to a narrow dtype, which an operand might overflow.
Value Compute(DType dtype, Op op, const Operand& a, const Operand& b) {
  const auto fits = [&](const Operand& x) {
    if (x.value) return !IsInteger(DTypeOf(x));
    return RoundToFloatDType(ToDouble(x.number), dtype) == ToDouble(x.number);
  };
  if (!IsNarrow(dtype) || (fits(a) && fits(b))) return ApplyIn(dtype, op, a, b);
  return Cast(ApplyIn(kF32, op, a, b), dtype);
}

Value ComputeReal(Op op, const Operand& a, const Operand& b) {
  const DType dtype = CommonDType({a, b});
  return Compute(IsIntegral(dtype) ? kF32 : dtype, op, a, b);
}

Value AddOrMultiply(Op op, const Operand& a, const Operand& b) {
  const DType dtype = CommonDType({a, b});
  if (dtype == kBool) return ApplyIn(dtype, op == Op::kAdd ? Op::kBitOr : Op::kBitAnd, a, b);
  if ((a.value && b.value) || IsComplex(dtype)) return Compute(dtype, op, a, b);
  return Apply(op == Op::kAdd ? Op::kAddScalar : Op::kMulScalar, {As(TensorOf(a, b), dtype)},
               {.value = a.value ? b.number : a.number});
}

Value Subtract(const Operand& a, const Operand& b) {
  const DType dtype = NumericDType(Op::kSub, a, b);
  if ((a.value && b.value) || !IsFloat(dtype)) return Compute(dtype, Op::kSub, a, b);
  const Value x = As(TensorOf(a, b), dtype);
  return a.value ? x + -ToDouble(b.number) : -x + a;
}

Value Power(const Operand& base, const Operand& exponent) {
  const DType dtype = NumericDType(Op::kPow, base, exponent);
  if (!IsInteger(dtype)) return Compute(dtype, Op::kPow, base, exponent);
  const auto count = exponent.value ? std::nullopt : ToIntegerBits(exponent.number, kU32);
  if (!count) {
    Invalid("pow: an integer's exponent must be a number that is not negative; cast the base");
  }
  return PowI(As(TensorOf(base, exponent), dtype), static_cast<int64_t>(*count));
}

bool Satisfies(Op op, std::partial_ordering order) {
  if (op == Op::kEqual || op == Op::kNe) return std::is_eq(order) == (op == Op::kEqual);
  if (std::is_eq(order)) return op == Op::kLe || op == Op::kGe;
  return op == Op::kLt || op == Op::kLe ? std::is_lt(order) : std::is_gt(order);
}

Op Mirrored(Op op) {
  if (op == Op::kLt || op == Op::kGt) return op == Op::kLt ? Op::kGt : Op::kLt;
  if (op == Op::kLe || op == Op::kGe) return op == Op::kLe ? Op::kGe : Op::kLe;
  return op;
}

// Exact for any number, also one that x's dtype cannot hold.
Value CompareInteger(Op op, Value x, Number number) {
  const auto* real = std::get_if<double>(&number);
  if (real != nullptr && op != Op::kEqual && op != Op::kNe) {
    number = op == Op::kLt || op == Op::kGe ? std::ceil(*real) : std::floor(*real);
  }
  if (ToIntegerBits(number, x.dtype())) return Apply(op, {x, Full(x, number)});
  // Every element then compares as 0 does.
  return Apply(Satisfies(op, 0.0 <=> ToDouble(number)) ? Op::kEqual : Op::kNe, {x, x});
}

Value Compare(Op op, const Operand& a, const Operand& b) {
  const Value x = TensorOf(a, b);
  DType dtype = CommonDType({a, b});
  if (!a.value || !b.value) {
    const Number& number = a.value ? b.number : a.number;
    if (IsInteger(x.dtype())) return CompareInteger(a.value ? op : Mirrored(op), x, number);
    const bool saturates =
        SizeOf(dtype) == 1 && std::abs(ToDouble(number)) > RoundToFloatDType(1e6, dtype);
    return ApplyIn(saturates ? kF32 : dtype, op, a, b);
  }
  // A float tells neighbouring integers apart only if it is wider than they are.
  for (const DType side : {DTypeOf(a), DTypeOf(b)}) {
    if (IsInteger(side) && !IsIntegral(dtype))
      dtype = Promote(dtype, SizeOf(side) < 4 ? kF32 : kF64);
  }
  return ApplyIn(dtype, op, a, b);
}

}  // namespace

std::vector<Value> Promoted(const std::vector<Operand>& operands, Value any) {
  const DType dtype = CommonDType(operands);
  std::vector<Value> values;
  values.reserve(operands.size());
  for (const Operand& x : operands) values.push_back(Convert(x, dtype, any));
  return values;
}

Value ApplyBinary(Op op, const Operand& a, const Operand& b) {
  using enum Op;
  if (op >= kEqual && op <= kGe) return Compare(op, a, b);
  switch (op) {
    case kAdd:
    case kMul:
      return AddOrMultiply(op, a, b);
    case kSub:
      return Subtract(a, b);
    case kPow:
      return Power(a, b);
    case kAtan2:
    case kHypot:
    case kCopysign:
      return ComputeReal(op, a, b);
    case kDiv:
    case kFmod:
    case kRem:
    case kShl:
    case kShr:
      return Compute(NumericDType(op, a, b), op, a, b);
    default:
      return ApplyIn(CommonDType({a, b}), op, a, b);
  }
}

Value operator/(Operand a, Operand b) { return ComputeReal(Op::kDiv, a, b); }

Value FloorDiv(Operand a, Operand b) {
  const DType dtype = NumericDType(Op::kDiv, a, b);
  const Value x = Convert(a, ComputeType(dtype), TensorOf(a, b));
  const Value y = Convert(b, ComputeType(dtype), x);
  const Value quotient = Div(x, y);
  if (IsUnsigned(dtype)) return quotient;
  const Value remainder = Fmod(x, y);
  const Value borrows = Ne(Rem(x, y), remainder);
  if (IsSigned(dtype)) return quotient - borrows;
  // Rounding may have carried the quotient up to a whole number, as with 1 and 0.1.
  const Value nearly_whole = (x - remainder) / y - borrows;
  const Value below = Floor(nearly_whole);
  const Value whole = Copysign(below + (nearly_whole - below > 0.5), quotient);
  return As(Where(Equal(y, 0), quotient, whole), dtype);
}

Value Neg(Value x) {
  if (x.is_mask()) Invalid("neg: a mask has no negative; write ~mask, or cast it");
  return Apply(Op::kNeg, {x});
}

Value BitNot(Value x) { return x.is_mask() ? Equal(x, 0) : Apply(Op::kBitNot, {x}); }

Value operator~(Value x) {
  if (x.dtype() == kU8 && !x.is_mask()) {
    Invalid(
        "~ of a u8 is ambiguous, as a u8 may hold a mask: give a mask the dtype kBool, and flip "
        "bits with BitNot");
  }
  return BitNot(x);
}

}  // namespace kiln::ops
