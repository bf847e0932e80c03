#include "kiln/codegen/lower/graph_lowering.h"

#include <algorithm>
#include <set>
#include <utility>

#include "kiln/codegen/lower/indexing.h"

namespace kiln {
namespace {

// These caps keep every term small, whatever the graph: forty rounds of x + roll(x) are not 2^40
// loads.
constexpr int kLargestInlinedCost = 400;
constexpr int kLargestRecomputedCost = 40;
constexpr size_t kMostRecomputedLoads = 6;
// A use this many nodes later is likely in another kernel, which would repeat every load.
constexpr ValueId kDistantUse = 64;

void RemoveUnusedStages(const Terms& terms, const PlanBuilder& plan,
                        std::vector<Section>& sections) {
  std::set<BufferId> read;
  const auto is_used = [&](const Stage& stage) {
    return std::ranges::any_of(stage.Writes(), [&](const Store& store) {
      return plan.IsOutput(store.buffer) || read.contains(store.buffer);
    });
  };
  for (auto section = sections.rbegin(); section != sections.rend(); ++section) {
    // In a loop, a late stage may feed an early one.
    size_t known = 0;
    do {
      known = read.size();
      for (auto stage = section->stages.rbegin(); stage != section->stages.rend(); ++stage) {
        if (!is_used(*stage)) continue;
        for (const BufferId buffer : Reads(terms, *stage)) read.insert(buffer);
      }
    } while (section->repeats && read.size() != known);
    std::erase_if(section->stages, std::not_fn(is_used));
  }
}

}  // namespace

GraphLowering::GraphLowering(const Graph& graph, Terms& terms, PlanBuilder& plan)
    : graph(graph), facts(graph), lowering(terms, plan), tensors(facts.uses.size()) {}

std::vector<Section> GraphLowering::Run() {
  PlanBuilder& plan = lowering.plan;
  for (ValueId value = 0; value < graph.inputs.size(); ++value) {
    const Input& input = graph.inputs[value];
    tensors[value] =
        lowering.Read(plan.AddInput(input.type, input.strides), input.type, input.strides);
  }
  for (ValueId value = graph.inputs.size(); value < tensors.size(); ++value) {
    if (!facts.in_body[value]) Lower(value);
  }
  for (const ValueId value : graph.outputs) {
    const TensorType& type = graph.TypeOf(value);
    lowering.origin = value;
    lowering.Write(tensors[value], plan.AddOutput(type), type.dtype);
  }
  RemoveUnusedStages(lowering.terms, plan, lowering.sections);
  return std::move(lowering.sections);
}

void GraphLowering::Lower(ValueId value, bool eagerly_inline) {
  lowering.origin = value;
  Tensor& tensor = tensors[value];
  tensor = LowerNode(value);
  if (facts.rounded[value]) {
    tensor.parts = {lowering.Round(tensor.term(), graph.TypeOf(value).dtype)};
  }
  if (IsWorthStoring(value, eagerly_inline)) tensor = lowering.Materialize(tensor);
}

bool GraphLowering::IsWorthStoring(ValueId value, bool eagerly_inline) const {
  const Terms& terms = lowering.terms;
  const std::vector<TermId>& parts = tensors[value].parts;
  if (terms.Cost(parts) > kLargestInlinedCost) return true;
  if (eagerly_inline || facts.uses[value] < 2) return false;
  const AxisSet axes = lowering.AxesOf(parts);
  const size_t loads = std::ranges::count(terms.Find(parts, TermKind::kLoad), axes,
                                          [&](TermId load) { return terms.AxesOf(load); });
  const size_t most_loads = facts.last_use[value] > value + kDistantUse ? 1 : kMostRecomputedLoads;
  return loads > most_loads || terms.Cost(parts, axes) > kLargestRecomputedCost;
}

Tensor GraphLowering::LowerNode(ValueId value) {
  const Node& node = graph.NodeOf(value);
  if (node.op == Op::kScan) {
    scan_slots_[value] = LowerRecurrence(*this, value);
    lowering.origin = value;
    return scan_slots_[value][node.attributes.emit == ScanEmit::kAll ? 0 : 1];
  }
  if (node.op == Op::kView) return scan_slots_.at(node.operands[0])[node.attributes.slot];
  if (ElementCount(node.type.shape) == 0) return lowering.Fill(node.type, int64_t{0});
  if (const std::optional<Softmax> softmax = MatchSoftmax(graph, value)) {
    return LowerSoftmax(lowering, tensors[softmax->x], softmax->axes);
  }

  std::vector<Tensor> operands;
  operands.reserve(node.operands.size());
  for (const ValueId operand : node.operands) operands.push_back(tensors[operand]);
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!CanContract(graph, facts, value, i)) continue;
    if (auto fused = ContractProduct(lowering, node, operands, i)) return *std::move(fused);
  }
  if (IsElementwise(node.op)) return LowerElementwise(lowering, node, operands);
  if (node.op == Op::kMatMul) return LowerMatMul(*this, value);
  if (node.op == Op::kSort || node.op == Op::kArgsort)
    return LowerSort(lowering, node, operands[0]);
  if (node.op <= Op::kFused) return LowerReduction(lowering, node, operands);
  if (node.op <= Op::kUnfold) return LowerLayout(lowering, node, operands);
  if (node.op <= Op::kGather) return LowerIndexedRead(lowering, node, operands);
  if (node.op <= Op::kScatter) return LowerScatter(lowering, node, operands);
  return LowerSource(lowering, node, operands);
}

}  // namespace kiln
