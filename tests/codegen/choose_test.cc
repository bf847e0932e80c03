#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "kiln/codegen/pipeline.h"
#include "kiln/graph/builder.h"
#include "kiln/graph/program.h"
#include "tests/codegen/handmade.h"

namespace kiln::test {
namespace {

using Catch::Matchers::ContainsSubstring;
using ops::Value;

Graph GraphOf(const std::vector<GraphBuilder::Dimension>& shape, Value (*formula)(Value)) {
  GraphBuilder g;
  g.Output("y", formula(g.Input("x", kF32, shape)));
  return std::get<Graph>(Canonicalize(g.Build()));
}

Value RowSums(Value x) { return Sum(x, -1); }
Value Centred(Value x) { return x - Mean(x, -1, kKeepDim); }

// Those of the first kernel.
std::vector<Candidate> CandidatesOf(const Graph& graph, const Target& target) {
  std::vector<Candidate> first;
  Schedule(graph, target, [&](std::span<const Candidate> candidates) {
    if (first.empty()) first.assign(candidates.begin(), candidates.end());
    return 0;
  });
  return first;
}

TEST_CASE("each candidate reads back as it prints, and the cheapest comes first") {
  const Target target = Target::Parse(GENERATE(kGpu, kAvx2));
  const Graph graph = GENERATE(
      GraphOf({1000, 5001}, Centred), GraphOf({100'000, 3}, [](Value x) { return Sum(x, 0); }),
      GraphOf({300, 5, 700}, [](Value x) { return Permute(x, {2, 1, 0}); }));
  const std::vector<Candidate> candidates = CandidatesOf(graph, target);
  CHECK(candidates.size() > 1);
  CHECK(std::ranges::is_sorted(candidates, {}, &Candidate::cost));
  CHECK(std::ranges::all_of(candidates, [](const Candidate& x) {
    return x.microseconds > 0 && ParseSchedule(ToString(x.schedule)) == x.schedule;
  }));
}

TEST_CASE("a schedule's text is refused with the word that is wrong") {
  CHECK_THROWS_WITH(ParseSchedule("diagonals"), ContainsSubstring("diagonals"));
  CHECK_THROWS_WITH(ParseSchedule("rows depth=2"), ContainsSubstring("depth=2"));
  CHECK_THROWS_WITH(ParseSchedule("rows lanes=many"), ContainsSubstring("lanes=many"));
}

TEST_CASE("a candidate can be forced, and nothing else") {
  const Target target = Target::Parse(GENERATE(kGpu, kAvx2));
  const Graph graph = GraphOf({64, 20'000}, RowSums);
  const KernelSchedule slowest = CandidatesOf(graph, target).back().schedule;
  CHECK(Schedule(graph, target, Force({slowest})).summaries[0].schedule == ToString(slowest));
  CHECK_THROWS_WITH(Schedule(graph, target, Force({ParseSchedule("tiles")})),
                    ContainsSubstring("not a candidate"));
}

TEST_CASE("few long rows are split, and many short ones are not") {
  const Target target = Target::Parse(GENERATE(kGpu, kAvx2));
  CHECK(CandidatesOf(GraphOf({1, 1 << 25}, RowSums), target)[0].schedule.part != 0);
  CHECK(CandidatesOf(GraphOf({1 << 17, 256}, RowSums), target)[0].schedule.part == 0);
}

TEST_CASE("a symbolic batch gets a case for few rows") {
  const Target target = Target::Parse(GENERATE(kGpu, kAvx2));
  const ScheduledProgram program = Schedule(GraphOf({"rows", 1 << 20}, RowSums), target);
  CHECK(std::ranges::any_of(program.summaries, [](const KernelSummary& kernel) {
    return kernel.schedule.find("part=") != std::string::npos;
  }));
}

TEST_CASE("a kernel is named after what it does") {
  const auto name_of = [](Value (*formula)(Value)) {
    return Schedule(GraphOf({512, 512}, formula), Target::Parse(kGpu)).summaries[0].name;
  };
  CHECK(name_of([](Value x) { return Sum(Exp(x), -1); }) == "exp_sum");
  CHECK(name_of([](Value x) { return CumSum(x, 1); }) == "cumsum");
}

}  // namespace
}  // namespace kiln::test
