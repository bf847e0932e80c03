#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "kiln/codegen/event/array_loops.h"
#include "kiln/codegen/event/event_program.h"
#include "kiln/codegen/plan_builder.h"

namespace kiln::event {

// Where one kernel finds constants, parameters and the invariants computed from them.
class InvariantReader {
 public:
  KernelBuilder& kernel() const { return *kernel_; }
  const ExprGraph& graph() const { return *graph_; }

  ir::Value Read(NodeId id) const;
  Array ReadArray(NodeId id, int lanes) const;
  // A reader whose loads cannot be hoisted out of the loop that `counter` counts. There they would
  // take more registers than there are.
  InvariantReader Anchored(ir::Value counter) const;

 private:
  friend class Invariants;

  KernelBuilder* kernel_ = nullptr;
  const ExprGraph* graph_ = nullptr;
  std::optional<BufferId> parameters_;
  std::map<NodeId, ir::Value> held_;
  std::map<NodeId, int64_t> offsets_;  // Into `table_`.
  Workspace table_;
};

// Decides where invariants are computed. A few cost less to repeat in each thread or block than a
// launch does; otherwise a first kernel writes them to a table.
class Invariants {
 public:
  // Adds the launches that must come first.
  Invariants(PlanBuilder& plan, const EventProgram& program);

  // Emits what `kernel` needs before it evaluates `nodes`, which is held in registers.
  InvariantReader Open(KernelBuilder& kernel, std::span<const NodeId> nodes) const;
  // CUDA: the same, but what would crowd the registers is in shared memory. All threads call it.
  InvariantReader OpenForBlock(KernelBuilder& kernel, std::span<const NodeId> nodes) const;

 private:
  InvariantReader GivensOnly(KernelBuilder& kernel) const;
  void StageParameters(PlanBuilder& plan);
  // Computes `wanted` into the reader's table, at its offsets.
  void Tabulate(const InvariantReader& reader, std::span<const NodeId> wanted) const;

  const EventProgram& program_;
  std::optional<BufferId> parameters_;
  std::optional<BufferId> table_;
  std::map<NodeId, int64_t> offsets_;
};

}  // namespace kiln::event
