#include "kiln/graph/grad/saved_values.h"

#include <algorithm>
#include <map>
#include <vector>

#include "kiln/graph/analysis.h"

namespace kiln::grad {
namespace {

// A transformer's gate and hidden layer together can be this much wider than their input.
constexpr int64_t kMostGrowth = 12;

// As an output it would keep the forward pass from taking a softmax in running form.
bool SumsExponentials(const Graph& graph, const Node& fold) {
  return !graph.IsInput(fold.operands[0]) && graph.NodeOf(fold.operands[0]).op == Op::kExp;
}

bool IsCostly(const Graph& graph, const Node& node) {
  switch (node.op) {
    case Op::kMatMul:
    case Op::kGroupedMatMul:
    case Op::kScaledMatMul:
    case Op::kArgmax:
    case Op::kArgmin:
    case Op::kArgsort:
    case Op::kArgTopK:
      return true;
    case Op::kReduce:
    case Op::kMeanAll:
    case Op::kMeanDim:
      // The backward pass finds an extreme by comparing it with recomputed elements, which may be
      // rounded otherwise. A narrow statistic would lose the digits that its uses keep.
      return node.attributes.fold == FoldKind::kAdd && !IsNarrow(node.type.dtype) &&
             !SumsExponentials(graph, node);
    default:
      return false;
  }
}

// Whether the node's result is about as large as what the launch holds anyway.
bool IsAffordable(const Graph& graph, const Node& node) {
  const bool is_batched = node.op == Op::kMatMul && graph.TypeOf(node.operands[1]).shape.size() > 2;
  const Extent count = ElementCount(node.type.shape);
  const auto covers = [&](const TensorType& type) {
    return (ElementCount(type.shape) * (is_batched ? 1 : kMostGrowth) - count).IsNonNegative();
  };
  const auto output_covers = [&](ValueId output) { return covers(graph.TypeOf(output)); };
  return std::ranges::any_of(graph.inputs, covers, &Input::type) ||
         std::ranges::any_of(graph.outputs, output_covers);
}

// By node.
std::vector<bool> WorthSaving(const Graph& graph) {
  const std::vector<bool> in_body = BodyValues(graph);
  // Attention's scores are never stored, and an output that came from them might undo that.
  std::vector<bool> is_from_scores(graph.inputs.size());
  std::vector<bool> worth;
  for (const Node& node : graph.nodes) {
    const bool is_product = node.op == Op::kMatMul;
    const auto from_scores = [&](ValueId operand) -> bool { return is_from_scores[operand]; };
    const bool is_excluded =
        is_product ? !IsAffordable(graph, node) : std::ranges::any_of(node.operands, from_scores);
    // A fold is smaller than its operand, whatever the symbols are.
    const bool fits = node.op != Op::kArgsort || IsAffordable(graph, node);
    worth.push_back(IsCostly(graph, node) && !is_excluded && fits &&
                    !in_body[is_from_scores.size()]);
    is_from_scores.push_back(is_excluded);
  }
  return worth;
}

}  // namespace

void SaveCostlyValues(Graph& forward, Graph& backward) {
  const std::vector<bool> worth = WorthSaving(forward);
  const size_t first_node = backward.inputs.size();
  std::vector<bool> is_read(first_node + backward.nodes.size());
  for (const ValueId output : backward.outputs) is_read[output] = true;
  std::map<ValueId, ValueId> saved;  // To the input that stands for it.
  for (size_t i = backward.nodes.size(); i-- > 0;) {
    const Node& node = backward.nodes[i];
    if (!is_read[first_node + i] || node.op == Op::kReducedCount) continue;
    if (i < worth.size() && worth[i]) {
      saved.emplace(first_node + i, 0);
    } else {
      for (const ValueId operand : EssentialOperands(node)) is_read[operand] = true;
    }
  }

  for (auto& [value, input] : saved) {
    forward.outputs.push_back(value - first_node + forward.inputs.size());
    input = backward.inputs.size();
    backward.inputs.push_back({.type = backward.nodes[value - first_node].type});
  }
  const auto renumber = [&](ValueId& value) {
    if (const auto entry = saved.find(value); entry != saved.end()) {
      value = entry->second;
    } else if (value >= first_node) {
      value += saved.size();
    }
  };
  for (Node& node : backward.nodes) std::ranges::for_each(node.operands, renumber);
  std::ranges::for_each(backward.outputs, renumber);
}

}  // namespace kiln::grad
