#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "kiln/base/dtype.h"

namespace kiln {

// A constant or launch scalar as the user wrote it. Integers keep all 64 bits.
using Number = std::variant<double, int64_t, uint64_t>;

// Reads a decimal number, "inf", "-inf" or "nan".
std::optional<Number> ParseNumber(std::string_view text);
std::string ToString(const Number& number);

double ToDouble(const Number& number);

// The value in two's complement, or nothing unless it is whole and within `dtype`'s range.
std::optional<uint64_t> ToIntegerBits(const Number& number, DType dtype);

}  // namespace kiln
