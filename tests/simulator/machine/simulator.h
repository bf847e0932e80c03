#pragma once

#include <memory>
#include <stdexcept>
#include <string>

#include "kiln/base/format.h"
#include "kiln/codegen/plan_builder.h"
#include "kiln/runtime/kernel.h"

// Runs CUDA schedules on the CPU, and checks them as they run. See docs/simulator.md.
namespace kiln::simulator {

// A kernel did what a GPU would punish, or would let pass only by luck.
class Violation : public std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

// A kernel has an instruction that the simulator does not.
class Unsupported : public std::runtime_error {
 public:
  explicit Unsupported(const std::string& what) : runtime_error("the simulator lacks " + what) {}
};

// The tensors of a launch are in host memory, but must say that they are here.
inline constexpr DLDevice kDevice{kDLCUDA, 0};

// A launch returns when it has run, and throws a fault at once. It is not thread-safe.
std::unique_ptr<Kernel> Load(ScheduledProgram program, const Target& target,
                             TensorNames names = {});

}  // namespace kiln::simulator
