#pragma once

#include <string>

#include "kiln/base/target.h"
#include "kiln/codegen/ir/ir.h"

namespace kiln {

// Compiles a kernel to a position-independent ELF object. Thread-safe.
std::string CompileHostObject(const ir::Kernel& kernel, const Target& target);

}  // namespace kiln
