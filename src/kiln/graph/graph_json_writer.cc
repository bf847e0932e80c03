#include <algorithm>
#include <set>
#include <type_traits>
#include <utility>

#include "kiln/base/format.h"
#include "kiln/graph/assembler.h"
#include "kiln/graph/graph_json.h"
#include "kiln/graph/json_fields.h"

namespace kiln {
namespace {

using namespace json_fields;

// Adds unused nodes that demand of a launch what `wanted` does and `implied` does not.
void AddWitnesses(const LaunchDemands& wanted, const LaunchDemands& implied,
                  GraphAssembler& assembler) {
  std::set<Extent> bounds;
  for (const auto& bound : implied.bounds) bounds.insert(bound.non_negative);
  for (const auto& bound : wanted.bounds) {
    if (bounds.contains(bound.non_negative)) continue;
    assembler.AddNode(Op::kConst, {},
                      {.value = 0.0, .dtype = kU8, .shape = Shape{bound.non_negative, 0}});
  }
  std::set<std::pair<uint32_t, DType>> scalars;
  for (const auto& [slot, dtype] : implied.integer_scalars) scalars.emplace(slot, dtype);
  for (const auto& [slot, dtype] : wanted.integer_scalars) {
    if (scalars.contains({slot, dtype})) continue;
    assembler.AddNode(Op::kRuntimeScalar, {}, {.slot = slot, .dtype = dtype});
  }
  if (wanted.scalar_count > implied.scalar_count) {
    assembler.AddNode(Op::kRuntimeScalar, {}, {.slot = wanted.scalar_count - 1, .dtype = kF64});
  }
}

// An equivalent graph whose outputs are distinct, and whose demands all come from its nodes.
Graph Spell(const Graph& graph) {
  GraphAssembler assembler = Reassemble(graph);
  std::vector<ValueId> outputs;
  std::vector<bool> seen(assembler.size());
  for (const ValueId output : graph.outputs) {
    const AttributeSpec same{.shape = graph.TypeOf(output).shape};
    outputs.push_back(seen[output] ? assembler.AddNode(Op::kReshape, {output}, same) : output);
    seen[output] = true;
  }
  AddWitnesses(graph.demands, GraphAssembler(assembler).Finish(outputs).demands, assembler);
  return std::move(assembler).Finish(outputs);
}

class GraphWriter {
 public:
  explicit GraphWriter(const Graph& graph)
      : graph_(graph), symbols_(SpellSymbols(graph.symbols, graph.definitions)) {}

  std::string Text() const {
    std::vector<std::string> inputs;
    inputs.reserve(graph_.inputs.size());
    for (const Input& input : graph_.inputs) inputs.push_back(WriteInput(input, symbols_));
    std::vector<std::string> nodes;
    nodes.reserve(graph_.nodes.size());
    for (const Node& node : graph_.nodes) nodes.push_back(WriteNode(node));
    return Format("{{\n  \"inputs\": {},\n  \"nodes\": {},\n  \"outputs\": {}{}\n}}\n",
                  WriteLines(inputs), WriteLines(nodes), WriteNames(graph_.outputs), WriteHints());
  }

 private:
  std::string WriteHints() const {
    std::string text;
    for (const auto& [symbol, size] : graph_.hints) {
      text += Format("{}{}: {}", text.empty() ? "" : ", ", symbols_[symbol], size);
    }
    return text.empty() ? text : Format(",\n  \"hints\": {{{}}}", text);
  }

  std::string WriteNode(const Node& node) const {
    std::string text = Format(R"({{"name": "{}", "op": "{}")", node.name, NameOf(node.op));
    if (!node.operands.empty()) text += R"(, "inputs": )" + WriteNames(node.operands);
    const AttributeSpec spec = SpecOf(node);
    ForEachField(spec, [&](Attribute attribute, const auto& field) {
      if (field) text += Format(R"(, "{}": {})", NameOf(attribute), Write(*field));
    });
    return text + '}';
  }

  std::string WriteNames(const std::vector<ValueId>& values) const {
    std::vector<std::string> names;
    names.reserve(values.size());
    for (const ValueId value : values) names.push_back('"' + graph_.NameOf(value) + '"');
    return WriteList(names);
  }

  static std::string Write(bool flag) { return flag ? "true" : "false"; }
  static std::string Write(int64_t integer) { return std::to_string(integer); }
  static std::string Write(const Number& number) { return WriteNumber(number); }
  std::string Write(const Extent& extent) const { return WriteExtent(extent, symbols_); }
  std::string Write(const std::pair<Extent, Extent>& pad) const {
    return Write(Shape{pad.first, pad.second});
  }
  static std::string Write(const OpKind& kind) {
    return std::visit([](auto word) { return Write(word); }, kind);
  }

  template <typename Enum>
    requires std::is_enum_v<Enum>
  static std::string Write(Enum word) {
    return Format(R"("{}")", WordOf(word));
  }

  template <typename T>
  std::string Write(const std::vector<T>& list) const {
    std::vector<std::string> entries;
    entries.reserve(list.size());
    for (const T& entry : list) entries.push_back(Write(entry));
    return WriteList(entries);
  }

  const Graph& graph_;
  std::vector<std::string> symbols_;
};

}  // namespace

std::string ToJson(const Graph& graph) { return GraphWriter(Spell(graph)).Text(); }

}  // namespace kiln
