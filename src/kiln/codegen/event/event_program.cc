#include "kiln/codegen/event/event_program.h"

#include <algorithm>
#include <numeric>

#include "kiln/codegen/event/outputs.h"
#include "kiln/codegen/ir/math.h"

namespace kiln::event {
namespace {

// Independent computations share a pass while they have no more sums than this between them.
constexpr size_t kSumsInSharedPass = 12;

std::vector<DType> InputTypes(const EventKernel& kernel) {
  std::vector<DType> types;
  types.reserve(kernel.inputs.size());
  for (const Input& input : kernel.inputs) types.push_back(input.type.dtype);
  return types;
}

// Groups the nodes that are joined through per-event values.
std::map<NodeId, std::vector<NodeId>> Components(const ExprGraph& graph,
                                                 std::span<const NodeId> nodes) {
  std::vector<NodeId> parents(graph.size());
  std::iota(parents.begin(), parents.end(), 0);
  const auto root = [&](NodeId id) {
    while (parents[id] != id) id = parents[id] = parents[parents[id]];
    return id;
  };
  for (const NodeId id : nodes) {
    for (const NodeId operand : graph[id].operands) {
      if (graph[operand].stage == Stage::kEvent) parents[root(operand)] = id;
    }
  }
  std::map<NodeId, std::vector<NodeId>> components;
  for (const NodeId id : nodes) components[root(id)].push_back(id);
  return components;
}

int64_t CostOf(const ExprGraph& graph, const Node& node) {
  constexpr int64_t kPerArrayStep = 8;
  switch (node.op) {
    case NodeOp::kConstant:
    case NodeOp::kParameter:
    case NodeOp::kNeg:
    case NodeOp::kImaginaryPart:
      return 0;
    case NodeOp::kFunction:
      return ir::ElementwiseCost(static_cast<Op>(node.index));
    case NodeOp::kInverseOfNorm:
      return ir::ElementwiseCost(Op::kRecip);
    case NodeOp::kComplexFunction:
      return 4 * ir::ElementwiseCost(Op::kExp);
    case NodeOp::kProduct:
      return kPerArrayStep * node.size() * graph[node.operands[0]].col;
    case NodeOp::kFactor:
      return kPerArrayStep * node.size() * node.col / 2;
    case NodeOp::kSubstitute:
    case NodeOp::kSubstituteAdjoint:
    case NodeOp::kStoreArray:
      return kPerArrayStep * graph[node.operands[0]].size();
    default:
      return node.IsArray() ? kPerArrayStep * node.size() : 1;
  }
}

}  // namespace

EventProgram::EventProgram(const EventKernel& kernel)
    : kernel_(kernel), graph_(InputTypes(kernel)) {
  for (const NodeId id : Closure(LowerOutputs(kernel, graph_, faults_))) {
    if (graph_[id].stage == Stage::kEvent) event_nodes_.push_back(id);
    if (graph_[id].stage == Stage::kTotal) total_nodes_.push_back(id);
  }
  FormPasses();
}

void EventProgram::FormPasses() {
  const auto is_sum = [&](NodeId id) { return graph_[id].op == NodeOp::kAccumulate; };
  for (const auto& [root, nodes] : Components(graph_, event_nodes_)) {
    const size_t sums = std::ranges::count_if(nodes, is_sum);
    if (passes_.empty() || (sums > 0 && passes_.back().sums.size() + sums > kSumsInSharedPass)) {
      passes_.push_back({.first_sum = sum_count()});
    }
    Pass& pass = passes_.back();
    pass.nodes.insert(pass.nodes.end(), nodes.begin(), nodes.end());
    for (const NodeId id : nodes) {
      if (!is_sum(id)) continue;
      sum_numbers_.emplace(id, sum_count());
      pass.sums.push_back(id);
    }
  }
  for (Pass& pass : passes_) std::ranges::sort(pass.nodes);
}

std::vector<NodeId> EventProgram::InvariantOperands(std::span<const NodeId> nodes) const {
  std::vector<bool> seen(graph_.size());
  std::vector<NodeId> invariants;
  for (const NodeId id : nodes) {
    for (const NodeId operand : graph_[id].operands) {
      const Node& node = graph_[operand];
      if (node.stage != Stage::kInvariant || node.IsGiven() || seen[operand]) continue;
      seen[operand] = true;
      invariants.push_back(operand);
    }
  }
  return invariants;
}

std::vector<NodeId> EventProgram::Closure(std::span<const NodeId> wanted) const {
  std::vector<bool> needed(graph_.size());
  for (const NodeId id : wanted) needed[id] = true;
  std::vector<NodeId> nodes;
  for (NodeId id = graph_.size(); id-- > 0;) {
    if (!needed[id]) continue;
    nodes.push_back(id);
    for (const NodeId operand : graph_[id].operands) needed[operand] = true;
  }
  std::ranges::reverse(nodes);
  return nodes;
}

int64_t EventProgram::Cost(std::span<const NodeId> nodes) const {
  int64_t cost = 0;
  for (const NodeId id : nodes) cost += CostOf(graph_, graph_[id]);
  return cost;
}

}  // namespace kiln::event
