#pragma once

#include <string>
#include <vector>

#include "kiln/codegen/fusion/fuse.h"
#include "kiln/codegen/rewrite/lowered_program.h"

// Stages and fused kernels as text, for people. docs/passes.md explains the notation.
namespace kiln {

std::string ToString(const LoweredProgram& program);
std::string ToString(const Terms& terms, const PlanBuilder& plan,
                     const std::vector<FusedSection>& sections);

}  // namespace kiln
