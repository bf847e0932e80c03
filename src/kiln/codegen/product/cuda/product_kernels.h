#pragma once

#include "kiln/codegen/product/cuda/results.h"
#include "kiln/codegen/product/cuda/tiling.h"

namespace kiln::cuda {

// The result's rows are the left factor's outer axis, and its columns the right's.
void LaunchTiled(Launcher& launcher, const Factor& left, const Factor& right, const Result& result,
                 const Tiling& tiling);

// A product of so few rows that computed weights go from memory to the tensor cores through
// registers alone. The result's columns are the weights' outer axis.
inline constexpr int kMostStreamedRows = 16;
bool CanStream(const Terms& terms, const Target& target, const Factor& weights, int64_t batch);
void LaunchStreamed(Launcher& launcher, const Factor& few, int most_rows, const Factor& weights,
                    const Result& result);

}  // namespace kiln::cuda
