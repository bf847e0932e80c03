// The C++ fragments of graph-format.md, gradients.md and event-kernels.md, each in a function.
// The program prints their graphs, as a JSON list.

#include <complex>
#include <iostream>

#include "kiln/graph/builder.h"
#include "kiln/graph/event/builder.h"
#include "kiln/graph/gradient.h"
#include "kiln/graph/program.h"

using namespace std::complex_literals;

kiln::Graph Norm() {
  kiln::GraphBuilder g;
  auto x = g.Input("x", kiln::kBF16, {"rows", 4096});
  g.Output("y", x * Rsqrt(Mean(x * x, -1, kiln::kKeepDim) + 1e-6));
  kiln::Graph graph = g.Build();
  return graph;
}

kiln::Graph Recurrence() {
  kiln::GraphBuilder g;
  auto init = g.Input("init", kiln::kF32, {});
  auto decay = g.Input("decay", kiln::kF32, {"steps"});
  auto input = g.Input("input", kiln::kF32, {"steps"});
  auto [states, last] =
      Scan(init, {decay, input}, g.Symbol("steps"), [](auto state, const auto& row) {
        auto next = row[0] * state + row[1];
        return kiln::ops::ScanStep{.next = next, .y = next};
      });
  g.Output("states", states);
  g.Output("last", last);
  return g.Build();
}

kiln::Graph Backward() {
  kiln::GraphBuilder g;
  auto x = g.Input("x", kiln::kF32, {"n"});
  g.Output("y", x * g.Input("w", kiln::kF32, {"n"}));
  const kiln::Graph graph = g.Build();
  kiln::Graph backward = kiln::Gradient(graph, std::vector<std::string>{"x", "w"});
  return backward;
}

kiln::EventKernel Slopes() {
  kiln::EventBuilder e;
  auto s = e.Column("s");
  auto mass = e.Parameter(), width = e.Parameter();
  auto intensity = NormSqr(1 / (mass * mass - s - 1i * mass * width));
  e.Output("slopes", intensity, {.reduce = kiln::EventReduce::kNll, .gradient = {mass, width}});
  kiln::EventKernel kernel = e.Build();
  return kernel;
}

int main() {
  for (const char* mark = "["; const kiln::Program& program : std::vector<kiln::Program>{
                                   Norm(), Recurrence(), Backward(), Slopes()}) {
    std::cout << mark << kiln::ToJson(program);
    mark = ",";
  }
  std::cout << "]\n";
}
