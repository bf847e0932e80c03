#pragma once

#include "kiln/codegen/product/cuda/results.h"
#include "kiln/codegen/product/cuda/tiling.h"

namespace kiln::cuda {

// For a unit other than wgmma, and for wgmma. With several parts, the result is a partial one.
void LaunchTiled(Launcher& launcher, const Multiplication& product, const Tiling& tiling);
void LaunchPipelined(Launcher& launcher, const Multiplication& product, const Tiling& tiling);

// A product of so few rows that computed weights go from memory to the tensor cores through
// registers alone. The result's columns are the weights' outer axis.
int MostStreamedRows(const Terms& terms, const Target& target, const Factor& weights,
                     int64_t batch);  // Or 0.
void LaunchStreamed(Launcher& launcher, const Factor& few, int most_rows, const Factor& weights,
                    const Result& result);

}  // namespace kiln::cuda
