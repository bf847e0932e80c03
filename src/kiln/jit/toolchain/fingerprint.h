#pragma once

#include <string>
#include <string_view>

#include "kiln/base/target.h"

// Identifies the compiler. The library kiln::toolchain links no LLVM.
namespace kiln {

// A hash of the sources that shape an artifact.
std::string_view BuildId();
std::string_view LlvmVersion();

// Such as "kiln-3f9c0a1b2d4e5f60/llvm-22.1.0", and for a CUDA target "/nvrtc-12.9" after that.
// A CUDA target loads NVRTC, or throws kUnavailable.
std::string Fingerprint(Target::Kind kind);

}  // namespace kiln
