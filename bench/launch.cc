// Prints the microseconds that Kernel::Launch takes to double a host vector of that many floats.

#include <algorithm>
#include <array>
#include <chrono>
#include <iostream>
#include <string>

#include "kiln/client/client.h"
#include "kiln/graph/builder.h"
#include "kiln/runtime/array.h"

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: launch_bench ELEMENTS\n";
    return 2;
  }
  const std::array<int64_t, 1> shape = {std::stoll(argv[1])};
  kiln::GraphBuilder g;
  g.Output("y", g.Input("x", kiln::kF32, {"n"}) * 2.0);
  const auto kernel = kiln::Client().Compile(g.Build());
  const kiln::Array x(kiln::kF32, shape);
  const kiln::Array y(kiln::kF32, shape);
  std::ranges::fill(x.elements<float>(), 1.0F);

  const int64_t calls = 1 + 50'000'000 / (shape[0] + 1000);
  auto best = std::chrono::duration<double, std::micro>::max();
  for (int batch = 0; batch < 5; ++batch) {
    const auto start = std::chrono::steady_clock::now();
    for (int64_t call = 0; call < calls; ++call) kernel->Launch({x.view()}, {y.view()});
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  std::cout << best.count() / static_cast<double>(calls) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
