#pragma once

#include "kiln/codegen/fusion/fused_kernel.h"

namespace kiln {

// Where a condition on the axes, such as a causal mask, rules out a whole vector, its loads are
// skipped. The kernel's columns must be vectorized already.
void SkipMaskedLoads(Terms& terms, FusedKernel& kernel, int lanes);

}  // namespace kiln
