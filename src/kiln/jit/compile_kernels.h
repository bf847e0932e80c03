#pragma once

#include <string>
#include <vector>

#include "kiln/base/target.h"
#include "kiln/codegen/plan_builder.h"
#include "kiln/runtime/plan.h"

// The half of the compiler that follows scheduling.
namespace kiln {

// Emits, compiles and links the kernels.
Artifact CompileScheduled(ScheduledProgram program, const Target& target);

// Each kernel as LLVM IR or CUDA C++.
std::vector<std::string> EmitKernels(const ScheduledProgram& program, const Target& target);

// Readies a process whose job is compiling: tunes its allocator, and compiles a small kernel so
// that the first request does not pay for loading the toolchain.
void WarmUp(const Target& target);

}  // namespace kiln
