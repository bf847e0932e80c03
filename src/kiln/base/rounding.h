#pragma once

#include <concepts>

namespace kiln {

// For a count that is not negative.
constexpr auto CeilDiv(std::integral auto count, std::integral auto divisor) {
  return (count + divisor - 1) / divisor;
}

constexpr auto RoundUp(std::integral auto count, std::integral auto multiple) {
  return CeilDiv(count, multiple) * multiple;
}

}  // namespace kiln
