#pragma once

#include <optional>

#include "kiln/codegen/lower/graph_lowering.h"

namespace kiln {

// If the stage of the `mat_mul` at `value` multiplies by the softmax of a function of an earlier
// product, and nothing else needs what lies between the two, gives the stage that does all of it.
// It reads the terms and not the nodes, so layout ops along the way do not matter.
std::optional<Stage> MatchAttention(GraphLowering& graph, ValueId value, const Stage& product);

}  // namespace kiln
