// The derivatives' values are tested in tests/python/test_gradients.py.

#include "kiln/graph/gradient.h"

#include <algorithm>

#include "kiln/graph/analysis.h"
#include "kiln/graph/batching.h"
#include "kiln/graph/builder.h"
#include "tests/graph/random_graph.h"
#include "tests/graph/support.h"

namespace kiln::test {
namespace {

using Names = std::vector<std::string>;

// The longest chain of folds in which each needs the one before it.
int DependentFolds(const Graph& graph) {
  std::vector<int> depths(graph.inputs.size());
  for (const Node& node : graph.nodes) {
    int depth = 0;
    for (const ValueId operand : node.operands) depth = std::max(depth, depths[operand]);
    depths.push_back(depth + (Describe(node.op).category == OpCategory::kReduction));
  }
  return std::ranges::max(depths);
}

TEST_CASE("the backward graph's interface follows the forward graph's") {
  GraphBuilder g;
  const auto x = g.Input("x", kBF16, {"rows", 3});
  const auto w = g.Input("w", kF64, {"cols"});
  g.Input("ids", kI32, {2});
  g.Output("y", x + g.RuntimeScalar(1, kBF16));
  g.Output("best", Argmax(w, 0));
  const Graph forward = g.Build();

  const ProgramSignature signature =
      SignatureOf(ParseJson(ToJson(Gradient(forward, Names{"w", "x"}))));
  CHECK(signature.symbols == Names{"rows", "cols"});
  CHECK(signature.scalar_count == 2);
  REQUIRE(signature.inputs.size() == 4);
  CHECK(signature.inputs[3].name == "d_y");
  CHECK(signature.outputs[0].name == "grad_w");
  CHECK(signature.outputs[0].type == w.type());
  CHECK(signature.outputs[1].type == x.type());

  const auto refusal = [&](const Names& wrt) { return Refusal([&] { Gradient(forward, wrt); }); };
  CHECK_THAT(refusal({"ids"}), ContainsSubstring("'ids': it is i32, an integer"));
  CHECK_THAT(refusal({"z"}), ContainsSubstring("no input has that name"));
  CHECK_THAT(refusal({"x", "x"}), ContainsSubstring("twice"));
}

TEST_CASE("every random graph has a valid gradient of its input's type") {
  RandomGraphs random(5);
  int differentiated = 0;
  for (int i = 0; i < 400; ++i) {
    const Graph graph = random.Next();
    const auto is_float = [&](ValueId value) { return IsFloat(graph.TypeOf(value).dtype); };
    if (!is_float(0) || std::ranges::none_of(graph.outputs, is_float)) continue;
    CAPTURE(ToJson(graph));
    const Graph backward = Gradient(graph, Names{"in0", "in1", "in2", "in3"});
    for (ValueId input = 0; input < 4; ++input)
      REQUIRE(backward.TypeOf(backward.outputs[input]) == graph.TypeOf(input));
    const auto [saving, reading] = Vjp(graph, Names{"in0", "in1", "in2", "in3"});
    const size_t saved = saving.outputs.size() - graph.outputs.size();
    REQUIRE(reading.inputs.size() == backward.inputs.size() + saved);
    for (size_t i = 0; i < saved; ++i) {
      REQUIRE(saving.TypeOf(saving.outputs[graph.outputs.size() + i]) ==
              reading.inputs[backward.inputs.size() + i].type);
    }
    ++differentiated;
  }
  CHECK(differentiated > 150);
}

TEST_CASE("batching a random graph gives every output a leading axis") {
  RandomGraphs random(6);
  int batched_graphs = 0;
  for (int i = 0; i < 600; ++i) {
    const Graph graph = random.Next();
    std::vector<bool> is_batched = {true};
    while (is_batched.size() < graph.inputs.size()) is_batched.push_back(random.Below(2) == 0);
    CAPTURE(ToJson(graph), is_batched);
    const std::optional<Graph> batched = Batch(graph, is_batched);
    if (!batched) continue;
    for (size_t output = 0; output < graph.outputs.size(); ++output) {
      const auto& [dtype, shape] = graph.TypeOf(graph.outputs[output]);
      const TensorType wanted{dtype, Stacked(batched->inputs[0].type.shape[0], shape)};
      REQUIRE(batched->TypeOf(batched->outputs[output]) == wanted);
    }
    ++batched_graphs;
  }
  CHECK(batched_graphs > 300);
}

TEST_CASE("the gradients of norms and softmax wait for few folds") {
  const auto folds = [](const auto& formula) {
    GraphBuilder g;
    const auto x = Widen(g.Input("x", kBF16, {"rows", 512}));
    const auto w = Widen(g.Input("w", kBF16, {512}));
    g.Output("y", Cast(formula(x) * w, kBF16));
    return DependentFolds(Gradient(g.Build(), Names{"x", "w"}));
  };
  const auto rms_norm = [](ops::Value x) { return x * Rsqrt(Mean(Sqr(x), -1, kKeepDim) + 1e-6); };
  // The last fold of each is over the columns, for the weights.
  CHECK(folds(rms_norm) == 2);
  CHECK(folds([](ops::Value x) { return Softmax(x); }) == 2);
  CHECK(folds([&](ops::Value x) { return rms_norm(x - Mean(x, -1, kKeepDim)); }) == 3);
  CHECK(folds([](ops::Value x) {
          const auto e = Exp(x - Max(x, -1, kKeepDim));
          return e / Sum(e, -1, kKeepDim);
        }) == 3);
}

TEST_CASE("a deep graph's gradient grows in proportion") {
  GraphBuilder g;
  ops::Value x = g.Input("x", kF32, {"n", 8});
  const auto w = g.Input("w", kF32, {8});
  for (int layer = 0; layer < 2000; ++layer) x = x + Tanh(x * w);
  g.Output("y", x);
  CHECK(Gradient(g.Build(), Names{"x", "w"}).nodes.size() < 2000 * 20);
}

}  // namespace
}  // namespace kiln::test
