#pragma once

#include <span>
#include <string>
#include <vector>

#include "tests/simulator/machine/code.h"

namespace kiln::simulator {

// An mma.sync, from the parts of its name and the registers of D, A, B and C in that order.
Action MultiplyFragments(std::span<const std::string> name, std::vector<Register> registers);

}  // namespace kiln::simulator
