#pragma once

#include "kiln/codegen/plan_builder.h"
#include "kiln/codegen/tensor/stage.h"

// How a stage's accesses lie in memory.
namespace kiln {

// A shorter stretch of memory wastes much of each vector, or of each request.
inline constexpr int64_t kShortestRun = 64;

// The shortest side for which a transposing map goes through tiles.
inline constexpr int64_t kShortestTransposedSide = 12;
// The loads that vary along every axis of the shape.
std::vector<TermId> FullLoads(const Terms& terms, const Shape& shape,
                              std::span<const TermId> values);
// Those of them that are contiguous along another axis than the last, where tiles could turn them.
std::vector<TermId> TurnedLoads(const Terms& terms, const Shape& shape,
                                std::span<const TermId> values);

// The axes that are not 1, innermost in memory first.
std::vector<int> MemoryOrder(const Terms& terms, const Shape& shape,
                             std::span<const TermId> values);
// The offset into a dense buffer whose axes lie in such an order.
Index OffsetInOrder(Terms& terms, const Shape& shape, std::span<const int> order);

// Bytes an element of the accesses that vary along all of `axes` and jump along `slot`.
int ScatteredBytes(const Terms& terms, const PlanBuilder& plan, const Stage& stage, AxisSet axes,
                   int slot);

}  // namespace kiln
