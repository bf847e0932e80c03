#include "kiln/codegen/lower/graph_lowering.h"

#include <algorithm>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/codegen/choose/storing.h"
#include "kiln/codegen/lower/family.h"
#include "kiln/codegen/lower/indexing.h"
#include "kiln/codegen/memory_order.h"
#include "kiln/graph/analysis.h"

namespace kiln {
namespace {

// As for images with channels last, which whatever uses the value likely reads in that order too.
bool AreAllLoadsTurned(const Terms& terms, const Shape& shape, std::span<const TermId> values) {
  if (TurnedLoads(terms, shape, values).empty()) return false;
  const int innermost = MemoryOrder(terms, shape, values)[0];
  return std::ranges::all_of(FullLoads(terms, shape, values), [&](TermId load) {
    return StrideAlong(terms, terms[load].index, innermost) == 1;
  });
}

// Whether a complex result's parts each follow from that part of the operands alone, by a stage
// that takes only reals.
bool TreatsPartsApart(const Node& node) {
  const Family family = FamilyOf(node.op);
  const bool multiplies =
      node.attributes.fold == FoldKind::kMul || node.attributes.scan == ScanKind::kCumprod;
  return IsComplex(node.type.dtype) &&
         (family == Family::kScatter || (family == Family::kReduction && !multiplies));
}

// Whether each tensor follows from an earlier kernel's result, so that this kernel can store it.
bool FollowKernels(const Lowering& lowering, Operands tensors) {
  const auto is_input = [&](BufferId buffer) { return lowering.plan.IsInput(buffer); };
  return std::ranges::none_of(tensors, [&](const Tensor& x) {
    return std::ranges::all_of(Reads(lowering.terms, {.values = x.parts}), is_input);
  });
}

// Attention can skip tiles only under a mask that cannot fault, so its lines are checked first.
void StoreCheckedLines(Lowering& lowering, Tensor& mask) {
  Terms& terms = lowering.terms;
  Substitution stored;
  terms.Walk(mask.parts, [&](TermId id) {
    const bool is_line = terms.AxesOf(id) != terms.AxesOf(mask.term());
    if (terms[id].kind != TermKind::kCheck || !is_line) return true;
    stored.terms[id] = id;
    return false;
  });
  for (auto& [check, load] : stored.terms)
    load = lowering.Materialize({mask.shape, {check}}).term();
  mask.parts = {Rewriter(terms, std::move(stored))(mask.term())};
}

Tensor LowerEachPart(Lowering& lowering, const Node& node, Operands operands) {
  const auto lower = FamilyOf(node.op) == Family::kScatter ? LowerScatter : LowerReduction;
  Tensor result{node.type.shape};
  for (const bool is_real : {true, false}) {
    std::vector<Tensor> parts;
    for (const Tensor& x : operands)
      parts.push_back({x.shape, {is_real ? x.term() : x.parts.back()}});
    result.parts.push_back(lower(lowering, node, parts).term());
  }
  return result;
}

}  // namespace

GraphLowering::GraphLowering(const Graph& graph, Terms& terms, PlanBuilder& plan)
    : graph(graph), facts(graph), lowering(terms, plan), tensors(facts.uses.size()) {}

std::vector<Section> GraphLowering::Run() {
  PlanBuilder& plan = lowering.plan;
  for (ValueId value = 0; value < graph.inputs.size(); ++value) {
    const Input& input = graph.inputs[value];
    tensors[value] =
        lowering.Read(plan.InputAt(value, input.type, input.strides), input.type, input.strides);
  }
  for (ValueId value = graph.inputs.size(); value < tensors.size(); ++value) {
    if (!facts.in_body[value]) Lower(value);
  }
  for (size_t position = 0; position < graph.outputs.size(); ++position) {
    const ValueId value = graph.outputs[position];
    const TensorType& type = graph.TypeOf(value);
    lowering.origin = value;
    lowering.Write(tensors[value], plan.OutputAt(position, type), type.dtype);
  }
  return std::move(lowering.sections);
}

void GraphLowering::Lower(ValueId value, bool eagerly_inline) {
  lowering.origin = value;
  Tensor& tensor = tensors[value];
  tensor = LowerNode(value);
  if (facts.rounded[value]) {
    tensor.parts = {lowering.Round(tensor.term(), graph.TypeOf(value).dtype)};
  }
  if (IsComputedMask(lowering.terms, tensor.term())) StoreCheckedLines(lowering, tensor);
  if (IsTooLargeToInline(lowering.terms, tensor.parts) ||
      (!eagerly_inline && IsWorthStoring(lowering.terms, tensor.parts, facts.uses[value]))) {
    const bool is_turned = AreAllLoadsTurned(lowering.terms, tensor.shape, tensor.parts);
    tensor = is_turned ? lowering.MaterializeAsRead(tensor) : lowering.Materialize(tensor);
  }
}

Tensor GraphLowering::LowerScanOrView(ValueId value) {
  const Node& node = graph.NodeOf(value);
  if (node.op == Op::kView) return scan_slots_.at(node.operands[0])[node.attributes.slot];
  scan_slots_[value] = LowerRecurrence(*this, value);
  lowering.origin = value;
  return scan_slots_[value][OwnSlot(node.attributes)];
}

Tensor GraphLowering::LowerNode(ValueId value) {
  const Node& node = graph.NodeOf(value);
  const Family family = FamilyOf(node.op);
  // A scan with no rows still has a last carry.
  if (family != Family::kRecurrence && ElementCount(node.type.shape) == 0) {
    return lowering.Fill(node.type, int64_t{0});
  }
  std::vector<Tensor> operands;
  operands.reserve(node.operands.size());
  for (const ValueId operand : node.operands) operands.push_back(tensors[operand]);
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!CanContract(graph, facts, value, i)) continue;
    if (auto fused = ContractProduct(lowering, node, operands, i)) return *std::move(fused);
  }
  if (TreatsPartsApart(node)) return LowerEachPart(lowering, node, operands);
  switch (family) {
    case Family::kElementwise:
      return LowerElementwise(lowering, node, operands);
    case Family::kSource:
      return LowerSource(lowering, node, operands);
    case Family::kLayout:
      if (node.op == Op::kConcat && facts.multiplied[value] && FollowKernels(lowering, operands)) {
        return CopyPieces(lowering, operands, node.type, node.attributes.axis);
      }
      return LowerLayout(lowering, node, operands);
    case Family::kIndexedRead:
      return LowerIndexedRead(lowering, node, operands);
    case Family::kScatter:
      return LowerScatter(lowering, node, operands);
    case Family::kReduction:
      return LowerReduction(lowering, node, operands);
    case Family::kSort:
      return LowerSort(lowering, node, operands[0]);
    case Family::kMatMul:
      return LowerMatMul(*this, value);
    case Family::kRecurrence:
      return LowerScanOrView(value);
  }
  Bug("unknown family of ops");
}

}  // namespace kiln
