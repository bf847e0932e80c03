#include "kiln/codegen/event/stages.h"

#include <algorithm>

#include "kiln/codegen/event/evaluator.h"

namespace kiln::event {

using ir::ComplexValue;
using ir::Value;

class PassEmitter::EventEvaluator final : public Evaluator {
 public:
  EventEvaluator(const PassEmitter& pass, const EventWindow& events, Value counted,
                 const InvariantReader& invariants, const Workspace& workspace)
      : Evaluator(invariants, events.lanes(), workspace),
        pass_(pass),
        columns_(pass.parts_.columns),
        events_(events),
        counted_(counted) {}

 private:
  ComplexValue EvaluateSpecial(NodeId id) override {
    const Node& node = graph()[id];
    switch (node.op) {
      case NodeOp::kInput:
        return pass_.LoadInput(events_, id);
      case NodeOp::kSubgroup:
        return {events_.SubgroupReduce(static_cast<SubgroupReduceOp>(node.index), node.row,
                                       Get(node.operands[0]))};
      case NodeOp::kInputArray:
        LoadArray(node, GetArray(id));
        return {};
      case NodeOp::kStoreArray:
        StoreArray(node, GetArray(node.operands[0]));
        return {};
      case NodeOp::kStore:
        events_.Store(columns_.outputs[node.index], node.row,
                      {Get(node.operands.front()), Get(node.operands.back())});
        return {};
      case NodeOp::kAccumulate:
        Accumulate(pass_.sums_.at(id), node.operands[0]);
        return {};
      case NodeOp::kFaultIf: {
        const ir::Variable& seen = pass_.faults_.at(node.index);
        seen.Set(seen.Get() | ir::Both(counted_, Get(node.operands[0])));
        return {};
      }
      default:
        return Evaluator::EvaluateSpecial(id);
    }
  }

  void LoadArray(const Node& node, const Array& array) const {
    array.Fill([&](Value row, Value col) {
      const ComplexValue value = events_.Load(columns_.inputs[node.index], node.dtype, row, col);
      return ComplexValue{value.re, value.im ? value.im : array.Constant(0)};
    });
  }

  void StoreArray(const Node& node, const Array& array) const {
    array.ForEach([&](Value row, Value col) {
      events_.Store(columns_.outputs[node.index], row * array.cols() + col, array.Load(row, col));
    });
  }

  void Accumulate(const ir::Variable& sum, NodeId term) {
    const Value before = sum.Get();
    const Value after = AddTo(before, term);
    sum.Set(counted_ ? ir::Select(counted_, after, before) : after);
  }

  const PassEmitter& pass_;
  const Columns& columns_;
  const EventWindow& events_;
  Value counted_;
};

namespace {

class TotalEvaluator final : public Evaluator {
 public:
  TotalEvaluator(const InvariantReader& invariants, const PlanParts& parts, ir::MemoryId sums)
      : Evaluator(invariants, 1), parts_(parts), sums_(sums) {}

 private:
  ComplexValue EvaluateSpecial(NodeId id) override {
    const Node& node = graph()[id];
    if (node.op == NodeOp::kTotal) {
      return {kernel().Load(sums_, parts_.program.SumNumber(node.operands[0]))};
    }
    // No events sum to 0, even if a factor that was moved out of the sum is not finite.
    const Value any_events = kernel().Int(parts_.program.kernel().EventCount()) > 0;
    kernel().Store(kernel().Bind(parts_.columns.outputs[node.index].buffer), node.row,
                   ir::Select(any_events, Get(node.operands[0]), 0.0));
    return {};
  }

  const PlanParts& parts_;
  ir::MemoryId sums_;
};

}  // namespace

PassEmitter::PassEmitter(KernelBuilder& kernel, const PlanParts& parts, const Pass& pass, int lanes)
    : kernel_(kernel), parts_(parts), pass_(pass) {
  for (const NodeId id : pass.sums) sums_[id] = kernel.Var(kernel.Constant({kF64, lanes}, 0.0));
  for (const NodeId id : pass.nodes) {
    const Node& node = parts.program.graph()[id];
    if (node.op == NodeOp::kFaultIf && !faults_.contains(node.index)) {
      faults_[node.index] = kernel.Var(kernel.Bits({kBool, lanes}, 0));
    }
  }
}

ComplexValue PassEmitter::LoadInput(const EventWindow& events, NodeId input) const {
  const Node& node = parts_.program.graph()[input];
  return events.Load(parts_.columns.inputs[node.index], node.dtype, node.row, node.col);
}

void PassEmitter::EmitEvents(const EventWindow& events, Value counted,
                             const InvariantReader& invariants, const Workspace& workspace,
                             const std::map<NodeId, ComplexValue>& loaded) const {
  EventEvaluator evaluator(*this, events, counted, invariants, workspace);
  for (const auto& [id, value] : loaded) evaluator.Define(id, value);
  evaluator.Run(pass_.nodes);
}

std::vector<Value> PassEmitter::Finish(Value counted) const {
  for (const auto& [message, seen] : faults_) {
    kernel_.FaultIf(ir::Both(counted, seen.Get()), parts_.program.FaultMessage(message));
  }
  std::vector<Value> sums;
  sums.reserve(pass_.sums.size());
  for (const NodeId id : pass_.sums) sums.push_back(sums_.at(id).Get());
  return sums;
}

void EmitTotals(KernelBuilder& kernel, const PlanParts& parts, ir::MemoryId sums) {
  const std::vector<NodeId>& nodes = parts.program.total_nodes();
  TotalEvaluator(parts.invariants.Open(kernel, nodes), parts, sums).Run(nodes);
}

int64_t WorkspaceSize(const EventProgram& program) {
  int64_t size = 0;
  for (const Pass& pass : program.passes()) {
    size = std::max(size, LayOutArrays(program.graph(), pass.nodes).size);
  }
  return size;
}

int SubgroupWidth(const EventProgram& program) {
  int width = 1;
  for (const NodeId id : program.event_nodes()) {
    const Node& node = program.graph()[id];
    if (node.op == NodeOp::kSubgroup) width = std::max<int>(width, node.row);
  }
  return width;
}

}  // namespace kiln::event
