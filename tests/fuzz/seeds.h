#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kiln::test {

// Inputs that take a target's reader deep, for its corpus to start from.
std::vector<std::string> SeedsFor(std::string_view target);

}  // namespace kiln::test
