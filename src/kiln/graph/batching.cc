#include "kiln/graph/batching.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/graph/analysis.h"
#include "kiln/graph/assembler.h"
#include "kiln/graph/canonical.h"
#include "kiln/graph/expression.h"
#include "kiln/graph/size_limits.h"

namespace kiln {
namespace {

using ops::Value;

struct Entry {
  Value value;
  bool is_batched;  // Then the value has the batch as its first axis.
};

// The same attributes, for operands with one more axis in front.
AttributeSpec Shifted(AttributeSpec spec, const Extent& batch) {
  if (spec.axis) ++*spec.axis;
  for (auto* list : {&spec.axes, &spec.perm}) {
    if (*list) std::ranges::for_each(**list, [](int64_t& axis) { ++axis; });
  }
  if (spec.perm) spec.perm->insert(spec.perm->begin(), 0);
  if (spec.pads) spec.pads->insert(spec.pads->begin(), {0, 0});
  if (spec.shape) spec.shape = Stacked(batch, *spec.shape);
  return spec;
}

class Batcher {
 public:
  explicit Batcher(Extent batch) : batch_(std::move(batch)) {}

  Value Stretched(const Entry& entry) const {
    if (entry.is_batched) return entry.value;
    return BroadcastTo(entry.value, Stacked(batch_, entry.value.shape()));
  }

  // For a node of a canonical graph, some of whose operands are batched.
  Entry Apply(const Node& node, const std::vector<Entry>& operands) const {
    using enum Op;
    const AttributeSpec spec = Shifted(SpecOf(node), batch_);
    if (node.op == kReducedCount) return {ops::Apply(node.op, {operands[0].value}, spec), false};
    if (node.op == kMeanAll) {
      const Value x = operands[0].value;
      const Value rows = Reshape(x, {batch_, ElementCount(std::span(x.shape()).subspan(1))});
      return {ops::Apply(kMeanDim, {rows}, {.axis = 1}), true};
    }
    if (node.op == kIndexSelect) return {Select(node, operands[0], operands[1]), true};
    if (node.op == kIndexAdd) return {AddSlices(node, operands), true};

    const bool broadcasts = IsElementwise(node.op) || node.op == kMatMul || node.op == kBroadcastTo;
    std::vector<Value> values;
    for (const Entry& operand : operands) {
      const bool is_source = (node.op == kScatter || node.op == kScatterAdd) && values.size() == 2;
      const bool gives_shape = node.op == kMaskedFill && values.empty();
      const bool aligns = (broadcasts || is_source) && !gives_shape;
      values.push_back(aligns ? Aligned(operand, node.type.shape.size()) : Stretched(operand));
    }
    return {ops::Apply(node.op, values, spec), true};
  }

 private:
  // Keeps the batch in front of the axes that broadcasting adds.
  static Value Aligned(const Entry& entry, size_t rank) {
    Value value = entry.value;
    while (entry.is_batched && std::cmp_less_equal(value.rank(), rank)) value = Unsqueeze(value, 1);
    return value;
  }

  // Each entry's indices, flattened and laid along one axis of `shape`.
  Value Spread(Value index, Shape shape, int axis) const {
    Shape line(shape.size(), 1);
    line[0] = batch_;
    line[axis] = shape[axis] = ElementCount(std::span(index.shape()).subspan(1));
    return BroadcastTo(Reshape(index, line), shape);
  }

  Value Select(const Node& node, const Entry& x, const Entry& index) const {
    const int axis = node.attributes.axis;
    const OutOfBounds oob = node.attributes.oob;
    if (!index.is_batched) return IndexSelect(x.value, index.value, axis + 1, oob);
    if (x.is_batched) {
      const Value spread = Spread(index.value, x.value.shape(), axis + 1);
      return Reshape(Gather(x.value, spread, axis + 1, oob), Stacked(batch_, node.type.shape));
    }
    const Value selected = IndexSelect(x.value, index.value, axis, oob);
    std::vector<int64_t> batch_first(selected.rank());
    std::iota(batch_first.begin(), batch_first.end(), 0);
    std::rotate(batch_first.begin(), batch_first.begin() + axis, batch_first.begin() + axis + 1);
    return Permute(selected, batch_first);
  }

  Value AddSlices(const Node& node, const std::vector<Entry>& operands) const {
    const int axis = node.attributes.axis + 1;
    const Value base = Stretched(operands[0]);
    const Value source = Stretched(operands[2]);
    const auto& [index, is_batched] = operands[1];
    if (!is_batched) return IndexAdd(base, index, source, axis, node.attributes.oob);
    return ScatterAdd(base, Spread(index, source.shape(), axis), source, axis, node.attributes.oob);
  }

  Extent batch_;
};

}  // namespace

std::optional<Graph> Batch(const Program& program, const std::vector<bool>& is_batched) {
  const auto* original = std::get_if<Graph>(&program);
  if (original == nullptr) return std::nullopt;
  if (is_batched.size() != original->inputs.size() || std::ranges::count(is_batched, true) == 0) {
    Invalid("say of each input whether it is batched, as one must be");
  }
  const Graph graph = CanonicalizeForGradient(*original);
  const auto is_full = [](const auto& value) { return value.type.shape.size() == kMaxRank; };
  if (std::ranges::any_of(graph.inputs, is_full) || std::ranges::any_of(graph.nodes, is_full)) {
    return std::nullopt;
  }

  GraphAssembler batched;
  batched.symbols() = SymbolTable(graph.symbols, graph.definitions, graph.hints);
  batched.AddDemands(graph.demands);
  const Extent batch = batched.symbols().Declare("batch");  // Canonical symbols are s0, s1, ...
  const Batcher batcher(batch);
  std::vector<Entry> entries;
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    TensorType type = graph.inputs[i].type;
    if (is_batched[i]) type.shape = Stacked(batch, type.shape);
    const ValueId input = batched.AddInput({original->inputs[i].name, std::move(type)});
    entries.push_back({Value(batched, input), is_batched[i]});
  }
  for (const Node& node : graph.nodes) {
    std::vector<Entry> operands;
    std::vector<ValueId> ids;
    for (const ValueId operand : node.operands) {
      operands.push_back(entries[operand]);
      ids.push_back(operands.back().value.id());
    }
    if (std::ranges::none_of(operands, &Entry::is_batched)) {
      entries.push_back({Value(batched, batched.AddNode(node.op, ids, SpecOf(node))), false});
    } else if (node.op == Op::kScan || node.op == Op::kRandomBits ||
               (IsContraction(node.op) && node.op != Op::kMatMul)) {
      return std::nullopt;
    } else {
      entries.push_back(batcher.Apply(node, operands));
    }
  }
  std::vector<ValueId> outputs;
  outputs.reserve(graph.outputs.size());
  for (const ValueId output : graph.outputs) {
    outputs.push_back(batcher.Stretched(entries[output]).id());
  }
  return std::move(batched).Finish(outputs);
}

}  // namespace kiln
