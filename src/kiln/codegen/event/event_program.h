#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "kiln/codegen/event/expression.h"
#include "kiln/graph/event/event_kernel.h"

namespace kiln::event {

// One loop over the events.
struct Pass {
  std::vector<NodeId> nodes;  // Ascending, as is every list of nodes here.
  std::vector<NodeId> sums;   // Its kAccumulate nodes.
  int64_t first_sum = 0;      // How many sums the earlier passes have.
};

// All that a kernel computes, outputs and gradients included, sorted by stage.
class EventProgram {
 public:
  explicit EventProgram(const EventKernel& kernel);

  const EventKernel& kernel() const { return kernel_; }
  const ExprGraph& graph() const { return graph_; }
  const std::string& FaultMessage(size_t number) const { return faults_[number]; }

  // Computations that share nothing take turns, so that they do not compete for registers.
  const std::vector<Pass>& passes() const { return passes_; }
  const std::vector<NodeId>& event_nodes() const { return event_nodes_; }
  const std::vector<NodeId>& total_nodes() const { return total_nodes_; }
  int64_t sum_count() const { return std::ssize(sum_numbers_); }
  int64_t SumNumber(NodeId accumulate) const { return sum_numbers_.at(accumulate); }

  // The invariants that `nodes` read, in order of first use. Constants and parameters are left out.
  std::vector<NodeId> InvariantOperands(std::span<const NodeId> nodes) const;
  // `wanted` and all that they depend on.
  std::vector<NodeId> Closure(std::span<const NodeId> wanted) const;
  // Roughly how many instructions run.
  int64_t Cost(std::span<const NodeId> nodes) const;

 private:
  void FormPasses();

  const EventKernel& kernel_;
  ExprGraph graph_;
  std::vector<std::string> faults_;
  std::vector<NodeId> event_nodes_;
  std::vector<NodeId> total_nodes_;
  std::vector<Pass> passes_;
  std::map<NodeId, int64_t> sum_numbers_;
};

}  // namespace kiln::event
