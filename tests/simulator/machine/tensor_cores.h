#pragma once

#include <span>
#include <string>
#include <vector>

#include "tests/simulator/machine/code.h"

namespace kiln::simulator {

// An mma.sync, from the parts of its name and the registers of D, A, B and C in that order.
Action MultiplyFragments(std::span<const std::string> name, std::vector<Register> registers);

inline constexpr int kGroupWarps = 4;

// wgmma. It runs at its wait, and reads shared memory both then and when it starts.
Action StartGroupProduct(const ir::Kernel& kernel, std::span<const std::string> name,
                         std::vector<Register> registers);
void CommitGroupProducts(Warp& warp);
Action AwaitGroupProducts(size_t pending_groups);

}  // namespace kiln::simulator
