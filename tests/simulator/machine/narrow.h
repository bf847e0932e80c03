#pragma once

#include <cstdint>
#include <span>

#include "kiln/base/dtype.h"

namespace kiln::simulator {

// A narrow float's values, by their bits.
std::span<const float> ValuesOf(DType narrow);

// The nearest value of a narrow float, as its bits.
uint32_t Narrow(float value, DType narrow);

}  // namespace kiln::simulator
