#include "kiln/codegen/kernel_names.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <string_view>
#include <utility>

#include "kiln/codegen/ir/math.h"

namespace kiln {
namespace {

constexpr size_t kMostWords = 4;

std::string_view WordFor(const Node& node) {
  constexpr auto kFolds =
      std::to_array<std::string_view>({"sum", "prod", "min", "max", "all", "any", "parity"});
  constexpr auto kScans =
      std::to_array<std::string_view>({"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"});
  if (node.op == Op::kReduce) return kFolds[static_cast<size_t>(node.attributes.fold)];
  if (node.op == Op::kPrefixScan) return kScans[static_cast<size_t>(node.attributes.scan)];
  if (node.op != Op::kFused) return NameOf(node.op);
  return node.attributes.fused == FusedKind::kSoftmaxLastDim ? "softmax" : "softmax_backward";
}

int Importance(Op op) {
  constexpr std::array kSilent = {
      Op::kConst,       Op::kCast, Op::kReshape,         Op::kUnsqueeze,   Op::kSqueeze,
      Op::kBroadcastTo, Op::kView, Op::kScanPlaceholder, Op::kReducedCount};
  if (std::ranges::count(kSilent, op) > 0) return 0;
  return IsElementwise(op) ? ir::ElementwiseCost(op) : INT32_MAX;
}

// The most important ops, in the graph's order.
std::string NameOf(const Graph& graph, std::span<const ValueId> values) {
  std::set<std::string_view> seen;
  std::vector<const Node*> nodes;
  for (const ValueId value : values) {
    const Node& node = graph.NodeOf(value);
    if (Importance(node.op) > 0 && seen.insert(WordFor(node)).second) nodes.push_back(&node);
  }
  std::ranges::stable_sort(nodes, std::greater(),
                           [](const Node* node) { return Importance(node->op); });
  nodes.resize(std::min(nodes.size(), kMostWords));
  std::ranges::sort(nodes);
  std::string name;
  for (const Node* node : nodes) name += (name.empty() ? "" : "_") + std::string(WordFor(*node));
  return name.empty() ? "copy" : name;
}

}  // namespace

// A kernel knows the nodes that it stores. The nodes inlined in them go to the first to use them,
// and to the other cases and parts of the same work.
void NameKernels(const Graph& graph, std::vector<KernelSummary>& summaries) {
  std::vector<bool> taken(graph.inputs.size() + graph.nodes.size());
  std::map<ValueId, std::vector<ValueId>> inlined;
  for (KernelSummary& summary : summaries) {
    std::set<ValueId> stored(summary.nodes.begin(), summary.nodes.end());
    std::set<ValueId> all;
    for (const ValueId root : stored) {
      const auto [entry, is_new] = inlined.try_emplace(root);
      std::vector<ValueId> pending(is_new ? 1 : 0, root);
      while (!pending.empty()) {
        const ValueId value = pending.back();
        pending.pop_back();
        if (graph.IsInput(value) || taken[value]) continue;
        taken[value] = true;
        entry->second.push_back(value);
        std::ranges::copy(graph.NodeOf(value).operands, std::back_inserter(pending));
      }
      all.insert(entry->second.begin(), entry->second.end());
    }
    summary.nodes.assign(all.begin(), all.end());
    summary.name = NameOf(graph, summary.nodes);
  }
}

}  // namespace kiln
