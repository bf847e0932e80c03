#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "kiln/codegen/fusion/fused_kernel.h"
#include "kiln/codegen/plan_builder.h"

namespace kiln {

// A schedule of one fused kernel, not yet written out.
struct Job {
  std::string name;
  Extent tasks;
  ir::BlockShape block;
  // Host: runs tasks [first, last). CUDA: runs block `first`.
  std::function<void(KernelBuilder&, ir::Value first, ir::Value last)> emit;
  bool runs_alone = false;
};

// Adds jobs to a plan. Neighbours that do not depend on each other share a launch, which is how
// many small tensors cost little more than one.
class Launcher {
 public:
  Launcher(Terms& terms, PlanBuilder& plan) : terms(terms), plan(plan) {}

  void Add(Job job, const FusedKernel& kernel);
  // Call before using the plan directly.
  void Flush();

  Terms& terms;
  PlanBuilder& plan;
  std::set<BufferId> read_buffers;  // All that any kernel of the plan reads.

 private:
  std::vector<Job> jobs_;
  std::set<BufferId> reads_;
  std::set<BufferId> writes_;
  std::vector<ValueId> nodes_;
  Extent work_;
  int cost_ = 0;
};

}  // namespace kiln
