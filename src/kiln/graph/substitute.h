#pragma once

#include <span>

#include "kiln/graph/graph.h"

namespace kiln {

// Replaces symbol i by `replacements[i]` in every extent, and leaves `graph.symbols` alone. Throws
// kInvalid if that breaks a launch demand.
Graph SubstituteSymbols(Graph graph, std::span<const Extent> replacements);

// Clears strides that say no more than "row-major".
void DropDenseStrides(Input& input);

}  // namespace kiln
