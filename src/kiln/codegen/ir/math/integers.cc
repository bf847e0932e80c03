#include "kiln/base/error.h"
#include "kiln/codegen/ir/math/functions.h"

namespace kiln::ir {
namespace {

Value AsUnsigned(Value a) {
  constexpr int kDistance = static_cast<int>(kU8) - static_cast<int>(kI8);
  if (IsUnsigned(a.dtype())) return a;
  return Convert(a, static_cast<DType>(static_cast<int>(a.dtype()) + kDistance));
}

// The divisors that a machine's division may trap on.
Value IsTrivial(Value b) { return IsSigned(b.dtype()) ? Eq(b, 0) | Eq(b, -1) : Eq(b, 0); }

// x86 divides integers one lane at a time, but floats in vectors. A float with more bits than the
// operands never rounds a quotient up to the next whole number.
bool DividesAsFloats(Value b) {
  return !OnCuda(b) && b.lanes() > 1 && SizeOf(b.dtype()) <= 4 && !AsInteger(b);
}

Value Quotient(Value a, Value b) {
  if (!DividesAsFloats(b)) return a / b;
  const DType real = SizeOf(a.dtype()) < 4 ? kF32 : kF64;
  return ConvertInRange(Convert(a, real) / Convert(b, real), a.dtype());
}

Value Divide(Value a, Value b) {
  // For 0 and -1, the product is the answer.
  return Select(IsTrivial(b), a * b, Quotient(a, Select(IsTrivial(b), 1, b)));
}

Value TruncatedRemainder(Value a, Value b) {
  const Value divisor = Select(IsTrivial(b), 1, b);
  return a - Quotient(a, divisor) * divisor;
}

Value FlooredRemainder(Value a, Value b) {
  const Value remainder = TruncatedRemainder(a, b);
  if (IsUnsigned(a.dtype())) return remainder;
  return Select(Ne(remainder, 0) & ((remainder ^ b) < 0), remainder + b, remainder);
}

Value Shift(Op op, Value a, Value b) {
  const int last = BitsOf(a.dtype()) - 1;
  if (op == Op::kShr && IsSigned(a.dtype()))
    return a >> Convert(Min(AsUnsigned(b), last), a.dtype());
  const Value count = b & last;
  return Select(Eq(count, b), op == Op::kShl ? a << count : a >> count, 0);
}

}  // namespace

Value IntegerElementwise(Op op, Value a, Value b) {
  // clang-format off
  switch (op) {
    case Op::kBitNot: return ~a;
    case Op::kPopcount: return Unary(Opcode::kPopcount, a);
    case Op::kClz: return Unary(Opcode::kClz, a);
    case Op::kCtz: return Unary(Opcode::kCtz, a);
    case Op::kDiv: return Divide(a, b);
    case Op::kFmod: return TruncatedRemainder(a, b);
    case Op::kRem: return FlooredRemainder(a, b);
    case Op::kMaximum: return Max(a, b);
    case Op::kMinimum: return Min(a, b);
    case Op::kBitAnd: return a & b;
    case Op::kBitOr: return a | b;
    case Op::kBitXor: return a ^ b;
    case Op::kShl: case Op::kShr: return Shift(op, a, b);
    default: Bug("not an elementwise op on integers");
  }
  // clang-format on
}

}  // namespace kiln::ir
