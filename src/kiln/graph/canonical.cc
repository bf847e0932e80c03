#include "kiln/graph/canonical.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <type_traits>
#include <unordered_map>
#include <utility>

#include "kiln/graph/analysis.h"
#include "kiln/graph/attribute_spec.h"
#include "kiln/graph/float_format.h"
#include "kiln/graph/forward_scans.h"
#include "kiln/graph/hints.h"
#include "kiln/graph/substitute.h"

namespace kiln {
namespace {

// Writes values so that no two differ yet give the same bytes, on any machine.
class Encoder {
 public:
  template <typename T>
    requires std::is_integral_v<T> || std::is_enum_v<T>
  void Put(T value) {
    auto bits = static_cast<uint64_t>(value);
    for (; bits >= 0x80; bits >>= 7) bytes_ += static_cast<char>(bits | 0x80);
    bytes_ += static_cast<char>(bits);
  }
  void Put(double value) { Put(std::bit_cast<uint64_t>(value)); }
  void Put(const Extent::Term& term) { PutAll(term.coefficient, term.symbols); }
  void Put(const Extent& extent) { PutAll(extent.constant(), extent.terms()); }
  void Put(const std::pair<Extent, Extent>& pad) { PutAll(pad.first, pad.second); }
  void Put(const ScalarExtent& scalar) { Put(scalar.slot); }
  void Put(const Quotient& quotient) { PutAll(quotient.dividend, quotient.divisor); }
  void Put(const Input& input) { PutAll(input.type.dtype, input.type.shape, input.strides); }
  void Put(const LaunchDemands::Bound& bound) { Put(bound.non_negative); }
  void Put(const LaunchDemands::IntegerScalar& scalar) { PutAll(scalar.slot, scalar.dtype); }
  void Put(const Node& node) {
    PutOperation(node);
    Put(node.operands);
  }

  template <typename... Ts>
  void Put(const std::variant<Ts...>& choice) {
    std::visit([&](const auto& value) { PutAll(choice.index(), value); }, choice);
  }

  template <typename T>
  void Put(const std::vector<T>& list) {
    Put(list.size());
    for (const T& entry : list) Put(entry);
  }

  template <typename... Ts>
  void PutAll(const Ts&... values) {
    (Put(values), ...);
  }

  // All of a node but its name and operands.
  void PutOperation(const Node& node) {
    Put(node.op);
    const AttributeSpec spec = SpecOf(node);
    constexpr int kEnd = 30;  // The attributes' codes pass over it.
    ForEachField(spec, [&](Attribute attribute, const auto& field) {
      const int number = static_cast<int>(attribute);
      if (field) PutAll(number < kEnd ? number : number + 1, *field);
    });
    Put(kEnd);
  }

  std::string& bytes() { return bytes_; }

 private:
  std::string bytes_;
};

uint64_t Mix(uint64_t state, uint64_t word) {
  state = (state ^ word) * 0x9e3779b97f4a7c15 + 1;
  return state ^ (state >> 29);
}

void RoundConstants(Node& node) {
  if (IsInteger(node.type.dtype)) return;
  DType dtype = ComponentType(node.type.dtype);
  if (node.op == Op::kAddScalar || node.op == Op::kMulScalar) dtype = ComputeType(dtype);
  Attributes& attributes = node.attributes;
  for (std::optional<Number>* number : {&attributes.value, &attributes.min, &attributes.max}) {
    if (*number) **number = RoundToFloatDType(ToDouble(**number), dtype);
  }
}

// Holds each distinct node once.
class Merger {
 public:
  Merger(Graph& graph, bool keeps_stops) : graph_(graph), keeps_stops_(keeps_stops) {
    for (size_t input = 0; input < graph.inputs.size(); ++input) prints_.push_back(Mix(0, input));
  }

  ValueId Add(Node node) {
    switch (node.op) {
      case Op::kReduceSumTo:
      case Op::kReduceMaxTo:
        return AddFoldTo(std::move(node));
      case Op::kSumAll:
      case Op::kMaxAll:
      case Op::kMinAll:
      case Op::kSumDim:
      case Op::kMaxDim:
        node.op = Op::kReduce;
        node.attributes.axis = 0;
        break;
      case Op::kTranspose:
        node.op = Op::kPermute;
        break;
      case Op::kCumSum:
        node.op = Op::kPrefixScan;
        break;
      case Op::kAdd:
      case Op::kMul:
        std::ranges::sort(node.operands, {}, [&](ValueId operand) { return prints_[operand]; });
        break;
      default:
        RoundConstants(node);
    }
    return Intern(std::move(node));
  }

 private:
  ValueId AddFoldTo(Node fold) {
    const TensorType result = fold.type;
    const size_t lacking = graph_.TypeOf(fold.operands[0]).shape.size() - result.shape.size();
    fold.op = Op::kReduce;
    fold.attributes.keepdim = fold.attributes.axes.size() > lacking;
    if (fold.attributes.keepdim) fold.type.shape.insert(fold.type.shape.begin(), lacking, 1);
    return Intern({.op = Op::kReshape, .operands = {Intern(std::move(fold))}, .type = result});
  }

  bool ChangesNothing(const Node& node) const {
    switch (node.op) {
      case Op::kReshape:
      case Op::kBroadcastTo:
        return node.type == graph_.TypeOf(node.operands[0]);
      case Op::kPermute:
        return std::ranges::is_sorted(node.attributes.perm);
      case Op::kReduce:
        return node.attributes.axes.empty();
      case Op::kStopGradient:
        return !keeps_stops_;
      case Op::kView:
        return node.attributes.slot == OwnSlot(graph_.NodeOf(node.operands[0]).attributes);
      default:
        return false;
    }
  }

  ValueId Intern(Node node) {
    if (ChangesNothing(node)) return node.operands[0];
    Encoder key;
    key.PutOperation(node);
    uint64_t print = 1;
    for (const unsigned char byte : key.bytes()) print = Mix(print, byte);
    for (const ValueId operand : node.operands) print = Mix(print, prints_[operand]);
    key.Put(node.operands);
    const auto [entry, is_new] = values_.try_emplace(std::move(key.bytes()), prints_.size());
    if (is_new) {
      prints_.push_back(print);
      graph_.nodes.push_back(std::move(node));
    }
    return entry->second;
  }

  Graph& graph_;
  bool keeps_stops_;
  std::unordered_map<std::string, ValueId> values_;
  // By value: a digest of the expression, whatever order its nodes came in. It only orders the
  // operands of add and mul, so a collision costs a cache miss and never a wrong merge.
  std::vector<uint64_t> prints_;
};

Graph MergeLiveNodes(const Graph& graph, bool keeps_stops) {
  Graph merged{.symbols = graph.symbols,
               .inputs = graph.inputs,
               .demands = graph.demands,
               .definitions = graph.definitions,
               .hints = graph.hints};
  merged.nodes.reserve(graph.nodes.size());
  Merger merger(merged, keeps_stops);
  const std::vector<bool> live = LiveValues(graph);
  std::vector<ValueId> ids(live.size());
  for (ValueId value = 0; value < live.size(); ++value) {
    ids[value] = value;
    if (graph.IsInput(value) || !live[value]) continue;
    const Node& node = graph.NodeOf(value);
    std::vector<ValueId> operands = EssentialOperands(node);
    for (ValueId& operand : operands) operand = ids[operand];
    ids[value] = merger.Add({{}, node.op, std::move(operands), node.attributes, node.type});
  }
  for (const ValueId output : graph.outputs) merged.outputs.push_back(ids[output]);
  return merged;
}

// Puts the nodes in post-order from the outputs.
void SortNodes(Graph& graph) {
  const size_t input_count = graph.inputs.size();
  std::vector<Node> unsorted = std::exchange(graph.nodes, {});
  graph.nodes.reserve(unsorted.size());
  std::vector<std::optional<ValueId>> ids(input_count + unsorted.size());
  for (ValueId input = 0; input < input_count; ++input) ids[input] = input;

  std::vector<std::pair<ValueId, size_t>> path;  // A node, and how many operands it has placed.
  for (ValueId& output : graph.outputs) {
    if (!ids[output]) path.emplace_back(output, 0);
    while (!path.empty()) {
      auto& [value, placed] = path.back();
      Node& node = unsorted[value - input_count];
      if (placed == node.operands.size()) {
        ids[value] = input_count + graph.nodes.size();
        graph.nodes.push_back(std::move(node));
        path.pop_back();
      } else if (ValueId& operand = node.operands[placed]; ids[operand]) {
        operand = *ids[operand];
        ++placed;
      } else {
        path.emplace_back(operand, 0);
      }
    }
    output = *ids[output];
  }
}

void NameByPosition(Graph& graph) {
  for (size_t i = 0; i < graph.symbols.size(); ++i) graph.symbols[i] = "s" + std::to_string(i);
  for (size_t i = 0; i < graph.inputs.size(); ++i) graph.inputs[i].name = "in" + std::to_string(i);
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    graph.nodes[i].name = "v" + std::to_string(graph.inputs.size() + i);
  }
}

Graph Canonicalize(const Graph& graph, bool keeps_stops) {
  if (!HasOnlyForwardScans(graph)) return Canonicalize(WithForwardScans(graph), keeps_stops);
  Graph canonical = HasCanonicalSymbols(graph)
                        ? MergeLiveNodes(graph, keeps_stops)
                        : MergeLiveNodes(WithCanonicalSymbols(graph), keeps_stops);
  for (Input& input : canonical.inputs) DropDenseStrides(input);
  SortNodes(canonical);
  NameByPosition(canonical);
  RoundHints(canonical);
  return canonical;
}

}  // namespace

Graph Canonicalize(const Graph& graph) { return Canonicalize(graph, false); }

Graph CanonicalizeForGradient(const Graph& graph) { return Canonicalize(graph, true); }

std::string CanonicalBytes(const Graph& canonical) {
  Encoder encoder;
  encoder.bytes() = "kiln tensor graph 1\n";
  const LaunchDemands& demands = canonical.demands;
  encoder.PutAll(canonical.inputs, canonical.nodes, canonical.outputs, demands.bounds,
                 demands.scalar_count, demands.integer_scalars);
  for (const auto& [symbol, definition] : canonical.definitions) encoder.PutAll(symbol, definition);
  // A hint stands where a definition's kind would, and only undefined symbols have one.
  for (const auto& [symbol, size] : canonical.hints) {
    encoder.PutAll(symbol, std::variant_size_v<Definition>, size);
  }
  return std::move(encoder.bytes());
}

}  // namespace kiln
