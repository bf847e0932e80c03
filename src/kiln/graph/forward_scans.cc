#include "kiln/graph/forward_scans.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "kiln/graph/analysis.h"
#include "kiln/graph/assembler.h"
#include "kiln/graph/expression.h"

namespace kiln {
namespace {

using ops::Value;

Value MoveAxis(Value x, int from, int to) {
  std::vector<int64_t> perm(x.rank());
  std::iota(perm.begin(), perm.end(), 0);
  perm.erase(perm.begin() + from);
  perm.insert(perm.begin() + to, from);
  return Permute(x, std::move(perm));
}

// The rows of one of the xs, in the order in which the scan takes them.
Value InStepOrder(const Attributes& scan, Value x) {
  x = MoveAxis(x, StepAxis(scan, x.rank()), 0);
  if (!scan.reverse) return x;
  return Flip(x.shape()[0] == scan.bound ? x : Slice(x, 0, 0, scan.bound), 0);
}

// A slot of `scan`, from that of its forward twin.
Value InPlace(const Attributes& scan, int64_t slot, Value forward) {
  if (slot >= scan.n_ys) return forward;
  return MoveAxis(scan.reverse ? Flip(forward, 0) : forward, 0, StepAxis(scan, forward.rank()));
}

}  // namespace

bool HasOnlyForwardScans(const Graph& graph) {
  return std::ranges::none_of(graph.nodes, [](const Node& node) {
    return node.op == Op::kScan && (node.attributes.axis != 0 || node.attributes.reverse);
  });
}

Graph WithForwardScans(Graph graph) {
  GraphAssembler assembler;
  assembler.symbols() = SymbolTable(graph.symbols, graph.definitions);
  std::vector<ValueId> ids;
  ids.reserve(graph.inputs.size() + graph.nodes.size());
  for (const Input& input : graph.inputs) ids.push_back(assembler.AddInput(input));
  std::map<ValueId, ValueId> twins;  // By scan.
  for (const Node& node : graph.nodes) {
    const Attributes& attributes = node.attributes;
    AttributeSpec spec = SpecOf(node);
    std::vector<ValueId> operands = node.operands;
    for (ValueId& operand : operands) operand = ids[operand];
    if (node.op == Op::kScan) {
      for (ValueId& x : std::span(operands).subspan(attributes.n_carries, attributes.n_xs)) {
        x = InStepOrder(attributes, {assembler, x}).id();
      }
      spec.axis.reset();
      spec.reverse.reset();
      const ValueId twin = twins[ids.size()] = assembler.AddNode(node.op, operands, spec);
      ids.push_back(InPlace(attributes, OwnSlot(attributes), {assembler, twin}).id());
    } else if (node.op == Op::kView) {
      const ValueId scan = node.operands[0];
      const Value view(assembler, assembler.AddNode(node.op, {twins.at(scan)}, spec));
      ids.push_back(InPlace(graph.NodeOf(scan).attributes, attributes.slot, view).id());
    } else {
      ids.push_back(assembler.AddNode(node.op, std::move(operands), spec));
    }
  }
  for (ValueId& output : graph.outputs) output = ids[output];
  assembler.AddDemands(graph.demands);
  Graph forward = std::move(assembler).Finish(graph.outputs);
  graph.nodes = std::move(forward.nodes);
  graph.demands = std::move(forward.demands);
  return graph;
}

}  // namespace kiln
