#pragma once

#include "kiln/codegen/fusion/fused_kernel.h"
#include "kiln/codegen/plan_builder.h"

// The choices of schedule that decide what may fuse. All are by rule, never by timing, so that
// every rank gets the same numerics.
namespace kiln {

// A shorter stretch of memory wastes much of each vector, or of each request.
inline constexpr int64_t kShortestRun = 64;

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

// The shortest side for which a transposing map goes through tiles.
inline constexpr int64_t kShortestTransposedSide = 12;
// The loads that vary along every axis of the shape.
std::vector<TermId> FullLoads(const Terms& terms, const Shape& shape,
                              std::span<const TermId> values);
// Those of them that are contiguous along another axis than the last, where tiles could turn them.
std::vector<TermId> TurnedLoads(const Terms& terms, const Shape& shape,
                                std::span<const TermId> values);

// Bytes an element of the accesses that vary along all of `axes` and jump along `slot`.
int ScatteredBytes(const Terms& terms, const PlanBuilder& plan, const Stage& stage, AxisSet axes,
                   int slot);

// Whether an extent is a constant below the limit. A symbol is taken to be large.
inline bool IsBelow(const Extent& extent, int64_t limit) {
  return extent.IsConstant() && extent.constant() < limit;
}

}  // namespace kiln
