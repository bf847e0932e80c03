#pragma once

#include <optional>
#include <span>

#include "kiln/codegen/product/cuda/multiply.h"
#include "kiln/codegen/tensor/terms.h"

// A soft cap takes the tanh of every score. Most lie near 0, where a short polynomial will do, so a
// warp tests a whole tile at once.
namespace kiln::cuda {

// The one f32 tanh through which the roots read that product, if it reads no other.
std::optional<TermId> FindCap(const Terms& terms, std::span<const TermId> roots, BufferId product);

void ApplyTanh(const Sums& sums);

// Multiplies by a constant's reciprocal where the term divides a product by it, as a cap does. The
// extra rounding is lost in that of weights to 16 bits.
TermId WithoutDivisions(Terms& terms, TermId term);

}  // namespace kiln::cuda
