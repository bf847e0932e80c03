#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <span>

namespace kiln::python {

// Fills `mask` as PyTorch's bernoulli_(p) would on the host, and advances the torch.Generator under
// its own lock. ATen draws one number at a time; this draws them in vectors.
void DrawBernoulli(nanobind::handle generator, double p, std::span<uint8_t> mask);

}  // namespace kiln::python
