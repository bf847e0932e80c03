#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "kiln/base/error.h"
#include "kiln/codegen/ir/math.h"
#include "kiln/codegen/ir/math/functions.h"
#include "kiln/codegen/ir/rules.h"

namespace kiln::ir {
namespace {

Value Fmod(Value a, Value b) {
  if (!HasFusedMulAdd(a)) return Library("fmod", {a, b});
  const Value dividend = Abs(a);
  const Value divisor = Abs(b);
  const Value quotient = Unary(Opcode::kTrunc, dividend / divisor);
  // Exact, and below 0 only if the division rounded up to a whole number.
  const Value rest = MulAdd(-quotient, divisor, dividend);
  const Value usual = CopySign(Select(rest < 0.0, rest + divisor, rest), a);
  const Value is_exact = (quotient < std::ldexp(1.0, FractionBits(a))) & IsFinite(b);
  // Lanes that a mask filled with zeros do not need the library.
  return Unless(~is_exact & Ne(b, 0.0), usual, [&] { return ColdLibrary("fmod", {a, b}); });
}

Value Rem(Value a, Value b) {
  const Value remainder = Fmod(a, b);
  return Select(Ne(remainder, 0.0) & ((remainder < 0.0) ^ (b < 0.0)), remainder + b, remainder);
}

// A GPU's division is long, and far longer for a dividend of 0. Where the lanes share a divisor,
// its reciprocal and one correction also round correctly (Brisebarre, Muller and Raina, 2004).
Value Divide(Value a, Value b) {
  const Opcode source = b.builder().Definition(b).opcode;
  const bool is_shared = source == Opcode::kSplat || source == Opcode::kConstant;
  if (!OnCuda(a) || a.dtype() != kF32 || a.lanes() < 4 || !is_shared) return a / b;
  const Value divisor = Abs(Lane(b, 0));
  const Value reciprocal = 1.0 / divisor;
  const Value dividend = FromBits(ToBits(a) ^ SignBit(Lane(b, 0)));
  const Value estimate = dividend * reciprocal;
  const Value usual = MulAdd(-MulAdd(estimate, divisor, -dividend), reciprocal, estimate);
  // Within these ranges nothing overflows, and the remainder is exact.
  const Value is_safe = (divisor >= 0x1p-30) & (divisor <= 0x1p30) & (Abs(a) <= 0x1p94) &
                        ((Abs(a) >= 0x1p-94) | Eq(a, 0.0));
  return Unless(~is_safe, usual, [&] { return a / b; });
}

Value Nextafter(Value a, Value b) {
  const Value bits = ToBits(a);
  const Value neighbour = FromBits(Select((a < b) ^ (a < 0.0), bits + 1, bits - 1));
  const Value moved = Select(Eq(a, 0.0), FromBits(SignBit(b) | 1), neighbour);
  return Select(IsNan(a) | IsNan(b), kNan, Select(Eq(a, b), b, moved));
}

// A GPU's conversions drop the sign of a NaN, so it is read before them.
Value WithOriginalSign(Value x) {
  const Instruction& definition = x.builder().Definition(x);
  if (!OnCuda(x) ||
      (definition.opcode != Opcode::kConvert && definition.opcode != Opcode::kSplat)) {
    return x;
  }
  const Value source(&x.builder(), definition.operands[0]);
  if (definition.opcode == Opcode::kSplat) return WithOriginalSign(source);
  if (!IsNarrow(source.dtype())) return x;
  return FromBits(Convert(Bitcast(source, SizeOf(source.dtype()) == 1 ? kI8 : kI16), kI32));
}

Value FloatElementwise(Op op, Value a, Value b) {
  // clang-format off
  switch (op) {
    case Op::kSqrt: return Sqrt(a);
    case Op::kRsqrt: return OnCuda(a) ? Library("rsqrt", {a}) : 1.0 / Sqrt(a);
    case Op::kRecip: return 1.0 / a;
    case Op::kExp: return Exp(a);
    case Op::kLog: return Log(a);
    case Op::kExpm1: return Expm1(a);
    case Op::kLog1p: return Log1p(a);
    case Op::kSin: return Sin(a);
    case Op::kCos: return Cos(a);
    case Op::kTanh: return Tanh(a);
    case Op::kErf: return Erf(a);
    case Op::kAtan: return Atan(a);
    case Op::kLgamma: return Lgamma(a);
    case Op::kSigmoid: return Sigmoid(a);
    case Op::kSilu: return Silu(a);
    case Op::kGelu: return Gelu(a);
    case Op::kGeluTanh: return GeluTanh(a);
    case Op::kFloor: return Unary(Opcode::kFloor, a);
    case Op::kCeil: return Unary(Opcode::kCeil, a);
    case Op::kTrunc: return Unary(Opcode::kTrunc, a);
    case Op::kRound: return Unary(Opcode::kRound, a);
    case Op::kDiv: return Divide(a, b);
    case Op::kFmod: return Fmod(a, b);
    case Op::kRem: return Rem(a, b);
    case Op::kPow: return Pow(a, b);
    case Op::kMaximum: return Select(IsNan(b), b, Select(b > a, b, a));
    case Op::kMinimum: return Select(IsNan(b), b, Select(b < a, b, a));
    case Op::kFmax: return Select(IsNan(a), b, Select(b > a, b, a));
    case Op::kFmin: return Select(IsNan(a), b, Select(b < a, b, a));
    case Op::kAtan2: return Atan2(a, b);
    case Op::kHypot: return Hypot(a, b);
    case Op::kCopysign: return CopySign(a, WithOriginalSign(b));
    case Op::kNextafter: return Nextafter(a, b);
    default: Bug("not an elementwise op on floats");
  }
  // clang-format on
}

// Max or min, whichever `plain` is, but NaN if either operand is.
Value Extreme(Value (*plain)(Operand, Operand), std::string_view ptx, std::string_view on_arm,
              Value a, Value b) {
  if (IsInteger(a.dtype())) return plain(a, b);
  if (a.builder().target().is_arm()) return Intrinsic(on_arm, {a, b});
  if (!OnCuda(a)) return Select(IsNan(b), b, plain(b, a));
  if (a.dtype() == kF32 && a.builder().target().level >= 80) return Intrinsic(ptx, {a, b});
  return Select(IsNan(a) | IsNan(b), kNan, plain(a, b));
}

}  // namespace

Value Elementwise(Op op, std::span<const Value> operands) {
  KILN_CHECK(operands.size() == 1 || operands.size() == 2);
  const int lanes = std::max(operands.front().lanes(), operands.back().lanes());
  const Value a = Splat(operands.front(), lanes);
  const Value b = Splat(operands.back(), lanes);
  // clang-format off
  switch (op) {
    case Op::kNeg: return -a;
    case Op::kAbs: return Abs(a);
    case Op::kSqr: return a * a;
    case Op::kRelu: return Select(a < 0, 0, a);
    case Op::kStep: return Convert(a > 0, a.dtype());
    case Op::kSign: return Select(a < 0, -1, Convert(a > 0, a.dtype()));
    case Op::kAdd: return a + b;
    case Op::kSub: return a - b;
    case Op::kMul: return a * b;
    case Op::kEqual: return Eq(a, b);
    case Op::kNe: return Ne(a, b);
    case Op::kLt: return a < b;
    case Op::kLe: return a <= b;
    case Op::kGt: return a > b;
    case Op::kGe: return a >= b;
    default: return IsFloat(a.dtype()) ? FloatElementwise(op, a, b) : IntegerElementwise(op, a, b);
  }
  // clang-format on
}

Value Elementwise(Op op, Value a) { return Elementwise(op, std::array{a}); }

Value Elementwise(Op op, Value a, Value b) { return Elementwise(op, std::array{a, b}); }

Value PowI(Value x, int64_t exponent) {
  if (exponent == 0) return Like(x, 1.0);
  const uint64_t count = exponent < 0 ? -static_cast<uint64_t>(exponent) : exponent;
  Value power = x;
  for (uint64_t bit = std::bit_floor(count) >> 1; bit != 0; bit >>= 1) {
    power = power * power;
    if ((count & bit) != 0) power = power * x;
  }
  return exponent < 0 ? 1.0 / power : power;
}

int ElementwiseCost(Op op) {
  // clang-format off
  switch (op) {
    case Op::kPow: case Op::kLgamma: return 80;
    case Op::kErf: case Op::kAtan2: case Op::kLog1p: case Op::kFmod: case Op::kRem: return 28;
    case Op::kExpm1: case Op::kSin: case Op::kCos: case Op::kTanh: case Op::kAtan: case Op::kHypot:
    case Op::kGelu: case Op::kGeluTanh: return 20;
    case Op::kExp: case Op::kLog: case Op::kSigmoid: case Op::kSilu: case Op::kNextafter: return 14;
    case Op::kDiv: case Op::kRecip: case Op::kSqrt: case Op::kRsqrt: return 8;
    case Op::kSign: case Op::kMaximum: case Op::kMinimum: case Op::kFmax: case Op::kFmin:
    case Op::kShl: case Op::kShr: return 3;
    default: return 1;
  }
  // clang-format on
}

Value FoldIdentity(Builder& builder, FoldKind kind, Type type) {
  const uint64_t all_ones = AllOnes(type.dtype);
  const uint64_t highest = IsSigned(type.dtype) ? all_ones >> 1 : all_ones;
  switch (kind) {
    case FoldKind::kMul:
      return builder.Constant(type, 1.0);
    case FoldKind::kAnd:
      return builder.Bits(type, all_ones);
    case FoldKind::kMin:
      return IsFloat(type.dtype) ? builder.Constant(type, kInfinity) : builder.Bits(type, highest);
    case FoldKind::kMax:
      return IsFloat(type.dtype) ? builder.Constant(type, -kInfinity)
                                 : builder.Bits(type, ~highest);
    default:
      return builder.Bits(type, 0);
  }
}

Value FoldCombine(FoldKind kind, Value a, Value b) {
  // Adding to 0 could change only the sign of a zero, which a fold leaves open.
  if (a.id() == FoldIdentity(a.builder(), kind, b.type()).id()) return b;
  // clang-format off
  switch (kind) {
    case FoldKind::kAdd: return a + b;
    case FoldKind::kMul: return a * b;
    case FoldKind::kMin: return Extreme(Min, "min.NaN.f32", "llvm.minimum", a, b);
    case FoldKind::kMax: return Extreme(Max, "max.NaN.f32", "llvm.maximum", a, b);
    case FoldKind::kAnd: return a & b;
    case FoldKind::kOr: return a | b;
    case FoldKind::kXor: return a ^ b;
  }
  // clang-format on
  Bug("unknown fold");
}

}  // namespace kiln::ir
