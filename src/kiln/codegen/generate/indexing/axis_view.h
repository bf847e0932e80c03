#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "kiln/codegen/generate/launcher.h"
#include "kiln/codegen/generate/scope.h"

namespace kiln {

// Positions along a sorted or scattered axis are i32, with room for a tile that runs past the end.
inline constexpr int64_t kLongestLine = 2'000'000'000;

// What is written at one element of a custom stage: its totals, and the maps fused after it.
class Results {
 public:
  Results(std::vector<Store> totals, std::vector<Stage> epilogue);

  std::vector<PendingStore> Evaluate(Scope& scope, std::span<const ir::Value> totals) const;

 private:
  std::vector<Store> totals_;
  std::vector<Stage> epilogue_;
};

// A custom stage that works along one axis, seen as {outer, extent, inner}. A line is the elements
// that differ only along the axis. A folded last axis, if any, counts a scatter's updates.
class AxisView {
 public:
  struct Place {
    Index outer;
    Index position;
    Index inner;
  };

  // Flushes the launcher, as what follows goes straight to the plan.
  AxisView(Launcher& launcher, const FusedKernel& kernel, int inner_axes);

  const Stage& stage() const { return *kernel.custom; }
  Extent lines() const { return outer * inner; }
  bool VariesAlongOuter(TermId term) const;
  bool VariesAlongInner(TermId term) const;

  // With the line in kRowSlot, and a position below `count` in kColumnSlot.
  Place OnLine(const Extent& count) const;
  // With `outer` in kRowSlot, a position in kColumnSlot, and lanes along `inner`.
  Place AcrossLines(const Extent& count, int lanes) const;
  TermId At(TermId term, const Place& place) const;
  Results ResultsAt(const Place& place) const;

  // Each adds a launch, unless its count is 0. A host task is an i64.
  void LaunchTasks(const std::string& name, const Extent& tasks, const Extent& work,
                   const std::function<void(KernelBuilder&, ir::Value task)>& body,
                   const std::function<void(KernelBuilder&)>& finish = nullptr) const;
  void LaunchBlocks(const std::string& name, const Extent& blocks, int threads,
                    const std::function<void(KernelBuilder&)>& body, int resident_blocks = 0) const;
  // Fails the launch if positions below `count` do not fit an i32.
  void RequireShort(const Extent& count) const;

  Launcher& launcher;
  Terms& terms;
  PlanBuilder& plan;
  const FusedKernel& kernel;
  Extent outer;
  Extent extent;
  Extent inner;

 private:
  std::vector<ValueId> Nodes() const;

  int axis_;
  int rank_;
};

// A scope of scalars at one position of one line.
Scope ScopeAt(KernelBuilder& b, const Terms& terms, ir::Value line, ir::Value position);
// The terms at each of a line's positions, with all the loads in flight together.
std::vector<std::vector<ir::Value>> EvaluateAlong(KernelBuilder& b, const Terms& terms,
                                                  std::span<const TermId> roots, ir::Value line,
                                                  std::span<const ir::Value> positions);

inline ir::Value Zero(ir::Builder& b, DType dtype, int lanes = 1) {
  return b.Bits({dtype, lanes}, 0);
}
inline ir::Value Wide(ir::Value value) { return Convert(value, kI64); }

}  // namespace kiln
