#pragma once

#include "kiln/runtime/cuda/device.h"
#include "kiln/runtime/executor.h"

// All repeats on a GPU take turns at a page of host memory. A launch's kernels may still write to
// their word after it has gone to another, which then only learns of its own exit a kernel later.
namespace kiln::cuda {

// Pinning may wait for the GPU, so it is done when code is loaded. Later calls do nothing.
void PinExitWords(Device& device);

ExitSignal NewExitSignal(Device& device);

}  // namespace kiln::cuda
