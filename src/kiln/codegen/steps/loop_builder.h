#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "kiln/codegen/match/step_family.h"
#include "kiln/codegen/steps/step_loop.h"

namespace kiln::steps {

// Makes a loop of some of a family's members.
class LoopBuilder {
 public:
  // The loop writes those of the members' buffers that are `wanted`. Nothing if it cannot.
  static std::optional<LoopBuilder> Make(Terms& terms, PlanBuilder& plan, const Shape& shape,
                                         std::span<const StepMember* const> members,
                                         const std::set<BufferId>& wanted);

  // The totals that the loop finishes by itself, of the folds along one side, and their offsets.
  const std::map<BufferId, Index>& WholeTotals(int side) const { return whole_totals_[side]; }
  // Takes a map of those, or a fold of them over the steps, unless it is too much.
  bool TryFollower(const StepMember& follower, int side);

  const Loop& loop() const { return loop_; }
  const Tiling& tiling() const { return tiling_; }
  // The loop's stage, and then the folds that finish what it leaves in parts.
  std::vector<Stage> Finish(ValueId origin, std::vector<Stage> cycle = {}) &&;

 private:
  LoopBuilder(Terms& terms, PlanBuilder& plan) : terms_(&terms), plan_(&plan) {}

  void Flatten(const Shape& shape, const BySide<AxisSet>& sides);
  template <typename T>
  T Flat(const T& in_family_axes) const;
  TermId ResultOf(BufferId name, DType dtype, AxisSet folded) const;
  void AddRecurrence(const Stage& stage, const std::set<BufferId>& wanted);
  bool AddFold(const StepMember& member, const std::set<BufferId>& wanted);
  Store PlaceTotals(const StepMember& fold, AxisSet folded, const Extent& parts, const Index& part);

  Terms* terms_;
  PlanBuilder* plan_;
  BySide<AxisSet> sides_{};  // The family's axes.
  Point point_;              // Those in the loop's.
  Loop loop_;
  Tiling tiling_;
  std::map<size_t, const StepMember*> unplaced_;  // The folds, by their output.
  std::map<BufferId, TermId> totals_;
  BySide<std::map<BufferId, Index>> whole_totals_;
  std::vector<TermId> followers_;
  std::vector<Stage> rest_;
};

}  // namespace kiln::steps
