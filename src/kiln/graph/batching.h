#pragma once

#include <optional>
#include <vector>

#include "kiln/graph/program.h"

namespace kiln {

// The graph that runs this one on each entry of a batch, as vmap does. The marked inputs, of which
// there must be one, and all outputs gain a leading axis whose extent is a new symbol. It gives
// nothing for an event kernel, a `scan`, `random_bits` or a grouped or scaled product of batched
// values, or a value that has no room for an axis: the caller must then loop.
std::optional<Graph> Batch(const Program& program, const std::vector<bool>& is_batched);

}  // namespace kiln
