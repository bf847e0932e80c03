#pragma once

#include <cstddef>
#include <cstdint>

namespace kiln {

inline constexpr size_t kMaxProgramBytes = size_t{16} << 20;
inline constexpr size_t kMaxNodes = 100'000;
// Scans may share body nodes. This bounds their bodies' nodes and operands, summed over all scans.
inline constexpr size_t kMaxBodyWork = 40 * kMaxNodes;
inline constexpr int64_t kMaxScalars = 100'000;
inline constexpr size_t kMaxJsonDepth = 1000;
// Counts those of the quotients inside it too, as JSON spells them all out.
inline constexpr size_t kMaxQuotientSymbols = 64;
inline constexpr size_t kMaxRank = 8;
inline constexpr int64_t kMaxElements = (int64_t{1} << 48) - 1;

}  // namespace kiln
