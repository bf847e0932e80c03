#pragma once

#include "kiln/codegen/product/cuda/factor.h"

namespace kiln::cuda {

// How a product is cut up. A block takes `rows` by `columns` of the result, and one of `parts`
// parts of the sum, in steps of one panel's depth.
struct Tiling {
  Unit unit = Unit::kScalar;
  int rows = 0;
  int columns = 0;
  int warp_rows = 0;
  int warp_columns = 0;
  int stages = 0;
  int parts = 1;
  int cluster = 1;  // Blocks, one above another, that share their right tiles.
  // After so many steps the sums are set aside, so that their error grows slowly. 0 for never.
  int steps_per_subtotal = 0;

  int warps() const { return rows / warp_rows * (columns / warp_columns); }
};

// What the choice depends on. The sizes are typical ones.
struct TilingRequest {
  Unit unit = Unit::kScalar;
  Factor left;
  Factor right;
  int64_t batch = 1;
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t depth = 1;
  bool is_computed = false;  // Some factor passes through registers.
  bool is_rounded = false;   // See IsRounded.
};

// The tiling that a simple model of the chip finds fastest.
Tiling ChooseTiling(const Gpu& limits, const TilingRequest& request);

}  // namespace kiln::cuda
