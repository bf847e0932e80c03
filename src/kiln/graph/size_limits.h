#pragma once

#include <cstddef>
#include <cstdint>

namespace kiln {

inline constexpr size_t kMaxProgramBytes = size_t{16} << 20;
inline constexpr size_t kMaxNodes = 100'000;
inline constexpr size_t kMaxRank = 8;
inline constexpr int64_t kMaxElements = (int64_t{1} << 48) - 1;

}  // namespace kiln
