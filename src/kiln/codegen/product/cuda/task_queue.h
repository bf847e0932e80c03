#pragma once

#include <functional>
#include <optional>

#include "kiln/codegen/product/cuda/copy_engine.h"

namespace kiln::cuda {

inline constexpr double kClocksPerLaunch = 4000;

// Hands tasks to blocks that stay, so that their copies run ahead of their results.
//
// Blocks that draw their tasks from a counter stay busy when tasks differ in length, or when
// another kernel, such as a collective's, holds some multiprocessors. Clearing the counter costs a
// launch, so a short kernel deals its tasks out in rounds instead.
class TaskQueue {
 public:
  static constexpr int kSharedBytes = 2 * Ring::kBarrierBytes + 16;

  static Extent Blocks(PlanBuilder& plan, const Extent& tasks, int cluster = 1);
  static bool IsWorthDrawing(double clocks);

  // Every thread of the block makes it, before Roles::Run. It takes the end of shared memory.
  TaskQueue(KernelBuilder& b, const SharedBytes& shared, const Roles& roles, const Extent& tasks,
            bool draws);

  enum class Role : uint8_t { kFirstWriter, kOtherWriter, kReader };
  // All the roles of a cluster's blocks get the same tasks, in the same order.
  void ForEach(Role role, const std::function<void(Value)>& body) const;

 private:
  void ForEachInRounds(const std::function<void(Value)>& body) const;
  void AsDealer(const std::function<void()>& body) const;
  void Deal(Value number) const;
  Value Take(bool is_whole_warp) const;

  KernelBuilder& b_;
  SharedBytes shared_;
  Roles roles_;
  Extent tasks_;
  std::optional<Ring> numbers_;
  BufferId counter_ = 0;
};

}  // namespace kiln::cuda
