#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "kiln/codegen/choose/steering.h"
#include "kiln/codegen/fusion/fused_kernel.h"
#include "kiln/codegen/plan_builder.h"

namespace kiln {

// A fused kernel under a schedule, not yet written out.
struct Job {
  Extent tasks;
  ir::BlockShape block;
  // Host: runs tasks [first, last). CUDA: runs block `first`.
  std::function<void(KernelBuilder&, ir::Value first, ir::Value last)> emit;
  bool runs_alone = false;
  std::string schedule;
  double microseconds = 0;
};

// Adds jobs to a plan. Those that do not depend on each other form a wave, and share its launches,
// which is how many small tensors cost little more than one.
class Launcher {
 public:
  Launcher(Terms& terms, PlanBuilder& plan, Steering steering = {})
      : terms(terms), plan(plan), steering(std::move(steering)) {}

  // Call for each kernel before any is added.
  void NoteReads(const FusedKernel& kernel);
  void Add(Job job, const FusedKernel& kernel);
  // Call before using the plan directly.
  void Flush();

  Terms& terms;
  PlanBuilder& plan;
  const Steering steering;
  bool expects_large = false;       // Another variant has taken the launches with smaller tensors.
  std::set<BufferId> read_buffers;  // All that any kernel of the plan reads.

 private:
  struct Entry : Job {
    std::vector<ValueId> nodes;
    Extent work;
    int cost = 0;
    size_t buffers = 0;
  };

  size_t PlaceOf(const std::set<BufferId>& reads, const std::set<BufferId>& writes) const;
  void LaunchAlike(std::vector<Entry>& wave);
  void LaunchTogether(std::span<const Entry> jobs);

  std::vector<std::vector<Entry>> waves_;
  // By buffer, how many waves must have run before a job may read it, or write it.
  std::map<BufferId, size_t> readable_after_;
  std::map<BufferId, size_t> writable_after_;
};

}  // namespace kiln
