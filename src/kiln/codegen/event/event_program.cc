#include "kiln/codegen/event/event_program.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "kiln/base/format.h"
#include "kiln/codegen/event/adjoint.h"
#include "kiln/codegen/event/expansion.h"
#include "kiln/codegen/event/sums.h"
#include "kiln/codegen/ir/math.h"

namespace kiln::event {
namespace {

// Independent computations share a pass while they have no more sums than this between them.
constexpr size_t kSumsInSharedPass = 12;

// Turns outputs and faults into effects.
class OutputLowering {
 public:
  OutputLowering(const EventKernel& kernel, ExprGraph& graph, std::vector<std::string>& faults)
      : kernel_(kernel), graph_(graph), faults_(faults), values_(kernel, graph) {}

  std::vector<NodeId> Lower() {
    faults_.emplace_back("a Solve met a singular matrix: at some event, its best pivot is 0");
    for (const auto& [value, solve] : values_.solves()) FaultIf(solve.singular());
    first_derived_ = graph_.size();
    for (output_ = 0; output_ < kernel_.outputs.size(); ++output_) {
      const EventOutput& output = kernel_.outputs[output_];
      if (output.reduce != EventReduce::kNone) {
        LowerSum(output);
      } else if (!output.gradient.empty()) {
        LowerEventGradient(output);
      } else {
        LowerEventValue(output.value);
      }
    }
    return effects_;
  }

 private:
  // Raises the latest message.
  void FaultIf(Expr condition) {
    effects_.push_back(Apply(NodeOp::kFaultIf, {condition}, faults_.size() - 1).id());
  }

  void Store(Stage stage, uint32_t element, const Complex& value, bool is_complex) {
    Node node{NodeOp::kStore, value.re->dtype, {value.re.id()}, output_, element, 0, stage};
    if (is_complex) node.operands.push_back(value.im.id());
    effects_.push_back(graph_.Add(std::move(node)).id());
  }

  void LowerEventValue(ValueId value) {
    const ValueKind& kind = kernel_.kinds[value];
    if (kind.IsScalar() || !kind.IsComplex()) {
      return Store(Stage::kEvent, 0, values_.Scalar(value), kind.IsComplex());
    }
    const Expr array = values_.Array(value);
    if (kind.size() > kUnrollLimit) {
      const Node store{NodeOp::kStoreArray, array->dtype, {array.id()}, output_, 0, 0,
                       Stage::kEvent};
      return effects_.push_back(graph_.Add(store).id());
    }
    const std::vector<Complex> elements = Elements(array);
    for (uint32_t i = 0; i < elements.size(); ++i) Store(Stage::kEvent, i, elements[i], true);
  }

  void LowerEventGradient(const EventOutput& output) {
    const Expr zero = graph_.Constant(kernel_.precision, 0);
    const Expr one = zero.Constant(1);
    const bool is_complex = kernel_.kinds[output.value].IsComplex();
    const std::vector<Expr> re = Gradient(values_, output.value, {one, zero}, output.gradient);
    const std::vector<Expr> im = Gradient(values_, output.value, {zero, one}, output.gradient);
    for (uint32_t i = 0; i < re.size(); ++i) Store(Stage::kEvent, i, {re[i], im[i]}, is_complex);
  }

  void LowerSum(const EventOutput& output) {
    const Expr value = values_.Scalar(output.value).re;
    if (output.reduce != EventReduce::kSum) {
      faults_.push_back(
          Format("output {} ({}) needs a positive value, but at some event it is zero, "
                 "negative or NaN",
                 output_, kEventReduceNames[static_cast<size_t>(output.reduce)]));
      FaultIf(Apply(NodeOp::kNot, {Compare(Op::kLt, value.Constant(0), value)}));
    }
    const bool is_nll = output.reduce == EventReduce::kNll;
    Expr weight = output.weights ? InputElement(graph_, kF64, *output.weights).re : Expr();
    if (output.gradient.empty()) {
      const Expr term = is_nll ? -Function(Op::kLog, value) : value;
      return Store(Stage::kTotal, 0, {SumOverEvents(term, weight)}, false);
    }
    Expr seed = is_nll ? -(value.Constant(1) / value) : value.Constant(1);
    if (weight && kernel_.precision == kF64) seed = seed * std::exchange(weight, Expr());
    const std::vector<Expr> terms =
        Gradient(values_, output.value, Complex::FromReal(seed), output.gradient);
    const std::vector<Expr> sums = SumOverEvents(terms, weight, first_derived_);
    for (uint32_t i = 0; i < sums.size(); ++i) Store(Stage::kTotal, i, {sums[i]}, false);
  }

  const EventKernel& kernel_;
  ExprGraph& graph_;
  std::vector<std::string>& faults_;
  Expansion values_;
  NodeId first_derived_ = 0;
  size_t output_ = 0;
  std::vector<NodeId> effects_;
};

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
  for (const NodeId id : Closure(OutputLowering(kernel, graph_, faults_).Lower())) {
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
