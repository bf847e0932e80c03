#pragma once

#include <algorithm>
#include <optional>

#include "tests/simulator/machine/memories.h"

namespace kiln::simulator {

// Of a PTX statement.
struct Operand {
  Register value;
  int memory = -1;               // For an address.
  std::optional<Register> rank;  // For an address in another block of the cluster.
};

// Calls `visit` with each active thread's access at the address.
void ForEachAccess(Warp& warp, const Operand& address, int bytes, auto visit) {
  const Words addresses = warp.Read(address.value);
  const Words ranks = address.rank ? warp.Read(*address.rank) : Words{};
  const uint64_t start = warp.memories->AddressOf(address.memory);
  ForEachThread(warp.active, [&](int thread) {
    const int rank = address.rank ? std::min<uint64_t>(ranks[thread], INT32_MAX) : -1;
    const auto offset = static_cast<int64_t>(addresses[thread] - start);
    visit(Access{thread, address.memory, offset, bytes, bytes, rank});
  });
}

// The copy engine and wgmma permute the 16-byte chunks of each 128-byte row by the row's address.
inline constexpr int kSwizzledRowBytes = 128;
inline int64_t Swizzled(int64_t address) { return address ^ (address >> 7 & 7) << 4; }

}  // namespace kiln::simulator
