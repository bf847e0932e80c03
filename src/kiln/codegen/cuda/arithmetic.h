#pragma once

#include <span>

#include "kiln/base/target.h"
#include "kiln/codegen/cuda/writer.h"

namespace kiln::cuda {

// Writes a pure instruction that has operands. `values` is indexed by ir::Id.
Registers EmitArithmetic(Writer& writer, const Target& target, const ir::Instruction& instruction,
                         std::span<const Registers> values);

}  // namespace kiln::cuda
