#pragma once

#include <vector>

#include "kiln/codegen/fusion/fuse.h"

namespace kiln {

// Tells the plan which outputs may be written over which inputs, as an optimizer's step wants.
void AllowAliases(const Terms& terms, PlanBuilder& plan, const std::vector<FusedSection>& sections);

}  // namespace kiln
