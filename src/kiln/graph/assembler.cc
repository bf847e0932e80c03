#include "kiln/graph/assembler.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/graph/analysis.h"
#include "kiln/graph/node_checker.h"
#include "kiln/graph/size_limits.h"
#include "kiln/graph/symbol_uses.h"

namespace kiln {
namespace {

void DemandCount(const Shape& shape, LaunchDemands& demands) {
  const Extent count = ElementCount(shape);
  if (count.IsConstant()) return;
  demands.bounds.push_back({kMaxElements - count, "a tensor has 2^48 elements or more"});
}

// An unused node is never evaluated, so its size at launch is not demanded. If it were, nearly any
// unused node with a symbolic shape would change the hash.
void DemandCounts(Graph& graph) {
  for (const Input& input : graph.inputs) DemandCount(input.type.shape, graph.demands);
  const std::vector<bool> live = LiveValues(graph);
  for (ValueId value = graph.inputs.size(); value < live.size(); ++value) {
    const Node& node = graph.NodeOf(value);
    const auto has_shape = [&](ValueId operand) {
      return live[operand] && graph.TypeOf(operand).shape == node.type.shape;
    };
    if (live[value] && std::ranges::none_of(node.operands, has_shape)) {
      DemandCount(node.type.shape, graph.demands);
    }
  }
}

void DemandDefinitions(Graph& graph) {
  LaunchDemands& demands = graph.demands;
  for (const auto& [symbol, definition] : graph.definitions) {
    if (const auto* quotient = std::get_if<Quotient>(&definition)) {
      demands.bounds.push_back({quotient->dividend, "an extent divides a negative number"});
      demands.bounds.push_back({quotient->divisor - 1, "an extent's divisor is not positive"});
    } else {
      const auto slot = static_cast<uint32_t>(std::get<ScalarExtent>(definition).slot);
      demands.scalar_count = std::max(demands.scalar_count, slot + 1);
    }
  }
}

}  // namespace

ValueId GraphAssembler::AddInput(Input input) {
  const Shape& shape = input.type.shape;
  if (input.type.dtype == kBool) Invalid("no tensor has the dtype bool; a mask is u8");
  CheckShapeLimits(shape);
  if (!input.strides.empty() && input.strides.size() != shape.size()) {
    Invalid("{} strides are given for rank {}", input.strides.size(), shape.size());
  }
  for (const Extent& extent : shape) {
    if (extent.AsConstant().value_or(0) < 0) Invalid("{}: {}", kNegativeExtent, extent.constant());
    if (!extent.IsNonNegative()) demands_.bounds.push_back({extent, kNegativeExtent});
  }
  const ValueId value = values_.size();
  values_.push_back({.node = {.type = std::move(input.type)}, .strides = std::move(input.strides)});
  try {
    if (!input.name.empty()) SetName(value, input.name);
  } catch (const Error&) {
    values_.pop_back();
    throw;
  }
  return value;
}

ValueId GraphAssembler::AddNode(Op op, std::vector<ValueId> operands, const AttributeSpec& spec) {
  if (node_count_ == kMaxNodes) Invalid("the graph has more than {} nodes", kMaxNodes);
  Node node{.op = op, .operands = std::move(operands)};
  std::vector<const Node*> operand_nodes;
  operand_nodes.reserve(node.operands.size());
  bool in_body = op == Op::kScanPlaceholder;
  for (const ValueId operand : node.operands) {
    operand_nodes.push_back(&Checked(operand).node);
    in_body |= op != Op::kScan && values_[operand].in_body;
  }
  auto bounds = NodeChecker(node, spec, operand_nodes, symbols_).Check();
  if (op == Op::kScan) CheckScanBody(node);
  if (op == Op::kView) node.type = ViewType(node);

  std::ranges::move(bounds, std::back_inserter(demands_.bounds));
  if (op == Op::kRuntimeScalar) {
    const auto slot = static_cast<uint32_t>(node.attributes.slot);
    demands_.scalar_count = std::max(demands_.scalar_count, slot + 1);
    if (IsInteger(node.type.dtype)) demands_.integer_scalars.push_back({slot, node.type.dtype});
  }
  ++node_count_;
  values_.push_back({.node = std::move(node), .in_body = in_body});
  return values_.size() - 1;
}

void GraphAssembler::SetName(ValueId value, const std::string& name) {
  CheckName(name);
  if (!names_.try_emplace(name, value).second) Invalid("the name {} is used twice", Quote(name));
  values_[value].node.name = name;
}

ValueId GraphAssembler::Named(ValueId value, const std::string& name) {
  if (!At(value).name.empty())
    value = AddNode(Op::kReshape, {value}, {.shape = TypeOf(value).shape});
  SetName(value, name);
  return value;
}

void GraphAssembler::AddDemands(const LaunchDemands& demands) {
  if (demands.scalar_count > kMaxScalars) Invalid("there are more than {} scalars", kMaxScalars);
  demands_.scalar_count = std::max(demands_.scalar_count, demands.scalar_count);
  for (const auto& scalar : demands.integer_scalars) {
    if (scalar.slot >= demands_.scalar_count || !IsInteger(scalar.dtype)) {
      Invalid("scalar {} cannot be demanded as {}", scalar.slot, NameOf(scalar.dtype));
    }
    demands_.integer_scalars.push_back(scalar);
  }
  for (const auto& bound : demands.bounds) {
    if (bound.non_negative.AsConstant().value_or(0) < 0) Invalid("{}", bound.reason);
    demands_.bounds.push_back(bound);
  }
}

std::optional<ValueId> GraphAssembler::Find(const std::string& name) const {
  const auto entry = names_.find(name);
  return entry == names_.end() ? std::nullopt : std::optional(entry->second);
}

Graph GraphAssembler::Finish(const std::vector<ValueId>& outputs) && {
  if (outputs.empty()) Invalid("the graph has no outputs");
  for (const ValueId output : outputs) {
    if (Checked(output).in_body) {
      Invalid("the output {} is in a scan's body; emit it as the scan's y", Show(output));
    }
  }

  Graph graph{.symbols = symbols_.names(),
              .demands = std::move(demands_),
              .definitions = symbols_.definitions(),
              .hints = symbols_.hints()};
  graph.nodes.reserve(node_count_);
  const size_t input_count = values_.size() - node_count_;
  std::vector<ValueId> ids;
  ids.reserve(values_.size());
  for (auto& [node, strides, in_body, walked_by] : values_) {
    ids.push_back(strides ? graph.inputs.size() : input_count + graph.nodes.size());
    if (node.name.empty()) {
      node.name = (strides ? "in" : "v") + std::to_string(ids.back());
      while (names_.contains(node.name)) node.name += '_';
    }
    for (ValueId& operand : node.operands) operand = ids[operand];
    if (strides) {
      graph.inputs.push_back({std::move(node.name), std::move(node.type), std::move(*strides)});
    } else {
      graph.nodes.push_back(std::move(node));
    }
  }
  for (const ValueId output : outputs) graph.outputs.push_back(ids[output]);
  CheckSymbolsAreBound(graph);
  DemandDefinitions(graph);
  if (!graph.symbols.empty()) DemandCounts(graph);
  Normalize(graph.demands);
  return graph;
}

const GraphAssembler::Value& GraphAssembler::Checked(ValueId value) const {
  if (value >= values_.size()) Invalid("value {} is not an input or an earlier node", value);
  return values_[value];
}

void GraphAssembler::CheckScanBody(const Node& scan) {
  const ScanOperands operands(scan);
  for (const ValueId outer :
       std::span(scan.operands).first(scan.operands.size() - operands.results.size())) {
    if (values_[outer].in_body) {
      Invalid("{} is in a scan's body, so it cannot be init, one of the xs or a const",
              Show(outer));
    }
  }
  ++walks_;
  std::vector<ValueId> pending(operands.results.begin(), operands.results.end());
  while (!pending.empty()) {
    const ValueId id = pending.back();
    pending.pop_back();
    if (++body_work_ > kMaxBodyWork) Invalid("the scans' bodies are too large, taken together");
    Value& value = values_[id];
    if (!value.in_body || std::exchange(value.walked_by, walks_) == walks_) continue;
    if (value.Is(Op::kScanPlaceholder)) CheckPlaceholder(id, scan);
    pending.insert(pending.end(), value.node.operands.begin(), value.node.operands.end());
  }
}

void GraphAssembler::CheckPlaceholder(ValueId placeholder, const Node& scan) const {
  const ScanOperands operands(scan);
  const Attributes& attributes = At(placeholder).attributes;
  const bool is_carry = attributes.role == ScanRole::kCarry;
  const std::span<const ValueId> sources = is_carry ? operands.inits : operands.xs;
  if (attributes.index >= std::ssize(sources)) {
    Invalid("the placeholder {} has index {}, but {} is {}", Show(placeholder), attributes.index,
            is_carry ? "n_carries" : "n_xs", sources.size());
  }
  TensorType wanted = TypeOf(sources[attributes.index]);
  if (!is_carry) wanted.shape = RowOf(scan.attributes, std::move(wanted.shape));
  if (TypeOf(placeholder) != wanted) {
    Invalid("the {} placeholder {} must be {} {}", WordOf(attributes.role), Show(placeholder),
            NameOf(wanted.dtype), ToString(wanted.shape, symbols_.names()));
  }
}

TensorType GraphAssembler::ViewType(const Node& view) const {
  const Value& scan = values_[view.operands[0]];
  if (!scan.Is(Op::kScan)) Invalid("its operand, {}, is not a scan", Show(view.operands[0]));
  const ScanOperands operands(scan.node);
  const size_t slot = view.attributes.slot;
  const size_t slots = operands.ys.size() + operands.inits.size();
  if (slot >= slots) Invalid("slot is {}, but must be at most {}", slot, slots - 1);
  if (slot >= operands.ys.size()) return TypeOf(operands.inits[slot - operands.ys.size()]);
  TensorType type = TypeOf(operands.ys[slot]);
  type.shape = Stacked(scan.node.attributes, std::move(type.shape));
  CheckShapeLimits(type.shape);
  return type;
}

std::string GraphAssembler::Show(ValueId value) const {
  const std::string& name = At(value).name;
  return name.empty() ? Format("value {}", value) : Quote(name);
}

GraphAssembler Reassemble(const Graph& graph) {
  GraphAssembler assembler;
  assembler.symbols() = SymbolTable(graph.symbols, graph.definitions, graph.hints);
  for (const Input& input : graph.inputs) assembler.AddInput(input);
  for (const Node& node : graph.nodes) {
    const ValueId value = assembler.AddNode(node.op, node.operands, SpecOf(node));
    if (!node.name.empty()) assembler.SetName(value, node.name);
  }
  return assembler;
}

}  // namespace kiln
