#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace kiln {

// Where a request's artifact came from.
enum class Origin : uint8_t {
  kCompiled,
  kJoined,  // Another request was already compiling it.
  kMemory,
  kDisk,
  kShared,  // The store that replicas share.
};

inline constexpr auto kOriginNames =
    std::to_array<std::string_view>({"compiled", "joined", "memory", "disk", "shared"});

constexpr std::string_view NameOf(Origin origin) {
  return kOriginNames[static_cast<size_t>(origin)];
}

}  // namespace kiln
