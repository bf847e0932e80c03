#pragma once

#include <string>
#include <vector>

#include "kiln/base/target.h"
#include "kiln/codegen/plan_builder.h"
#include "kiln/graph/program.h"
#include "kiln/jit/compile_kernels.h"

// The whole compiler, in process. It is thread-safe, and the same request always gives the same
// bytes. It throws kUnavailable for a CUDA target when NVRTC is not installed.
namespace kiln {

// Compiles a canonical program to a serialized artifact.
std::string Compile(const Program& program, const Target& target);

struct ExplainOptions {
  bool ir = false;
  bool code = false;
  bool passes = false;
};

struct ExplainedKernel {
  KernelSummary summary;
  std::string ir;
  std::string code;  // LLVM IR or CUDA C++.
};

// The program after each pass that changes it. An event kernel has no passes.
std::string ExplainPasses(const Program& program, const Target& target);

// The kernels that Compile() would make. It needs no NVRTC.
std::vector<ExplainedKernel> ExplainKernels(const Program& program, const Target& target,
                                            const ExplainOptions& options);

}  // namespace kiln
