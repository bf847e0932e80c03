// Builds an RMS norm, compiles it (on KILN_SERVER if that is set) and runs it.

#include <kiln/client/client.h>
#include <kiln/graph/builder.h>

#include <array>
#include <iostream>

int main() try {
  kiln::GraphBuilder g;
  const auto x = g.Input("x", kiln::kF32, {"rows", 4});
  g.Output("y", x * Rsqrt(Mean(x * x, -1, kiln::kKeepDim) + 1e-6));

  kiln::Client client;
  const auto kernel = client.Compile(g.Build());

  const std::array<int64_t, 2> shape = {1, 4};
  const std::array<float, 4> input = {0, 6, 0, -8};
  std::array<float, 4> output{};
  kernel->Launch({kiln::DenseTensor(input.data(), kiln::kF32, shape)},
                 {kiln::DenseTensor(output.data(), kiln::kF32, shape)});
  for (const float value : output) std::cout << value << ' ';
  std::cout << '\n';
} catch (const kiln::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
