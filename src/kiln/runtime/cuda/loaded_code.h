#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "kiln/runtime/cuda/device.h"
#include "kiln/runtime/cuda/driver.h"
#include "kiln/runtime/plan.h"

namespace kiln::cuda {

struct Code {
  Target target;
  std::vector<CudaModule> modules;
  std::vector<CudaKernel> kernels;
  std::vector<std::string> faults;
};

// A kernel's code on one GPU.
struct LoadedCode {
  Device& device;
  std::vector<std::string> faults;
  std::vector<CUmodule> modules;
  std::vector<CUfunction> functions;
  uint32_t* fault_word = nullptr;
  // A CUDA graph refers to the code, and may outlive the kernel: it is never unloaded.
  std::atomic<bool> captured = false;

  // Clears a fault that has happened, and gives its message; else null.
  const std::string* TakeFault() const;
};

std::unique_ptr<LoadedCode> Load(const Code& code, Device& device);

// Sets the code aside, to be unloaded once the GPU has finished with it. It calls no driver
// function, since a kernel may be freed with launches still queued, or while a graph is captured.
void Retire(std::unique_ptr<LoadedCode> loaded);

// Whether so much code is retired that it is worth waiting for the GPU.
bool MuchIsRetired(const Device& device);

// Waits for the GPU and unloads its retired code. Throws a fault that such code left unreported.
void WaitAndUnloadRetired(Device& device);

}  // namespace kiln::cuda
