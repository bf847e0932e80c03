#pragma once

#include <functional>
#include <vector>

#include "tests/simulator/machine/warp.h"

namespace kiln::simulator {

// What an instruction does to a warp. It throws Offence.
using Action = std::function<void(Warp&)>;

// A kernel, decoded so that running it looks nothing up.
struct Code {
  struct Step {
    ir::Id instruction;
    Action action;
  };

  Register NewRegister(ir::Type type) {
    const Register value{register_bytes, type};
    register_bytes += value.bytes();
    return value;
  }

  std::vector<Action> prologue;  // Sets what is the same for every block.
  std::vector<Step> steps;
  std::vector<Register> values;  // By ir::Id.
  size_t register_bytes = 0;     // For each warp.
};

// These throw Unsupported.
Code Decode(const ir::Kernel& kernel);
Action DecodeArithmetic(const ir::Instruction& pure, Register result,
                        std::span<const Register> operands);
Action DecodeAccess(const ir::Instruction& access, Register result,
                    std::span<const Register> operands);
// One for each statement of a kAssembly, or of the PTX that a matrix instruction becomes.
std::vector<Action> DecodePtx(const ir::Kernel& kernel, const ir::Instruction& assembly,
                              Code& code);

}  // namespace kiln::simulator
