#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "kiln/runtime/plan.h"

namespace kiln {

// Changes whenever a runtime could misread another version's artifact.
inline constexpr uint32_t kArtifactAbi = 2;

inline constexpr size_t kScratchAlignment = 256;

std::string SerializeArtifact(const Artifact& artifact);

// Verifies the bytes and every index within them. Throws kInvalid, or kIncompatible for another
// ABI.
Artifact ParseArtifact(std::string_view bytes);

// Throws kInvalid unless every index and enum in the artifact is within its range.
void CheckArtifact(const Artifact& artifact);

}  // namespace kiln
