#include "kiln/graph/event/event_kernel.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <set>

#include "kiln/base/format.h"
#include "kiln/codegen/event/event_program.h"
#include "kiln/codegen/event/schedule_events.h"
#include "kiln/graph/event/builder.h"
#include "kiln/graph/program.h"
#include "kiln/proto/event_proto.h"

namespace kiln {
namespace {

using Catch::Matchers::ContainsSubstring;
using namespace std::complex_literals;
using enum EventReduce;

EventKernel EveryInstruction() {
  EventBuilder e(kF32);
  const auto x = e.Column("x");
  const auto row = e.Column("row", kC64, {2});
  const auto p = e.Parameter();
  const auto m = e.Matrix({{Complex(x, p), 1i}, {e.Sum({x, p, -0.0}), e.Product({x, x, p})}});
  const auto v = Solve(MatMul(m, m), MatMul(m, e.Vector({PowI(x, -2), x / p})));
  const auto y = Dot(v, row) + v[1] + m(0, 1) + SolveRow(row, {p, 2});
  e.Output("slope", y, {.reduce = kSum, .weights = x, .gradient = {p, p}});
  e.Output("adjoint", SolveRowAdjointElement(row, 1, SubgroupReduce(SubgroupReduceOp::kMax, x, 4)));
  e.Output("select", Select(Popcount(ToU32(x)) + 1 > 2, x * (x < p), p));
  return e.Build();
}

EventKernel SolveOfSize(int64_t n) {
  EventBuilder e;
  const auto matrix = e.Column("a", kC128, {n, n});
  e.Output("x", Solve(matrix, e.Column("b", kC128, {n}))[0]);
  return e.Build();
}

Program Parse(std::string_view instructions, std::string_view output = R"("value": 0)") {
  return ParseJson(Format(R"({{"inputs": [{{"name": "x", "dtype": "f64", "shape": ["n"]}}],
      "instructions": [{{"op": "cached", "slot": 0}}, {}], "outputs": [{{"name": "y", {}}}]}})",
                          instructions, output));
}

TEST_CASE("every instruction survives JSON, Protobuf and canonicalizing twice") {
  const EventKernel kernel = EveryInstruction();
  std::set<std::string_view> names;
  for (const auto& instruction : kernel.instructions) names.insert(instruction.diagnostic_name());
  CHECK(names.size() == InstructionInfos().size());

  CHECK(ToJson(ParseJson(ToJson(kernel))) == ToJson(kernel));
  v1::EventKernel message;
  ToProto(kernel, &message);
  CHECK(ToJson(FromProto(message)) == ToJson(kernel));
  CHECK(ToJson(Canonicalize(Canonicalize(kernel))) == ToJson(Canonicalize(kernel)));
}

TEST_CASE("an instruction tells its operands and what it depends on") {
  const KernelInstruction solve{.op = InstructionOp::kSolve, .arguments = {4, 2}};
  std::vector<ValueId> visited;
  solve.for_each_operand([&](ValueId operand) { visited.push_back(operand); });
  CHECK(visited == std::vector<ValueId>{4, 2});
  CHECK(solve.event_dependence() == EventDependence::kOperands);
  CHECK(InfoOf(InstructionOp::kSolveRow).dependence == EventDependence::kEvent);
  CHECK(InfoOf(InstructionOp::kParameter).dependence == EventDependence::kInvariant);
}

TEST_CASE("subgroup ops go by their wire tags") {
  CHECK(InfoOf(SubgroupReduceOpFromTag(3)).name == "min");
  CHECK(InfoOf(SubgroupReduceOpFromTag(7)).bitwise);
  CHECK_THROWS_WITH(SubgroupReduceOpFromTag(0), ContainsSubstring("tag 0"));
  CHECK_THROWS_WITH(SubgroupReduceOpFromTag(259), ContainsSubstring("tag 259"));
}

TEST_CASE("the hash ignores spelling, and nothing else") {
  const auto hash = [](const char* name, const auto& formula) {
    EventBuilder e;
    const auto x = e.Column(name);
    e.Output(name, formula(x, e.Parameter()));
    return Hash(e.Build());
  };
  using terms::Term;
  const Digest base = hash("x", [](Term x, Term p) { return Sin(x) * p + 0.0; });
  CHECK(base == hash("other", [](Term x, Term p) {
          Exp(p);
          return x.builder().Sum({0.0, p * Sin(x)});
        }));
  CHECK(base != hash("x", [](Term x, Term p) { return Sin(x) * p + -0.0; }));
  CHECK(base != hash("x", [](Term x, Term p) {
          x.builder().Parameter();  // Unused, but a launch must give it.
          return Sin(x) * p + 0.0;
        }));
}

TEST_CASE("an error names the place and the cause") {
  const auto refuses = [](std::string_view instructions, const std::string& message) {
    CHECK_THROWS_WITH(Parse(instructions), ContainsSubstring(message));
  };
  refuses(R"({"op": "unary", "fn": "neg", "input": 1})",
          "instruction 1 (Unary): operand 1 is not an earlier value");
  refuses(R"({"op": "unary", "fn": "neg", "input": 0, "exponent": 2})", "unknown key");
  refuses(R"({"op": "parameter", "index": -1})", "instruction 1: index: -1 is not between");
  refuses(R"({"op": "parameter", "index": 4000000000})", "past the limit");
  refuses(R"({"op": "component", "input": 0, "index": 0})",
          "needs a vector, but value 0 is a real");
  refuses(R"({"op": "matrix", "rows": 65536, "cols": 65536, "elements": [0]})", "at most");
  CHECK_THROWS_WITH(Parse(R"({"op": "parameter", "index": 0})", R"("value": 0, "gradient": [1])"),
                    ContainsSubstring("output 'y': gradient index 1 is out of range"));
}

TEST_CASE("a gradient's invariant part is applied after the sum") {
  EventBuilder e;
  const auto x = e.Column("x");
  const auto parameters = e.Parameters(20);
  const auto rate = e.Product({parameters.begin(), parameters.end()});
  e.Output("slopes", Exp(rate * x), {.reduce = kSum, .gradient = parameters});
  const EventKernel kernel = e.Build();
  CHECK(event::EventProgram(kernel).sum_count() == 1);
}

TEST_CASE("the code for a large Solve does not grow with the matrix") {
  for (const char* target : {"host:x86-64-v4", "cuda:sm_90"}) {
    const auto size = [&](int64_t n) {
      return Schedule(SolveOfSize(n), Target::Parse(target)).kernels.at(0).code.size();
    };
    CHECK(size(200) < size(16) + 20);
  }
}

}  // namespace
}  // namespace kiln
