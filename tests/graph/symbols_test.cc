#include "kiln/graph/builder.h"
#include "kiln/proto/convert.h"
#include "kiln/v1/graph.pb.h"
#include "tests/graph/support.h"

namespace kiln::test {
namespace {

Program ThroughProtobuf(const Program& program) {
  v1::Program message;
  ToProto(program, &message);
  return FromProto(message);
}

// The same graph, whichever of its extents is met first.
Graph WithDefinitions(bool is_reversed) {
  GraphBuilder g;
  if (is_reversed) g.Iota(g.Divide(g.Symbol("m") + g.ScalarExtent(1), 7));
  const Extent n = g.Symbol("n");
  const Extent m = g.Symbol("m");
  const Extent third = is_reversed ? g.Divide(m, 3) : 0;
  const Extent half = g.Divide(n, 2);
  g.Input("x", kF32, {n, m, half});
  g.Output("y", g.Iota(g.Divide(half + (is_reversed ? third : g.Divide(m, 3)), g.ScalarExtent(1))));
  return g.Build();
}

TEST_CASE("defined symbols have one canonical order, and survive JSON and Protobuf") {
  const Graph graph = WithDefinitions(false);
  const Program canonical = Canonicalize(graph);
  CHECK(HashOf(WithDefinitions(true)) == HashOf(graph));
  CHECK(ToJson(Canonicalize(canonical)) == ToJson(canonical));
  CHECK(HashOf(ParseJson(ToJson(canonical))) == HashOf(graph));
  CHECK(HashOf(ThroughProtobuf(graph)) == HashOf(graph));
}

Graph Hinted(int64_t rows, int64_t columns) {
  GraphBuilder g;
  g.Output("y", Exp(g.Input("x", kF32, {g.Symbol("rows"), g.Symbol("columns")})));
  g.Hint("rows", rows);
  g.Hint("columns", columns);
  return g.Build();
}

TEST_CASE("like hints share a key, and survive JSON and Protobuf") {
  const Graph graph = Hinted(600, 784);
  CHECK(HashOf(Hinted(1024, 1024)) == HashOf(graph));
  CHECK(HashOf(Hinted(1025, 784)) != HashOf(graph));
  CHECK(HashOf(Hinted(600, 768)) != HashOf(graph));
  CHECK(HashOf(Hinted(600, 785)) != HashOf(graph));
  CHECK(HashOf(Hinted(600, 5)) != HashOf(Hinted(600, 7)));
  CHECK(HashOf(ParseJson(ToJson(graph))) == HashOf(graph));
  CHECK(HashOf(ThroughProtobuf(graph)) == HashOf(graph));
  for (int64_t size = 1; size < 600; ++size) {
    const Program canonical = Canonicalize(Hinted(size, size));
    REQUIRE(ToJson(Canonicalize(canonical)) == ToJson(canonical));
  }
}

TEST_CASE("a bad hint is refused by name") {
  CHECK_THAT(Refusal([] { Hinted(4, 0); }), ContainsSubstring("'columns' is 0"));
  std::string text = ToJson(Hinted(4, 4));
  text.replace(text.find("rows", text.find("hints")), 4, "rose");
  CHECK_THAT(Refusal([&] { ParseJson(text); }), ContainsSubstring("rose"));
}

TEST_CASE("a definition in Protobuf uses only earlier symbols") {
  v1::Program message;
  ToProto(WithDefinitions(false), &message);
  v1::Definition& first = *message.mutable_graph()->mutable_definitions(0);
  first.mutable_quotient()->mutable_dividend()->mutable_terms(0)->set_symbols(0, first.symbol());
  CHECK_THAT(Refusal([&] { FromProto(message); }), ContainsSubstring("symbol"));
}

TEST_CASE("quotients cannot nest without end") {
  GraphBuilder g;
  Extent extent = g.Symbol("n");
  const auto nest = [&] {
    for (int i = 0; i < 100; ++i) extent = g.Divide(extent * extent, 2);
  };
  CHECK_THAT(Refusal(nest), ContainsSubstring("more than 64 symbols"));
}

TEST_CASE("a stride binds a symbol that it is a multiple of") {
  GraphBuilder g;
  g.Output("y", -g.Input("x", kF32, {"n", 3}));
  Program program = g.Build();
  const Extent pitch = AddStrideSymbol(program);
  const auto with = [&](const Extent& stride) {
    return WithStrides(program, std::vector<Shape>{{stride, 1}});
  };
  CHECK(HashOf(ThroughProtobuf(with(pitch * 4))) == HashOf(with(pitch * 4)));
  CHECK(HashOf(with(pitch * 4)) != HashOf(with(pitch)));
  CHECK_THAT(Refusal([&] { with(pitch + 1); }), ContainsSubstring("nothing binds it"));
}

}  // namespace
}  // namespace kiln::test
