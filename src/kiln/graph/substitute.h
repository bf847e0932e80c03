#pragma once

#include <optional>
#include <span>

#include "kiln/graph/graph.h"

namespace kiln {

// Replaces symbol i by `replacements[i]` in every extent, and leaves the graph's symbols and their
// definitions alone. Throws kInvalid if that breaks a launch demand.
Graph SubstituteSymbols(Graph graph, std::span<const Extent> replacements);

// Gives the symbols that have a value that value, and works out the quotients again.
Graph FixSymbols(Graph graph, std::span<const std::optional<int64_t>> values = {});

// Numbers the symbols by where they are bound: shapes, strides, scalars and last the quotients.
// Defined symbols that only unused nodes have are dropped.
Graph WithCanonicalSymbols(Graph graph);
bool HasCanonicalSymbols(const Graph& graph);

// Clears strides that say no more than "row-major".
void DropDenseStrides(Input& input);

}  // namespace kiln
