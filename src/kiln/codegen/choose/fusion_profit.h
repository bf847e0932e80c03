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
  int cost = 0;  // With the new stage.
};

// Whether neighbouring rows of a fold or scan of shape {rows, columns} are nearer in memory than
// neighbouring columns.
bool LiesAcrossRows(const Terms& terms, const PlanBuilder& plan, const Stage& stage);

// Whether it is a recurrence along memory, whose rows the host transposes as it goes.
bool TurnsRows(const Terms& terms, const PlanBuilder& plan, const Stage& stage);

bool IsFull(size_t stages);
// `bound` is `original` over the kernel's rows and columns.
bool IsWorthJoining(const Terms& terms, const PlanBuilder& plan, const KernelOutline& kernel,
                    const Stage& original, const Stage& bound);

}  // namespace kiln
