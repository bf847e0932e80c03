#pragma once

#include <string>

#include "kiln/runtime/plan.h"

// NVRTC 12.6 or later, loaded on first use. Both functions are thread-safe, and throw kUnavailable
// when it cannot be found.
namespace kiln {

// Such as "12.9".
std::string NvrtcVersion();

// `architecture` is such as "sm_90a". Throws kUnavailable if this NVRTC has no code for that GPU.
CudaModule CompileWithNvrtc(const std::string& source, const std::string& architecture);

}  // namespace kiln
