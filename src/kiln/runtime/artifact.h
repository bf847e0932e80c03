#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "kiln/runtime/plan.h"

namespace kiln {

// Changes whenever a runtime could misread another version's artifact.
inline constexpr uint32_t kArtifactAbi = 3;

// Whether each kernel itself waits for the one before it in the stream, and so may start sooner.
inline bool StartsEarly(const Target& target) { return target.is_cuda() && target.level >= 90; }

inline constexpr size_t kScratchAlignment = 256;

// What one launch is estimated to take, for a framework that weighs a kernel against its own.
struct Cost {
  double launches = 0;
  double bytes = 0;         // Of the buffers that each kernel reads and writes.
  double flops = 0;         // Of the matrix products.
  double microseconds = 0;  // 0 unless the cost model knows every kernel.
};

std::string SerializeArtifact(const Artifact& artifact, const std::optional<Cost>& cost = {});

// Verifies the bytes and every index within them. Throws kInvalid, or kIncompatible for another
// ABI.
Artifact ParseArtifact(std::string_view bytes);

// Empty for a kernel with symbols. Throws as ParseArtifact does.
std::optional<Cost> ReadCost(std::string_view bytes);

// Throws kInvalid unless every index and enum in the artifact is within its range.
void CheckArtifact(const Artifact& artifact);

}  // namespace kiln
