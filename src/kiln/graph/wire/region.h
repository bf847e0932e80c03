#pragma once

#include <span>
#include <string>
#include <string_view>

#include "kiln/graph/graph.h"

namespace kiln {

// Decodes a KGRM region to an ordinary graph. `symbols` names those that `input_types` use.
Graph DecodeRegion(std::string_view bytes, std::span<const TensorType> input_types,
                   std::span<const std::string> symbols);

// Throws kInvalid if the region's structure is wrong, so the count is one that it really binds.
size_t RegionInputCount(std::string_view bytes);

}  // namespace kiln
