#include "kiln/codegen/choose/fusion_profit.h"

#include <algorithm>

#include "kiln/codegen/choose/choose.h"
#include "kiln/codegen/memory_order.h"

namespace kiln {
namespace {

// Past these, registers spill and compile time grows faster than the saving in traffic.
constexpr int kLargestKernelCost = 1200;
constexpr size_t kMostStages = 32;
// Below this, a launch costs more than a poor access pattern.
constexpr int64_t kSmallElements = 16384;

// In a kernel of the stage's own. A map that transposes goes through tiles there.
int ScatteredAlone(const Terms& terms, const PlanBuilder& plan, const Stage& stage) {
  if (stage.kind == Stage::Kind::kMap && !TurnedLoads(terms, stage.shape, stage.values).empty())
    return 0;
  int least = INT32_MAX;
  for (size_t slot = 0; slot < stage.shape.size(); ++slot) {
    if (stage.shape[slot] == 1) continue;
    least = std::min(least, ScatteredBytes(terms, plan, stage, AxesIn(stage.shape), slot));
  }
  return least;
}

}  // namespace

bool LiesAcrossRows(const Terms& terms, const PlanBuilder& plan, const Stage& stage) {
  const AxisSet both = AxisBit(kRowSlot) | AxisBit(kColumnSlot);
  return stage.kind == Stage::Kind::kRecurrence ||
         ScatteredBytes(terms, plan, stage, both, kRowSlot) <
             ScatteredBytes(terms, plan, stage, both, kColumnSlot);
}

bool TurnsRows(const Terms& terms, const PlanBuilder& plan, const Stage& stage) {
  const AxisSet both = AxisBit(kRowSlot) | AxisBit(kColumnSlot);
  return stage.kind == Stage::Kind::kRecurrence && !plan.target().is_cuda() &&
         ScatteredBytes(terms, plan, stage, both, kColumnSlot) <
             ScatteredBytes(terms, plan, stage, both, kRowSlot);
}

bool IsTooLarge(size_t stages, int cost) {
  return stages > kMostStages || cost > kLargestKernelCost;
}

bool IsCostlyToRepeat(int cost) {
  constexpr int kLargestRepeatedCost = 60;
  return cost > kLargestRepeatedCost;
}

bool FitsSmoothly(const Terms& terms, const PlanBuilder& plan, const KernelOutline& kernel,
                  const Stage& original, const Stage& bound) {
  const bool has_columns = kernel.columns.has_value();
  const Extent& length = bound.shape[kColumnSlot];
  if (has_columns && length == 1) return true;
  // One schedule serves all of a kernel's sweeps, but folds to one value are split one by one.
  const bool is_total = kernel.row_shape.empty() && bound.kind == Stage::Kind::kFold;
  if (length != kernel.columns.value_or(1) && !is_total) return false;
  if (bound.IsOrdered() && LiesAcrossRows(terms, plan, bound) != kernel.lies_across_rows) {
    return false;
  }

  // Joining must not turn neighbouring accesses into scattered ones.
  const auto scattered = [&](const Stage& stage, int slot) {
    const AxisSet axes = (bound.shape[kRowSlot] == 1 ? 0 : AxisBit(kRowSlot)) |
                         (has_columns ? AxisBit(kColumnSlot) : 0);
    return ScatteredBytes(terms, plan, stage, axes, slot);
  };
  if (kernel.turns_rows && scattered(bound, kColumnSlot) == 0) return true;
  const int slot = has_columns && !kernel.lies_across_rows ? kColumnSlot : kRowSlot;
  // A map that keeps its own shape and order reads as it would alone.
  Shape shape = original.shape;
  std::erase(shape, 1);
  const bool keeps_order = !has_columns && shape == kernel.row_shape &&
                           scattered({.shape = bound.shape, .stores = bound.stores}, slot) == 0;
  return keeps_order || scattered(bound, slot) <= ScatteredAlone(terms, plan, original);
}

bool IsWorthJoining(Terms& terms, PlanBuilder& plan, const FusedKernel& joined,
                    std::span<const FusedKernel> apart) {
  if (joined.custom) return plan.IsUsuallyBelow(joined.rows(), kSmallElements);
  double separately = 0;
  for (const FusedKernel& kernel : apart) separately += Estimate(terms, plan, kernel);
  return Estimate(terms, plan, joined) <= separately;
}

}  // namespace kiln
