#include "kiln/graph/float_format.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace kiln {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

struct FloatFormat {
  int fraction_bits;
  int bias;
  double largest;
};

FloatFormat FormatOf(DType dtype) {
  if (dtype == kF32) return {23, 127, 0x1.fffffep127};
  if (dtype == kF16) return {10, 15, 65504};
  if (dtype == kBF16) return {7, 127, 0x1.fep127};
  if (dtype == kF8E5M2) return {2, 15, 57344};
  return {3, 7, 448};
}

// Done in f64, so that a process which flushes f32 subnormals gets the same hashes.
double RoundOnce(double value, DType dtype) {
  const FloatFormat format = FormatOf(dtype);
  if (std::isinf(value) && dtype == kF8E4M3FN) return std::copysign(format.largest, value);
  if (!std::isfinite(value) || value == 0) return value;
  const int last_place = std::max(std::ilogb(value), 1 - format.bias) - format.fraction_bits;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  if (std::abs(rounded) <= format.largest) return rounded;
  return std::copysign(SizeOf(dtype) == 1 ? format.largest : kInfinity, value);
}

}  // namespace

double RoundToFloatDType(double value, DType dtype) {
  return dtype == kF64 ? value : RoundOnce(RoundOnce(value, kF32), dtype);
}

double DecodeFloatBits(uint64_t bits, DType dtype) {
  if (dtype == kF64) return std::bit_cast<double>(bits);
  const FloatFormat format = FormatOf(dtype);
  const uint64_t sign = uint64_t{1} << (BitsOf(dtype) - 1);
  const uint64_t one = uint64_t{1} << format.fraction_bits;
  const int exponent = static_cast<int>((bits & (sign - 1)) / one);
  const uint64_t significand = bits % one + (exponent == 0 ? 0 : one);
  double magnitude = std::ldexp(static_cast<double>(significand),
                                std::max(exponent, 1) - format.bias - format.fraction_bits);
  if (magnitude > format.largest) magnitude = significand == one ? kInfinity : kNaN;
  return (bits & sign) != 0 ? -magnitude : magnitude;
}

}  // namespace kiln
