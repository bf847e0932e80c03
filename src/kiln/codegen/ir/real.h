#pragma once

#include <cstdint>
#include <limits>

#include "kiln/codegen/ir/builder.h"

// The parts of an f32 or f64.
namespace kiln::ir {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

inline int FractionBits(Value x) { return x.dtype() == kF32 ? 23 : 52; }
inline int ExponentBias(Value x) { return x.dtype() == kF32 ? 127 : 1023; }

// A constant of x's type.
inline Value Like(Value x, double value) { return x.builder().Constant(x.type(), value); }
inline Value Like(Value x, double as_f32, double as_f64) {
  return Like(x, x.dtype() == kF32 ? as_f32 : as_f64);
}

// Between a float and the signed integer that has its bits.
inline Value ToBits(Value x) { return Bitcast(x, x.dtype() == kF32 ? kI32 : kI64); }
inline Value FromBits(Value bits) { return Bitcast(bits, SizeOf(bits.dtype()) == 4 ? kF32 : kF64); }

inline Value Abs(Value x) { return Unary(Opcode::kAbs, x); }
inline Value Sqrt(Value x) { return Unary(Opcode::kSqrt, x); }
inline Value IsNan(Value x) { return Ne(x, x); }
inline Value IsInfinite(Value x) { return Eq(Abs(x), kInfinity); }
inline Value IsFinite(Value x) { return Abs(x) < kInfinity; }
inline Value HasSignBit(Value x) { return ToBits(x) < 0; }
inline Value SignBit(Value x) { return ToBits(x) & ToBits(Like(x, -0.0)); }
inline Value CopySign(Value magnitude, Value sign) {
  return FromBits(ToBits(Abs(magnitude)) | SignBit(sign));
}

inline bool HasFusedMulAdd(const Target& target) {
  return target.is_cuda() || target.cpu().has_fma;
}

}  // namespace kiln::ir
