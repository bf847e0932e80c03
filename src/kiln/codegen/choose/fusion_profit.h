#pragma once

#include <optional>

#include "kiln/codegen/fusion/fused_kernel.h"
#include "kiln/codegen/plan_builder.h"

// Whether a stage that could join a kernel should.
namespace kiln {

// A kernel that stages are still joining.
struct KernelOutline {
  Shape row_shape;
  std::optional<Extent> columns;  // None while there are only maps.
  bool lies_across_rows = false;
  bool turns_rows = false;
};

// Whether neighbouring rows of a fold or scan of shape {rows, columns} are nearer in memory than
// neighbouring columns.
bool LiesAcrossRows(const Terms& terms, const PlanBuilder& plan, const Stage& stage);

// Whether it is a recurrence along memory, whose rows the host transposes as it goes.
bool TurnsRows(const Terms& terms, const PlanBuilder& plan, const Stage& stage);

// `cost` is that of the kernel's terms.
bool IsTooLarge(size_t stages, int cost);
bool IsCostlyToRepeat(int cost);
// Whether the stage keeps the kernel's length and reads as it would alone, so that joining can only
// save. `bound` is `original` over the kernel's rows and columns.
bool FitsSmoothly(const Terms& terms, const PlanBuilder& plan, const KernelOutline& kernel,
                  const Stage& original, const Stage& bound);
// For a join that is not smooth. A custom algorithm has no estimate, so only a small one takes it.
bool IsWorthJoining(Terms& terms, PlanBuilder& plan, const FusedKernel& joined,
                    std::span<const FusedKernel> apart);

}  // namespace kiln
