#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kiln/base/target.h"
#include "kiln/codegen/ir/ir.h"

// What a kernel asks of a GPU.
namespace kiln::cuda {

struct SharedLayout {
  std::vector<int64_t> offsets;  // By Kernel::memories.
  int64_t bytes = 0;
  int alignment = 16;
};

// Arrays that no block uses both of, such as those of two jobs in one launch, are overlaid.
SharedLayout LayOutSharedMemory(const ir::Kernel& kernel);

int64_t TensorMapCount(const ir::Kernel& kernel);

// Why the target could not launch the kernel, such as "needs 2048 threads, and the limit is 1024".
std::optional<std::string> ExceededLimit(const ir::Kernel& kernel, const Target& target);

}  // namespace kiln::cuda
