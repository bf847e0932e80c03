#pragma once

#include "kiln/codegen/fusion/fused_kernel.h"
#include "kiln/codegen/memory_order.h"
#include "kiln/codegen/plan_builder.h"

// The choices of schedule that decide what may fuse. All are by rule, never by timing, so that
// every rank gets the same numerics.
namespace kiln {

// For a fold or scan of shape {rows, columns}.
Layout ChooseLayout(const Terms& terms, PlanBuilder& plan, const Stage& stage, bool may_split);

// Whether a stage folds small windows that overlap or nearly so, as pooling and filters do.
bool FoldsWindows(const Terms& terms, const Stage& stage, const Extent& length);

// How many parts cover the columns. Rows that start out of line get room to be shifted.
Extent PartsAlong(PlanBuilder& plan, const Extent& rows, const Extent& columns,
                  const Extent& part_length);

// Whether one kernel can fold along both the rows and the columns of this width.
bool CanFoldBothWays(const Target& target, const Extent& columns);
Extent RowParts(PlanBuilder& plan, const Extent& rows, const Extent& columns);

}  // namespace kiln
