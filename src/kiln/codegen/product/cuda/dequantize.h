#pragma once

#include <array>

#include "kiln/codegen/product/cuda/run.h"

namespace kiln::cuda {

// Two f32 terms rounded to bf16 or f16, in one word. It is absent unless they are small integers,
// each times a factor of that dtype, which 16-bit arithmetic makes in half the instructions and
// with the same bits: the integers are exact in it, and the product is exact in f32.
Value Dequantize(Scope& scope, const Run::Loaded& loaded, DType dtype, std::array<TermId, 2> pair);

}  // namespace kiln::cuda
