#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "tests/simulator/machine/code.h"
#include "tests/simulator/machine/memories.h"

namespace kiln::simulator {

struct GridLaunch {
  const std::string& name;  // The kernel's, for messages.
  const ir::Kernel& kernel;
  const Code& code;
  int64_t blocks;
  std::span<const uint64_t> arguments;
  std::span<const Buffer> buffers;  // By argument.
  std::span<const MappedTensor> tensors;
};

// Runs the clusters in order. Within one, each warp runs until it must wait. Throws Violation.
void RunGrid(const GridLaunch& launch);

}  // namespace kiln::simulator
