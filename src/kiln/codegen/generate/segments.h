#pragma once

#include "kiln/codegen/fusion/fused_kernel.h"

namespace kiln {

// Cuts a sweep of maps at each column where a condition changes, as at the seams of a `concat` or a
// `pad`. Each segment then has no choice to make, and its loads need no mask.
std::vector<Sweep> CutIntoSegments(Terms& terms, const Sweep& maps);

}  // namespace kiln
