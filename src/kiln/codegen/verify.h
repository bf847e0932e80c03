#pragma once

#include <vector>

#include "kiln/codegen/fusion/fuse.h"
#include "kiln/codegen/rewrite/lowered_program.h"

// The rules that every pass must keep. Each throws kInternal with the rule that is broken.
namespace kiln {

void Verify(const LoweredProgram& program);
void Verify(const Terms& terms, const PlanBuilder& plan, const std::vector<FusedSection>& sections);

}  // namespace kiln
