#pragma once

#include <array>
#include <functional>

#include "kiln/codegen/product/cuda/results.h"

// The folds of an epilogue, each of which sums runs of kSummedRun elements.
namespace kiln::cuda {

// `pairs` are a thread's values in two fragments that start at the corner: the upper pair and the
// lower of the first, then of the second.
void WriteRunSums(KernelBuilder& b, const Terms& terms, const Result& result, const Stage& fold,
                  const Corner& corner, const std::array<Value, 4>& pairs);

// For a kernel that cannot do that: makes the epilogue store the values themselves. Call what this
// returns after the product's launch, to sum them.
std::function<void()> TakeOutRunSums(Launcher& launcher, Result& result);

}  // namespace kiln::cuda
