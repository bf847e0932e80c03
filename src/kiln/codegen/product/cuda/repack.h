#pragma once

#include <span>

#include "kiln/codegen/product/cuda/factor.h"

namespace kiln::cuda {

// An operand that meets this many rows of the other is worth writing out first.
inline constexpr int64_t kManyUses = 256;

// How a kernel will use a factor.
struct Use {
  Factor* factor;
  bool is_reused;           // So often that writing it out first costs little.
  bool may_gather = false;  // Beside the copy engine, threads can copy rows that an index picks.
};
// Writes out, with aligned rows, the reused factors that could not be copied as they are. `enabled`
// is 1, or 0 for launches that skip the kernel. Gives whether the copy engine can take all the
// rest.
bool PrepareFactors(Launcher& launcher, std::span<const Use> uses, const Extent& batch,
                    const Extent& enabled);

}  // namespace kiln::cuda
