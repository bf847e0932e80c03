#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kiln/codegen/event/expansion.h"

namespace kiln::event {

// One event's derivatives, by each of `parameters`, of a real function L of the scalar `value`.
// `seed` is dL/dRe + i dL/dIm. One reverse sweep gives them all.
std::vector<Expr> Gradient(const Expansion& expansion, ValueId value, const Complex& seed,
                           std::span<const uint32_t> parameters);

}  // namespace kiln::event
