#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace kiln::python {

// Fills `mask` as PyTorch's bernoulli_(p) would on the host, and advances `generator`, which holds
// the bytes of Generator.get_state(). ATen draws one number at a time; this draws them in vectors.
void DrawBernoulli(std::span<std::byte> generator, double p, std::span<uint8_t> mask);

}  // namespace kiln::python
