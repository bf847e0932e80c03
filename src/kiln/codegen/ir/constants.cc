#include <algorithm>
#include <bit>
#include <cmath>

#include "kiln/base/error.h"
#include "kiln/codegen/ir/rules.h"

namespace kiln::ir {
namespace {

uint64_t NarrowBits(DType dtype, float value) {
  const NarrowFormat format = FormatOf(dtype);
  const uint64_t sign = std::signbit(value) ? uint64_t{1} << (BitsOf(dtype) - 1) : 0;
  if (std::isnan(value)) return sign | format.nan;
  if (std::isinf(value)) return sign | format.infinity;
  const double magnitude = std::abs(value);
  const int exponent = std::max(std::ilogb(magnitude), 1 - format.bias);
  // The leading one, or a carry out of the fraction, adds 1 to the exponent's field.
  const int significand =
      static_cast<int>(std::nearbyint(std::ldexp(magnitude, format.fraction_bits - exponent)));
  const int code = ((exponent + format.bias - 1) << format.fraction_bits) + significand;
  return sign | std::min(code, format.overflow);
}

}  // namespace

uint64_t ConstantBits(DType dtype, const Number& number) {
  const double real = ToDouble(number);
  if (dtype == kF64) return std::bit_cast<uint64_t>(real);
  if (dtype == kF32) return std::bit_cast<uint32_t>(static_cast<float>(real));
  if (IsNarrow(dtype)) return NarrowBits(dtype, static_cast<float>(real));
  if (dtype == kBool) return real != 0;
  const std::optional<uint64_t> bits = ToIntegerBits(number, real < 0 ? kI64 : kU64);
  KILN_CHECK(bits.has_value());
  return *bits & AllOnes(dtype);
}

}  // namespace kiln::ir
