#include "kiln/codegen/lower/graph_facts.h"

#include <algorithm>

#include "kiln/graph/analysis.h"

namespace kiln {
namespace {

// Ops that never round: their result is rounded only if their operands are.
bool OnlyMoves(Op op) {
  return (op >= Op::kTranspose && op <= Op::kGather) || op == Op::kWhere || op == Op::kMaskedFill ||
         op == Op::kMaximum || op == Op::kMinimum || op == Op::kFmax || op == Op::kFmin ||
         op == Op::kSort;
}

bool IsProduct(Op op) { return op == Op::kMul || op == Op::kMulScalar || op == Op::kSqr; }

const Node* NodeIf(const Graph& graph, ValueId value, Op op) {
  return !graph.IsInput(value) && graph.NodeOf(value).op == op ? &graph.NodeOf(value) : nullptr;
}

// The axes of `folded` that `value` folds by `kind` and then keeps with extent 1.
std::optional<AxisSet> MatchKeptFold(const Graph& graph, ValueId value, ValueId folded,
                                     FoldKind kind) {
  if (const Node* broadcast = NodeIf(graph, value, Op::kBroadcastTo))
    value = broadcast->operands[0];
  const Shape& shape = graph.TypeOf(value).shape;
  for (const Op op : {Op::kReshape, Op::kUnsqueeze}) {
    if (const Node* view = NodeIf(graph, value, op)) value = view->operands[0];
  }
  const Node* fold = NodeIf(graph, value, Op::kReduce);
  if (fold == nullptr || fold->operands[0] != folded || fold->attributes.fold != kind) {
    return std::nullopt;
  }
  Shape kept = graph.TypeOf(folded).shape;
  AxisSet axes = 0;
  for (const int axis : fold->attributes.axes) {
    kept[axis] = 1;
    axes |= AxisBit(axis);
  }
  return kept == shape ? std::optional(axes) : std::nullopt;
}

}  // namespace

GraphFacts::GraphFacts(const Graph& graph) {
  const size_t count = graph.inputs.size() + graph.nodes.size();
  uses.resize(count);
  last_use.resize(count);
  in_body = BodyValues(graph);
  rounded.resize(count);
  may_cancel.resize(count);
  for (const ValueId output : graph.outputs) ++uses[output];
  for (ValueId value = graph.inputs.size(); value < count; ++value) {
    const Node& node = graph.NodeOf(value);
    for (const ValueId operand : node.operands) {
      if (node.op == Op::kReducedCount) continue;
      ++uses[operand];
      last_use[operand] = value;
    }
    const auto cancels = [&](ValueId operand) -> bool { return may_cancel[operand]; };
    const bool passes_on = OnlyMoves(node.op) || node.op == Op::kCast || node.op == Op::kAbs;
    may_cancel[value] = IsProduct(node.op) || node.op == Op::kPowI || node.op == Op::kNeg ||
                        (passes_on && std::ranges::any_of(node.operands, cancels));
  }
  for (ValueId value = count; value-- > graph.inputs.size();) {
    const Node& node = graph.NodeOf(value);
    const bool passes_on = rounded[value] && OnlyMoves(node.op);
    if (passes_on) rounded[value] = false;
    if (!passes_on && node.op != Op::kMatMul) continue;
    for (const ValueId operand : node.operands) {
      if (IsNarrow(graph.TypeOf(operand).dtype)) rounded[operand] = true;
    }
  }
}

bool CanContract(const Graph& graph, const GraphFacts& facts, ValueId value, size_t product) {
  const Node& node = graph.NodeOf(value);
  if (node.op != Op::kAdd && node.op != Op::kSub && node.op != Op::kAddScalar) return false;
  const ValueId term = node.operands[product];
  if (graph.IsInput(term) || facts.uses[term] != 1 || !IsProduct(graph.NodeOf(term).op))
    return false;
  if (node.op == Op::kAddScalar) return true;
  const ValueId other = node.operands[1 - product];
  // Any variable may hold a product that was rounded elsewhere.
  if (node.op == Op::kSub) return NodeIf(graph, other, Op::kConst) != nullptr;
  // Each step of a recurrence waits for this sum, which would take twice as long.
  return !facts.may_cancel[other] || facts.in_body[value];
}

std::optional<Softmax> MatchSoftmax(const Graph& graph, ValueId value) {
  if (const Node* fused = NodeIf(graph, value, Op::kFused)) {
    if (fused->attributes.fused != FusedKind::kSoftmaxLastDim) return std::nullopt;
    return Softmax{fused->operands[0], AxisBit(fused->type.shape.size() - 1)};
  }
  const Node* quotient = NodeIf(graph, value, Op::kDiv);
  const Node* exp = quotient != nullptr ? NodeIf(graph, quotient->operands[0], Op::kExp) : nullptr;
  const Node* centred = exp != nullptr ? NodeIf(graph, exp->operands[0], Op::kSub) : nullptr;
  if (centred == nullptr) return std::nullopt;
  const ValueId x = centred->operands[0];
  const auto axes = MatchKeptFold(graph, centred->operands[1], x, FoldKind::kMax);
  if (!axes || graph.TypeOf(x) != quotient->type ||
      axes != MatchKeptFold(graph, quotient->operands[1], quotient->operands[0], FoldKind::kAdd)) {
    return std::nullopt;
  }
  return Softmax{x, *axes};
}

}  // namespace kiln
