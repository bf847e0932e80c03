#include <cmath>
#include <fstream>
#include <iterator>

#include "kiln/graph/builder.h"
#include "kiln/graph/float_format.h"
#include "kiln/graph/op_listing.h"
#include "kiln/graph/size_limits.h"
#include "tests/graph/support.h"

namespace kiln::test {
namespace {

std::string NodeText(std::string_view fields) { return Format("{{'name': 'y', {}}}", fields); }
Node ParseNode(std::string_view fields) { return Parse(NodeText(fields)).nodes.back(); }

std::string TypeText(std::string_view fields) {
  const Graph graph = Parse(NodeText(fields));
  const TensorType& type = graph.nodes.back().type;
  return std::string(NameOf(type.dtype)) + ToString(type.shape, graph.symbols);
}

Program BindRows(const Program& program, int64_t n) {
  return BindSymbols(program, std::vector<std::vector<int64_t>>{{2, 3}, {n, 3}, {3}, {3}});
}

TEST_CASE("every op is found by its name, and Fuel's 80 by their tags") {
  int tags = 0;
  for (const PrimitiveOpDescriptor& op : AllOps()) {
    CHECK(ParseOp(op.name) == op.kind);
    if (op.has_tag) CHECK(ParseTag(TagOf(op.kind)) == op.kind);
    tags += op.has_tag ? 1 : 0;
  }
  CHECK(AllOps().size() == 118);
  CHECK(tags == 80);
}

TEST_CASE("docs/ops.md is what `kiln ops --markdown` prints") {
  std::ifstream file(KILN_DOCS "/ops.md");
  CHECK(std::string(std::istreambuf_iterator(file), {}) == OpsAsMarkdown());
}

TEST_CASE("types are inferred, as polynomials in the symbols") {
  CHECK(TypeText("'op': 'concat', 'inputs': ['x', 'a', 'x'], 'axis': -2") == "f32[2*n + 2, 3]");
  CHECK(TypeText("'op': 'reshape', 'inputs': ['x'], 'shape': [-1]") == "f32[3*n]");
  CHECK(TypeText("'op': 'pad', 'inputs': ['x'], 'pads': [[1, 'n'], [0, 0]]") == "f32[2*n + 1, 3]");
  CHECK(TypeText("'op': 'argmax', 'inputs': ['x'], 'axis': 1, 'keepdim': true") == "i64[n, 1]");
  CHECK(TypeText("'op': 'unfold', 'inputs': ['x'], 'axis': 1, 'length': 2") == "f32[n, 2, 2]");
  CHECK(TypeText("'op': 'index_select', 'inputs': ['x', 'i'], 'axis': 0") == "f32[3, 3]");
  CHECK(TypeText("'op': 'complex', 'inputs': ['a', 'a']") == "c64[2, 3]");
  CHECK(TypeText("'op': 'lt', 'inputs': ['h', 'h']") == "u8[3]");
  CHECK(TypeText("'op': 'reduce', 'inputs': ['a'], 'kind': 'mul', 'axes': []") == "f32[2, 3]");
}

TEST_CASE("a bare infinity, as Python writes it, gets advice") {
  CHECK_THAT(Refusal([] { ParseNode("'op': 'add_scalar', 'inputs': ['a'], 'value': -Infinity"); }),
             ContainsSubstring("in quotes"));
}

TEST_CASE("a bad node's message names the node, the field and the cause") {
  const std::pair<std::string_view, const char*> cases[] = {
      {"'op': 'matmul', 'inputs': ['a', 'a']", "did you mean 'mat_mul'?"},
      {"'op': 'SumDim', 'inputs': ['a']", "did you mean 'sum_dim'?"},
      {"'op': 'sum', 'inputs': ['a']", "did you mean 'sum_"},
      {"'op': 'softmax', 'inputs': ['a']", "use 'fused' with the kind"},
      {"'op': 'sum_dim', 'inputs': ['a']", "'axis' is missing"},
      {"'op': 'sum_dim', 'inputs': ['a'], 'axis': 2", "axis 2 is out of range for 'a'"},
      {"'op': 'sum_dim', 'inputs': ['a'], 'axis': 1.0", "axis: expected an integer"},
      {"'op': 'sum_dim', 'inputs': ['a'], 'axis': 0, 'keepdims': true", "unknown key 'keepdims'"},
      {"'op': 'neg', 'op': 'abs', 'inputs': ['a']", "'op' appears twice"},
      {"'op': 'neg', 'inputs': ['y']", "'y' is not an input or an earlier node"},
      {"'op': 'add', 'inputs': ['a']", "takes 2 operands"},
      {"'op': 'add', 'inputs': ['a', 'h']", "differ in dtype"},
      {"'op': 'add', 'inputs': ['a', 'x']", "2 does not match n"},
      {"'op': 'exp', 'inputs': ['i']", "does not take the dtype i64"},
      {"'op': 'add_scalar', 'inputs': ['i'], 'value': 0.5", "not a whole number"},
      {"'op': 'const', 'dtype': 'i64', 'value': 9223372036854775808", "fits i64"},
      {"'op': 'const', 'dtype': 'i64', 'value': -9223372036854775809", "below the range"},
      {"'op': 'const', 'dtype': 'u8', 'value': 0, 'shape': [16777216, 16777216]", "2^48"},
      {"'op': 'iota', 'length': 'k'", "'k' appears in no input's shape"},
      {"'op': 'slice', 'inputs': ['a'], 'axis': 1, 'start': 2, 'length': 2", "reach element 3"},
      {"'op': 'reshape', 'inputs': ['x'], 'shape': [2, -1]", "in place of -1"},
      {"'op': 'gather', 'inputs': ['h', 'i'], 'axis': 0, 'oob': 'skip'", "a read takes"},
      {"'op': 'top_k', 'inputs': ['a'], 'axis': 1, 'k': 4", "k is 4, more than axis 1"},
      {"'op': 'random_bits', 'inputs': ['i', 'i', 'i'], 'shape': [3]", "only: u64"},
      {"'op': 'scan', 'inputs': ['a', 'a', 'a'], 'n_xs': 0, 'bound': 1, 'n_carries': 2",
       "too few for 2 inits"},
      {"'op': 'scan', 'inputs': ['a', 'i', 'a', 'a'], 'n_xs': 1, 'bound': 1, 'axis': 2",
       "a rank of at least 3"},
      {"'op': 'scan', 'inputs': ['a', 'a', 'a'], 'n_xs': 0, 'bound': 1, 'axis': 3",
       "out of range for a stack of y"},
      {"'op': 'view', 'inputs': ['a'], 'slot': 0", "is not a scan"},
      {"'op': 'scan_placeholder', 'role': 'carry', 'dtype': 'f32', 'shape': []", "scan's body"},
  };
  for (const auto& [fields, cause] : cases) {
    CHECK_THAT(Refusal([&] { ParseNode(fields); }),
               ContainsSubstring("'y'") && ContainsSubstring(cause));
  }
}

TEST_CASE("constants keep all 64 bits, and the sign of zero") {
  const auto value = [](std::string_view dtype, std::string_view text) {
    return *ParseNode(Format("'op': 'const', 'dtype': '{}', 'value': {}", dtype, text))
                .attributes.value;
  };
  CHECK(value("u64", "18446744073709551615") == Number(UINT64_MAX));
  CHECK(value("i64", "-9223372036854775808") == Number(INT64_MIN));
  CHECK(value("i64", "9007199254740993.0") == Number(int64_t{9007199254740993}));
  CHECK(std::signbit(ToDouble(value("f32", "-0"))));
  CHECK(std::signbit(ToDouble(value("f32", "-0.0"))));
}

TEST_CASE("narrow floats round as casts do") {
  for (const DType dtype : {kF16, kBF16, kF8E4M3FN, kF8E5M2}) {
    int wrong = 0;
    for (uint64_t bits = 0; std::isfinite(DecodeFloatBits(bits + 1, dtype)); ++bits) {
      const double low = DecodeFloatBits(bits, dtype);
      const double high = DecodeFloatBits(bits + 1, dtype);
      wrong += RoundToFloatDType((low + high) / 2, dtype) != (bits % 2 == 0 ? low : high);
    }
    CHECK(wrong == 0);
  }
  CHECK(DecodeFloatBits(0xc500, kF16) == -5);
  CHECK(std::isnan(DecodeFloatBits(0x7f, kF8E4M3FN)));
  CHECK(RoundToFloatDType(65520, kF16) == HUGE_VAL);
  CHECK(RoundToFloatDType(1e9, kF8E5M2) == 57344);
  CHECK(RoundToFloatDType(1e300, kF8E5M2) == HUGE_VAL);
  CHECK(RoundToFloatDType(-HUGE_VAL, kF8E4M3FN) == -448);
  CHECK(RoundToFloatDType(0.1, kF32) == 0.1F);
}

TEST_CASE("a file gives the same graph however an editor saved it") {
  const std::string text = GraphText("{'name': 'y', 'op': 'neg', 'inputs': ['x']}");
  std::string windows = "\xef\xbb\xbf";
  for (const char letter : text) windows += letter == '\n' ? "\r\n" : std::string(1, letter);
  CHECK(HashOf(ParseJson(windows)) == HashOf(ParseJson(text)));
  CHECK_THAT(Refusal([&] { ParseJson("\xff\xfe{"); }), ContainsSubstring("UTF-16"));
  CHECK_THAT(Refusal([&] { ParseJson(text + '\0' + "more"); }), ContainsSubstring("NUL"));
  CHECK_THAT(Refusal([&] { ParseJson(text + ","); }), ContainsSubstring("line 4"));
  CHECK_THAT(Refusal([&] { ParseJson(std::string(1 << 20, '[')); }), ContainsSubstring("nests"));
}

TEST_CASE("binding symbols checks what even unused nodes demand") {
  const Graph graph = Parse(R"(
      {'name': 'unused', 'op': 'slice', 'inputs': ['x'], 'axis': 0, 'start': -4, 'length': 1},
      {'name': 'y', 'op': 'concat', 'inputs': ['x', 'x'], 'axis': 0})");
  CHECK(SignatureOf(BindRows(Canonicalize(graph), 4)).outputs[0].type.shape == Shape{8, 3});
  CHECK_THAT(Refusal([&] { BindRows(Canonicalize(graph), 3); }), ContainsSubstring("slice"));
  CHECK_THAT(Refusal([&] { BindRows(graph, int64_t{1} << 46); }), ContainsSubstring("2^48"));
}

TEST_CASE("a reflecting pad that comes to 0 needs no room") {
  const Graph graph = Parse(
      NodeText("'op': 'pad', 'inputs': ['a'], 'mode': 'reflect', 'pads': [[0, 0], ['n', 0]]"));
  CHECK(Refusal([&] { BindRows(graph, 0); }) == "accepted");
  CHECK(Refusal([&] { BindRows(graph, 2); }) == "accepted");
  CHECK_THAT(Refusal([&] { BindRows(graph, 3); }), ContainsSubstring("reflecting"));
}

TEST_CASE("the deepest graph is read and hashed, and one node more is refused") {
  GraphBuilder g;
  ops::Value x = g.Input("x", kF32, {"n"});
  for (size_t i = 0; i < kMaxNodes; ++i) x = x + x;
  CHECK_THAT(Refusal([&] { Neg(x); }), ContainsSubstring("100000 nodes"));
  g.Output("y", x);
  const Graph graph = g.Build();
  CHECK(HashOf(ParseJson(ToJson(graph))) == HashOf(graph));
}

TEST_CASE("the builder makes the graph that its formula spells") {
  GraphBuilder g;
  g.Input("a", kF32, {2, 3});
  const auto x = g.Input("x", kF32, {"rows", 3});
  CHECK_THAT(Refusal([&] { Sum(x, 2); }), ContainsSubstring("reduce: axes 2 is out of range"));
  const auto scale = Rsqrt(Mean(x * x, -1, kKeepDim) + 1e-6);
  g.Input("h", kBF16, {3});
  g.Input("i", kI64, {3});
  g.Output("out", x * scale);
  CHECK(HashOf(g.Build()) == HashOf(R"(
      {'name': 's', 'op': 'mul', 'inputs': ['x', 'x']},
      {'name': 'm', 'op': 'mean_dim', 'inputs': ['s'], 'axis': 1, 'keepdim': true},
      {'name': 'e', 'op': 'add_scalar', 'inputs': ['m'], 'value': 1e-6},
      {'name': 'r', 'op': 'rsqrt', 'inputs': ['e']},
      {'name': 'y', 'op': 'mul', 'inputs': ['r', 'x']})"));
  g.Output("copy", x);
  CHECK(SignatureOf(g.Build()).outputs[1].name == "copy");
  GraphBuilder other;
  CHECK_THAT(Refusal([&] { x + other.Const(1.0, kF32); }), ContainsSubstring("two graphs"));
}

}  // namespace
}  // namespace kiln::test
