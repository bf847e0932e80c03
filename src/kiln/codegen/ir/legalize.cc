#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "kiln/base/format.h"
#include "kiln/codegen/ir/real.h"
#include "kiln/codegen/ir/rules.h"

namespace kiln::ir {
namespace {

using enum Opcode;

constexpr int kF32Infinity = 0x7f800000;

DType CodeType(DType narrow) { return SizeOf(narrow) == 2 ? kU16 : kU8; }

// Whether the hardware converts between `narrow` and f32.
bool Converts(const Target& target, DType narrow) {
  if (!target.is_cuda()) {
    const Cpu& cpu = target.cpu();
    return narrow == kF16 ? cpu.converts_f16 : narrow == kBF16 && cpu.converts_bf16;
  }
  if (narrow == kF16) return true;
  return target.level >= (narrow == kBF16 ? 80 : 89);
}

Value Widen(Value x) {
  const DType dtype = x.dtype();
  const Value code = Convert(Bitcast(x, CodeType(dtype)), kI32);
  if (dtype == kBF16) return FromBits(code << 16);
  if (dtype == kF8E5M2) return Convert(Bitcast(Convert(code << 8, kU16), kF16), kF32);

  const NarrowFormat format = FormatOf(dtype);
  const int sign_bit = 1 << (BitsOf(dtype) - 1);
  const Value magnitude = code & (sign_bit - 1);
  const Value normal = (magnitude << (23 - format.fraction_bits)) + ((127 - format.bias) << 23);
  const Value subnormal =
      Convert(magnitude, kF32) * std::ldexp(1.0, 1 - format.bias - format.fraction_bits);
  Value bits = Select(magnitude < (1 << format.fraction_bits), ToBits(subnormal), normal);
  bits = Select(magnitude > format.largest, normal | kF32Infinity, bits);
  return FromBits(bits | (code & sign_bit) << (32 - BitsOf(dtype)));
}

// Drops the lowest `count` bits, rounding to nearest even.
Value RoundOff(Value bits, int count) {
  return (bits + ((bits >> count) & 1) + ((1 << (count - 1)) - 1)) >> count;
}

Value Narrow(Value x, DType dtype) {
  const NarrowFormat format = FormatOf(dtype);
  const int dropped = 23 - format.fraction_bits;
  Value code;
  if (dtype == kBF16) {
    code = Select(IsNan(x), format.nan, RoundOff(Bitcast(x, kU32), dropped));
  } else {
    const Value magnitude = Abs(x);
    const Value bits = ToBits(magnitude);
    const Value normal = RoundOff(bits - ((127 - format.bias) << 23), dropped);
    // Adding a number whose last place is the smallest subnormal lets the hardware round.
    const Value aligner = Like(x, std::ldexp(1.0, 1 - format.bias + dropped));
    const Value subnormal = ToBits(magnitude + aligner) - ToBits(aligner);
    code = Select(magnitude < std::ldexp(1.0, 1 - format.bias), subnormal,
                  Min(normal, format.overflow));
    if (format.infinity != format.overflow) code = Select(IsInfinite(x), format.infinity, code);
    code = Select(IsNan(x), format.nan, code) | SignBit(x) >> (32 - BitsOf(dtype));
  }
  return Bitcast(Convert(code, CodeType(dtype)), dtype);
}

Value Saturate(Value x, DType dtype) {
  const int value_bits = BitsOf(dtype) - (IsSigned(dtype) ? 1 : 0);
  const int lost_bits = std::max(value_bits - (FractionBits(x) + 1), 0);
  const double limit = std::ldexp(1.0, value_bits);
  const double highest = limit - std::ldexp(1.0, lost_bits);
  const Value number = Select(IsNan(x), 0.0, x);
  const Value result =
      ConvertInRange(Min(Max(number, IsSigned(dtype) ? -limit : 0), highest), dtype);
  if (lost_bits == 0) return result;
  return Select(x >= limit, ~uint64_t{0} >> (64 - value_bits), result);
}

// The value of a 16-bit dtype that an f32 is known to equal, if any.
Value Unwidened(Value x, DType dtype) {
  Builder& builder = x.builder();
  const Instruction& definition = builder.Definition(x);
  if (definition.opcode == kConstant) {
    const NarrowFormat format = FormatOf(dtype);
    const auto number = std::bit_cast<float>(static_cast<uint32_t>(definition.immediate));
    const bool is_short = definition.immediate % (1 << (23 - format.fraction_bits)) == 0;
    const bool fits =
        is_short && std::isnormal(number) && std::abs(std::ilogb(number)) < format.bias;
    return fits ? builder.Constant({dtype, x.lanes()}, double{number}) : Value();
  }
  if (definition.opcode != kConvert && definition.opcode != kSplat) return {};
  const Value source(&builder, definition.operands[0]);
  if (definition.opcode == kConvert) return source.dtype() == dtype ? source : Value();
  const Value scalar = Unwidened(source, dtype);
  return scalar ? Splat(scalar, x.lanes()) : Value();
}

// A GPU adds or multiplies two pairs of 16-bit floats in one instruction, and needs no conversions.
// The bits are the same, since f32 has more than twice their precision.
Value NarrowInPairs(Value x, DType dtype) {
  Builder& builder = x.builder();
  const Instruction& definition = builder.Definition(x);
  const Opcode opcode = definition.opcode;
  if (!builder.target().is_cuda() || SizeOf(dtype) != 2 || x.lanes() % 2 != 0 ||
      (opcode != kAdd && opcode != kSub && opcode != kMul)) {
    return {};
  }
  const Value a = Unwidened({&builder, definition.operands[0]}, dtype);
  const Value b = Unwidened({&builder, definition.operands[1]}, dtype);
  if (!a || !b) return {};
  const Value other = builder.Constant(a.type(), opcode == kMul   ? -0.0
                                                 : opcode == kAdd ? 1.0
                                                                  : -1.0);
  std::array operands = opcode == kMul ? std::array{a, b, other} : std::array{b, other, a};
  for (Value& operand : operands) operand = Bitcast(operand, kU32);
  return Bitcast(Call(Format("fma.rn.{}x2", NameOf(dtype)), operands), dtype);
}

Value LegalizeConvert(Value x, DType to) {
  const Target& target = x.builder().target();
  const DType from = x.dtype();
  if (from == kF32 && IsNarrow(to)) {
    return Converts(target, to) ? NarrowInPairs(x, to) : Narrow(x, to);
  }
  if (IsNarrow(from) && to == kF32) {
    // These two are the upper halves of wider formats, so a shift does as well as any hardware.
    if (from == kF8E5M2 || (from == kBF16 && !target.is_cuda())) return Widen(x);
    return from == kBF16 || Converts(target, from) ? Value() : Widen(x);
  }
  if (IsNarrow(from) || IsNarrow(to)) return Convert(Convert(x, kF32), to);
  if (!IsFloat(from) || IsFloat(to)) return {};
  // A GPU saturates, but gives 0 for NaN only from 32 bits to 32 bits.
  if (target.is_cuda() && from == kF32 && SizeOf(to) == 4) return {};
  if (target.is_arm() && SizeOf(from) == SizeOf(to)) return {};
  return Saturate(x, to);
}

// For baseline x86-64, which has no rounding instruction.
Value RoundToWhole(Opcode opcode, Value x) {
  const double all_whole = std::ldexp(1.0, FractionBits(x));
  const Value magnitude = Abs(x);
  Value whole = Select(magnitude < all_whole, (magnitude + all_whole) - all_whole, magnitude);
  if (opcode == kTrunc) whole = Select(whole > magnitude, whole - 1.0, whole);
  whole = CopySign(whole, x);
  if (opcode == kFloor) return Select(whole > x, whole - 1.0, whole);
  if (opcode == kCeil) return CopySign(Select(whole < x, whole + 1.0, whole), x);
  return whole;
}

}  // namespace

Value Legalize(Builder& builder, const Instruction& instruction) {
  const Target& target = builder.target();
  const auto operand = [&](size_t i) { return Value(&builder, instruction.operands[i]); };
  switch (instruction.opcode) {
    case kConvert:
      return LegalizeConvert(operand(0), instruction.type.dtype);
    case kMulAdd:
      return HasFusedMulAdd(target) ? Value() : operand(0) * operand(1) + operand(2);
    case kFloor:
    case kCeil:
    case kTrunc:
    case kRound:
      if (target.is_cuda() || target.cpu().has_rounding) return {};
      return RoundToWhole(instruction.opcode, operand(0));
    default:
      return {};
  }
}

}  // namespace kiln::ir
