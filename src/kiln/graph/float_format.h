#pragma once

#include <cstdint>

#include "kiln/base/dtype.h"

namespace kiln {

// The value that `cast` makes of `value` in a float dtype.
double RoundToFloatDType(double value, DType dtype);

// The value whose storage bits in a float dtype are `bits`.
double DecodeFloatBits(uint64_t bits, DType dtype);

}  // namespace kiln
