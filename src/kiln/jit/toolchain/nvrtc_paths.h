#pragma once

#include <string>
#include <vector>

namespace kiln {

// Where NVRTC may be, best first, as arguments for dlopen.
std::vector<std::string> NvrtcPaths();

}  // namespace kiln
