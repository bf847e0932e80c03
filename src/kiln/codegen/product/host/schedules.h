#pragma once

#include "kiln/codegen/product/product.h"

// The host's three ways to multiply. Each takes a product of f32, f64 or wide integers, and adds
// launches that do nothing unless `runs`, which is 0 or 1, is 1.
namespace kiln {

// Packs b into panels that stay in the cache, and passes strips of a over them. It alone takes
// groups.
void MultiplyPacked(Launcher& launcher, const Product& product, const Extent& runs);

// For few rows, with b contiguous along n: reads b once, in long runs, where it lies.
void MultiplyStreamed(Launcher& launcher, const Product& product, const Extent& runs);

// For few rows, with b contiguous along k in so many phases: the lanes lie along k. The rows are
// taken `tile_rows` at a time.
void MultiplyAsDots(Launcher& launcher, const Product& product, const Extent& runs, int phases,
                    int tile_rows);

}  // namespace kiln
