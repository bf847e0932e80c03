#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "kiln/graph/builder.h"
#include "kiln/graph/canonical.h"
#include "kiln/proto/convert.h"
#include "kiln/v1/graph.pb.h"
#include "tests/graph/random_graph.h"
#include "tests/graph/support.h"
#include "tests/graph/wire_bytes.h"

namespace kiln::test {
namespace {

using nlohmann::json;

constexpr int kGraphs = 300;

// Each rewrites the JSON of `graph` without changing what it means.
using Respelling = void (*)(json& file, const Graph& graph, RandomGraphs& random);

void RenameEverything(json& file, const Graph& graph, RandomGraphs&) {
  std::string text = file.dump();
  const auto rename = [&](const std::string& from, const std::string& to) {
    for (size_t at = 0; (at = text.find('"' + from + '"', at)) != text.npos;)
      text.replace(at + 1, from.size(), to);
  };
  const size_t count = graph.inputs.size() + graph.nodes.size();
  for (ValueId value = 0; value < count; ++value)
    rename(graph.NameOf(value), Format("_{}", count - value));
  rename("n", "z");
  rename("m", "n");
  file = json::parse(text);
}

void ReorderNodes(json& file, const Graph&, RandomGraphs& random) {
  json& nodes = file["nodes"];
  for (int swap = 0; swap < 200; ++swap) {
    const size_t at = random.Below(nodes.size() - 1);
    const json reads = nodes[at + 1].value("inputs", json::array());
    if (std::count(reads.begin(), reads.end(), nodes[at]["name"]) == 0)
      nodes[at].swap(nodes[at + 1]);
  }
}

void AddUnusedNodes(json& file, const Graph& graph, RandomGraphs&) {
  for (const Node& node : graph.nodes) {
    file["nodes"].push_back({{"name", node.name + "_unused"},
                             {"op", "unsqueeze"},
                             {"inputs", {node.name}},
                             {"axis", 0}});
  }
  file["nodes"].push_back({{"name", "rows"}, {"op", "iota"}, {"length", "n"}});
}

void RepeatSubexpressions(json& file, const Graph& graph, RandomGraphs& random) {
  json nodes = json::array();
  for (json node : file["nodes"]) {
    for (const char* suffix : {"", "_twin"}) {
      json copy = node;
      copy["name"] = node["name"].get<std::string>() + suffix;
      for (json& operand : copy["inputs"]) {
        const std::string name = operand;
        if (name.starts_with('v') && random.Below(2) == 0) operand = name + "_twin";
      }
      if (copy["inputs"].is_null()) copy["inputs"] = json::array();
      nodes.push_back(copy);
    }
  }
  CHECK(nodes.size() == 2 * graph.nodes.size());
  file["nodes"] = nodes;
}

void Commute(json& file, const Graph&, RandomGraphs&) {
  for (json& node : file["nodes"]) {
    if (node["op"] == "add" || node["op"] == "mul") node["inputs"][0].swap(node["inputs"][1]);
  }
}

void CountAxesFromTheEnd(json& file, const Graph& graph, RandomGraphs&) {
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    if (node.operands.empty()) continue;
    const bool adds_axis = node.op == Op::kUnsqueeze || node.op == Op::kScan;
    const int rank = std::ssize(graph.TypeOf(node.operands[0]).shape) + adds_axis;
    for (const char* key : {"axis", "axes", "perm"}) {
      if (!file["nodes"][i].contains(key)) continue;
      for (json& axis : file["nodes"][i][key]) axis = axis.get<int>() - rank;
    }
  }
}

void LeaveDefaultsOut(json& file, const Graph&, RandomGraphs&) {
  const json defaults = {{"keepdim", false},    {"reverse", false},   {"exclusive", false},
                         {"descending", false}, {"step", 1},          {"dilation", 1},
                         {"diagonal", 0},       {"mode", "constant"}, {"oob", "error"},
                         {"index", 0},          {"emit", "all"},      {"early_exit", false},
                         {"largest", true}};
  for (json& node : file["nodes"]) {
    for (const auto& [key, value] : defaults.items()) {
      if (node.contains(key) && node[key] == value) node.erase(key);
    }
  }
}

void UseGeneralOps(json& file, const Graph& graph, RandomGraphs&) {
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    json& node = file["nodes"][i];
    const Op op = graph.nodes[i].op;
    if (op == Op::kSumDim || op == Op::kMaxDim) {
      node.update({{"op", "reduce"},
                   {"kind", op == Op::kSumDim ? "add" : "max"},
                   {"axes", {node["axis"]}}});
      node.erase("axis");
    }
    if (op == Op::kSumAll) node.update({{"op", "reduce"}, {"kind", "add"}});
    if (op == Op::kCumSum) node.update({{"op", "prefix_scan"}, {"kind", "cumsum"}});
    if (op == Op::kTranspose)
      node.update({{"op", "permute"}, {"perm", graph.nodes[i].attributes.perm}});
  }
}

// The blob for the attributes that `node` then loses. The others stay, as side fields.
std::optional<std::string> TakeBlob(const Node& checked, json& node) {
  using enum Op;
  const auto take = [&](const char* key) {
    const int64_t value = node[key].is_boolean() ? node[key].get<bool>() : node[key].get<int64_t>();
    node.erase(key);
    return value;
  };
  switch (checked.op) {
    case kSumDim:
    case kMaxDim:
    case kMeanDim:
      return FuelBlob(take("axis"), static_cast<uint8_t>(take("keepdim")));
    case kCumSum:
      return FuelBlob(take("axis"), uint8_t{0});
    case kConcat:
    case kFlip:
    case kIndexSelect:
    case kGather:
    case kIndexAdd:
    case kScatterAdd:
      return FuelBlob(take("axis"));
    case kTriu:
    case kTril:
      return FuelBlob(take("diagonal"));
    case kRoll:
      return FuelBlob(take("axis"), take("shift"));
    case kSqueeze:
    case kUnsqueeze:
      return FuelBlob(1U, static_cast<uint32_t>(take("axis")));
    case kPowI:
      return FuelBlob(1U, static_cast<double>(take("exponent")));
    case kRuntimeScalar:
      return FuelBlob(static_cast<uint32_t>(take("slot")));
    case kTranspose:
      return FuelBlob(0U);
    case kAddScalar:
    case kMulScalar:
      node.erase("value");
      return FuelBlob(1U, ToDouble(*checked.attributes.value));
    case kScan:
      if (node.contains("n_carries")) return std::nullopt;
      return FuelBlob();
    case kView:
    case kFused:
      return FuelBlob();
    default: {
      const PrimitiveOpDescriptor& op = Describe(checked.op);
      if (op.has_tag && (op.required | op.optional) == AttributeSet{}) return FuelBlob();
      return std::nullopt;
    }
  }
}

void UseWireForm(json& file, const Graph& graph, RandomGraphs&) {
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    json& node = file["nodes"][i];
    const std::optional<std::string> blob = TakeBlob(graph.nodes[i], node);
    if (!blob) continue;
    node.erase("op");
    node.update({{"tag", TagOf(graph.nodes[i].op)}, {"blob", Hex(*blob)}});
  }
}

TEST_CASE("each respelling keeps the hash") {
  const std::map<std::string_view, Respelling> respellings = {
      {"names", RenameEverything},       {"order", ReorderNodes},    {"unused", AddUnusedNodes},
      {"repeats", RepeatSubexpressions}, {"commuted", Commute},      {"axes", CountAxesFromTheEnd},
      {"defaults", LeaveDefaultsOut},    {"general", UseGeneralOps}, {"wire", UseWireForm}};
  RandomGraphs random(1);
  std::set<Op> seen;
  std::set<std::string_view> effective;
  for (int i = 0; i < kGraphs; ++i) {
    const Graph graph = random.Next();
    for (const Node& node : graph.nodes) seen.insert(node.op);
    const json original = json::parse(ToJson(graph));
    for (const auto& [name, respell] : respellings) {
      json file = original;
      respell(file, graph, random);
      if (file != original) effective.insert(name);
      if (HashOf(ParseJson(file.dump())) != HashOf(graph)) FAIL(name << ": " << file.dump());
    }
  }
  CHECK(effective.size() == respellings.size());
  CHECK(seen.size() == kOpCount);
}

TEST_CASE("canonicalizing twice changes nothing, nor does a trip through JSON or Protobuf") {
  RandomGraphs random(2);
  for (int i = 0; i < kGraphs; ++i) {
    const Graph canonical = Canonicalize(random.Next());
    const std::string text = ToJson(canonical);
    CAPTURE(text);
    REQUIRE(ToJson(Canonicalize(canonical)) == text);
    REQUIRE(Hash(ParseJson(text)) == HashCanonical(canonical));
    v1::Program message;
    ToProto(canonical, &message);
    REQUIRE(HashCanonical(FromProto(message)) == HashCanonical(canonical));
  }
}

// A graph of one node of `graph`, with other attributes, whose operands are inputs.
Graph Isolate(const Graph& graph, const Node& node, const AttributeSpec& spec) {
  GraphAssembler single;
  for (const std::string& symbol : graph.symbols) single.symbols().Declare(symbol);
  for (const Input& input : graph.inputs) single.AddInput(input);
  std::vector<ValueId> operands;
  operands.reserve(node.operands.size());
  for (const ValueId operand : node.operands)
    operands.push_back(single.AddInput({.type = graph.TypeOf(operand)}));
  const ValueId result = single.AddNode(node.op, operands, spec);
  return std::move(single).Finish({result});
}

TEST_CASE("a changed attribute changes the hash") {
  RandomGraphs random(3);
  std::set<Attribute> changed;
  for (int i = 0; i < kGraphs; ++i) {
    const Graph graph = random.Next();
    for (const Node& node : graph.nodes) {
      for (const std::string_view name :
           NamesIn(Describe(node.op).required | Describe(node.op).optional)) {
        AttributeSpec spec = SpecOf(node);
        random.Redraw(node.op, *FindAttribute(name), spec);
        // A scan keeps the sign of its axis, so its text may differ where its meaning does not.
        if (node.op == Op::kScan && (spec.axis.value_or(0) < 0) != (node.attributes.axis < 0))
          continue;
        Graph before;
        Graph after;
        try {
          before = Isolate(graph, node, SpecOf(node));
          after = Isolate(graph, node, spec);
        } catch (const Error&) {
          continue;
        }
        // The text of a graph that changes nothing, such as a fold of no axes, says nothing.
        if (ToJson(before) == ToJson(after) || Canonicalize(before).nodes.empty()) continue;
        changed.insert(*FindAttribute(name));
        if (HashOf(before) == HashOf(after)) FAIL(ToJson(before) << ToJson(after));
      }
    }
  }
  // The next test has the other five: role, index, early_exit, n_carries and n_ys.
  for (const Attribute attribute : {Attribute::kNCarries, Attribute::kNYs})
    changed.erase(attribute);
  CHECK(changed.size() == kAttributeCount - 5);
}

TEST_CASE("a scan's attributes, and its placeholders', enter the hash") {
  const auto hash = [](std::string_view row, std::string_view scan) {
    return HashOf(Parse(Format(R"(
        {{'name': 'z', 'op': 'const', 'value': 0, 'dtype': 'f32', 'shape': [3]}},
        {{'name': 'stop', 'op': 'const', 'value': 1, 'dtype': 'u8'}},
        {{'name': 'e', 'op': 'scan_placeholder', 'dtype': 'f32', 'shape': [3], {}}},
        {{'name': 'y', 'op': 'scan', {}}})",
                               row, scan)));
  };
  const std::string both = "'inputs': ['z', 'a', 'x', 'e', 'e'], ";
  const std::set hashes = {
      hash("'role': 'elem'", both + "'n_xs': 2, 'bound': 2"),
      hash("'role': 'carry'", both + "'n_xs': 2, 'bound': 2"),
      hash("'role': 'elem', 'index': 1", both + "'n_xs': 2, 'bound': 2"),
      hash("'role': 'elem'", both + "'n_xs': 1, 'bound': 2"),
      hash("'role': 'elem'", both + "'n_xs': 2, 'bound': 1"),
      hash("'role': 'elem'", both + "'n_xs': 2, 'bound': 2, 'emit': 'final'"),
      hash(
          "'role': 'elem'",
          "'inputs': ['z', 'a', 'x', 'e', 'e', 'stop'], 'n_xs': 2, 'bound': 2, 'early_exit': true"),
      hash("'role': 'elem'", both + "'n_xs': 2, 'bound': 2, 'reverse': true"),
      hash("'role': 'elem'",
           "'inputs': ['z', 'a', 'x', 'e', 'e', 'e'], 'n_xs': 2, 'bound': 2, 'n_ys': 2"),
      hash("'role': 'elem'",
           "'inputs': ['z', 'z', 'a', 'e', 'e', 'e'], 'n_xs': 1, 'bound': 2, 'n_carries': 2"),
  };
  CHECK(hashes.size() == 10);
}

TEST_CASE("what can change a result or a launch stays in the hash") {
  const auto hash = [](std::string_view nodes) {
    return HashOf(Parse(Format("{{'name': 'b', 'op': 'neg', 'inputs': ['x']}}, {}", nodes)));
  };
  const std::string y = "{'name': 'y', 'op': 'maximum', 'inputs': ['x', 'b']}";
  const std::set hashes = {
      hash(y),
      hash("{'name': 'y', 'op': 'maximum', 'inputs': ['b', 'x']}"),
      hash(y + ", {'name': 'u', 'op': 'runtime_scalar', 'slot': 0, 'dtype': 'f32'}"),
      hash(y + ", {'name': 'u', 'op': 'runtime_scalar', 'slot': 0, 'dtype': 'i8'}"),
      hash(y + ", {'name': 'u', 'op': 'argmax', 'inputs': ['x'], 'axis': 0}"),
      hash("{'name': 'y', 'op': 'add_scalar', 'inputs': ['x'], 'value': 0.0}"),
      hash("{'name': 'y', 'op': 'add_scalar', 'inputs': ['x'], 'value': -0.0}"),
      hash("{'name': 'y', 'op': 'add_scalar', 'inputs': ['h'], 'value': 1}"),
      hash("{'name': 'y', 'op': 'add_scalar', 'inputs': ['h'], 'value': 1.001}"),
  };
  CHECK(hashes.size() == 9);
}

TEST_CASE("strides enter the hash unless they are row-major") {
  const Graph graph = Parse("{'name': 'y', 'op': 'neg', 'inputs': ['x']}");
  const auto hash = [&](Shape strides) {
    return HashOf(WithStrides(graph, std::vector<Shape>{{}, std::move(strides), {}, {}}));
  };
  CHECK(hash({3, 1}) == HashOf(graph));
  CHECK(hash({1, Extent::Symbol(0)}) != HashOf(graph));
  CHECK(hash({1, Extent::Symbol(0)}) != hash({0, 1}));
  CHECK_THAT(Refusal([&] { hash({1, Extent::Symbol(1)}); }), ContainsSubstring("symbol"));
}

TEST_CASE("symbols are numbered by where they first stand bare") {
  const auto hash = [](bool declare_cols_first) {
    GraphBuilder g;
    if (declare_cols_first) g.Symbol("cols");
    const auto x = g.Input("x", kF32, {"rows", "cols"});
    g.Output("y", Slice(x, 1, 1, g.Symbol("rows")));
    return HashOf(g.Build());
  };
  CHECK(hash(true) == hash(false));
}

TEST_CASE("the hash is the same on every machine") {
  CHECK(HashOf("{'name': 'y', 'op': 'add', 'inputs': ['x', 'x']}") ==
        "3a8246631bf83fa64633f3d2b618b8b7e4b499dbe11d68d09ad42c03f9794584");
}

}  // namespace
}  // namespace kiln::test
