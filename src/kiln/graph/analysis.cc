#include "kiln/graph/analysis.h"

#include <algorithm>
#include <tuple>

namespace kiln {

ScanOperands::ScanOperands(const Node& scan) {
  const std::span<const ValueId> all = scan.operands;
  const Attributes& counts = scan.attributes;
  inits = all.first(counts.n_carries);
  xs = all.subspan(counts.n_carries, counts.n_xs);
  results = all.last(counts.n_carries + counts.n_ys + (counts.early_exit ? 1 : 0));
  consts = {xs.end(), results.begin()};
  nexts = results.first(counts.n_carries);
  ys = results.subspan(counts.n_carries, counts.n_ys);
  if (counts.early_exit) stop = results.back();
}

Shape Stacked(const Extent& count, Shape row) {
  row.insert(row.begin(), count);
  return row;
}

Shape Stacked(const Attributes& scan, Shape row) {
  row.insert(row.begin() + StepAxis(scan, row.size() + 1), scan.bound);
  return row;
}

Shape RowOf(const Attributes& scan, Shape stack) {
  stack.erase(stack.begin() + StepAxis(scan, stack.size()));
  return stack;
}

std::vector<ValueId> EssentialOperands(const Node& node) {
  std::vector<ValueId> operands = node.operands;
  if (node.op == Op::kScan) {
    const ScanOperands scan(node);
    const auto results = operands.end() - std::ssize(scan.results);
    operands.erase(results - std::ssize(scan.consts), results);
  }
  return operands;
}

std::vector<bool> LiveValues(const Graph& graph) {
  std::vector<bool> live(graph.inputs.size() + graph.nodes.size());
  for (const ValueId output : graph.outputs) live[output] = true;
  for (ValueId value = live.size(); value-- > graph.inputs.size();) {
    if (!live[value]) continue;
    for (const ValueId operand : EssentialOperands(graph.NodeOf(value))) live[operand] = true;
  }
  return live;
}

std::vector<bool> BodyValues(const Graph& graph) {
  std::vector<bool> body(graph.inputs.size());
  for (const Node& node : graph.nodes) {
    const bool reads_body =
        std::ranges::any_of(node.operands, [&](ValueId operand) -> bool { return body[operand]; });
    body.push_back(node.op == Op::kScanPlaceholder || (reads_body && node.op != Op::kScan));
  }
  return body;
}

void Normalize(LaunchDemands& demands) {
  using Bound = LaunchDemands::Bound;
  auto& bounds = demands.bounds;
  std::erase_if(bounds, [](const Bound& bound) { return bound.non_negative.IsNonNegative(); });
  // An extent orders by its constant first, so the tightest of like bounds comes to the front.
  std::ranges::sort(bounds, {}, [](const Bound& bound) {
    return std::tie(bound.non_negative.terms(), bound.non_negative, bound.reason);
  });
  const auto implied = std::ranges::unique(bounds, [](const Bound& a, const Bound& b) {
    return a.non_negative.terms() == b.non_negative.terms();
  });
  bounds.erase(implied.begin(), implied.end());

  auto& scalars = demands.integer_scalars;
  const auto key = [](const auto& scalar) { return std::pair(scalar.slot, scalar.dtype); };
  std::ranges::sort(scalars, {}, key);
  scalars.erase(std::ranges::unique(scalars, {}, key).begin(), scalars.end());
}

}  // namespace kiln
