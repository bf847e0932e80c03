#pragma once

#include <vector>

#include "kiln/codegen/fusion/fuse.h"

namespace kiln {

// Has a product's epilogue start the sums along its rows or its columns, such as a bias's gradient.
// It adds up runs of kSummedRun elements, and the kernel that had the fold adds up those.
void SumInEpilogues(Terms& terms, PlanBuilder& plan, std::vector<FusedSection>& sections);

}  // namespace kiln
