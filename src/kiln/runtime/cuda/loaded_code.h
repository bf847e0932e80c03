#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "kiln/runtime/cuda/device.h"
#include "kiln/runtime/cuda/driver.h"
#include "kiln/runtime/cuda/fault_word.h"
#include "kiln/runtime/plan.h"

namespace kiln::cuda {

struct Code {
  Target target;
  std::vector<CudaModule> modules;
  std::vector<CudaKernel> kernels;
  std::vector<std::string> faults;
};

// A kernel's code on one GPU. It serves every context there.
struct LoadedCode {
  Device& device;
  std::vector<CUlibrary> libraries;
  std::vector<CUkernel> kernels;
  std::unique_ptr<FaultWord> fault;  // If the code can fault.
  // A CUDA graph refers to the code, and may outlive the kernel: it is never unloaded.
  std::atomic<bool> captured = false;
};

// The driver waits for all of the context's work before it loads or unloads code. So this is also
// when retired code is unloaded.
std::unique_ptr<LoadedCode> Load(const Code& code, Device& device);

// Sets the code aside. It calls no driver function, so freeing a kernel never waits.
void Retire(std::unique_ptr<LoadedCode> loaded);

// Waits for the GPU and unloads its retired code. Throws a fault that such code left unreported.
void WaitAndUnloadRetired(Device& device);

}  // namespace kiln::cuda
