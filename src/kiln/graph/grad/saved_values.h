#pragma once

#include "kiln/graph/graph.h"

namespace kiln::grad {

// Picks the values of `forward` that `backward` reads and that cost more to recompute than to keep.
// They become the last outputs of the one and the last inputs of the other, whose first nodes must
// be those of `forward`.
void SaveCostlyValues(Graph& forward, Graph& backward);

}  // namespace kiln::grad
