#pragma once

#include "arrays.h"

namespace kiln::python {

struct GpuLaunch {
  const Kernel& kernel;
  const nb::tuple& results;
  std::span<const DLTensor> outputs;  // Their views.
  DLDevice gpu;
  bool has_torch;
  bool has_foreign;
  bool names_stream;  // The caller gave Loans::stream.
};

// Picks the stream, and runs the call there in order with the streams of its arrays' libraries.
void RunOnGpu(const GpuLaunch& launch, Call&& call, const LaunchOptions& options, Loans& loans);

}  // namespace kiln::python
