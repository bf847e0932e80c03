#pragma once

#include <string>

#include "kiln/codegen/ir/ir.h"

namespace kiln::cuda {

// The PTX of an instruction for which ir::UpdatesVariables holds. In it, %0, %1, ... are the lanes
// of the operands.
std::string PtxOf(const ir::Instruction& instruction);

}  // namespace kiln::cuda
