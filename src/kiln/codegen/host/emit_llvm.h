#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "kiln/base/target.h"
#include "kiln/codegen/ir/ir.h"

namespace llvm {
class LLVMContext;
class Module;
}  // namespace llvm

namespace kiln::host {

inline const char* TripleOf(const Target& target) {
  return target.is_arm() ? "aarch64-unknown-linux-gnu" : "x86_64-unknown-linux-gnu";
}

// The module's one function, a HostKernel.
inline constexpr std::string_view kEntrySymbol = "kernel";
// A C library function is called through a pointer that is named so, followed by its own name.
inline constexpr std::string_view kImportPrefix = "import.";

std::unique_ptr<llvm::Module> EmitModule(const ir::Kernel& kernel, const Target& target,
                                         llvm::LLVMContext& context);

std::string EmitText(const ir::Kernel& kernel, const Target& target);

}  // namespace kiln::host
