#pragma once

#include <cuda.h>

#include <optional>
#include <string_view>

#include "kiln/base/error.h"

// cuda.h renames many of these, such as cuMemAlloc to cuMemAlloc_v2. The members and the symbols
// that they are loaded from follow suit.
#define KILN_CUDA_FUNCTIONS(X) \
  X(cuCtxGetCurrent)           \
  X(cuCtxPopCurrent)           \
  X(cuCtxPushCurrent)          \
  X(cuCtxSynchronize)          \
  X(cuDeviceGet)               \
  X(cuDeviceGetAttribute)      \
  X(cuDeviceGetCount)          \
  X(cuDevicePrimaryCtxRetain)  \
  X(cuDriverGetVersion)        \
  X(cuEventCreate)             \
  X(cuEventDestroy)            \
  X(cuEventRecord)             \
  X(cuEventSynchronize)        \
  X(cuGetErrorString)          \
  X(cuInit)                    \
  X(cuKernelGetFunction)       \
  X(cuKernelSetAttribute)      \
  X(cuLaunchKernelEx)          \
  X(cuLibraryGetKernel)        \
  X(cuLibraryLoadData)         \
  X(cuLibraryUnload)           \
  X(cuMemAlloc)                \
  X(cuMemAllocFromPoolAsync)   \
  X(cuMemFree)                 \
  X(cuMemFreeAsync)            \
  X(cuMemHostGetDevicePointer) \
  X(cuMemHostRegister)         \
  X(cuMemPoolCreate)           \
  X(cuMemPoolSetAttribute)     \
  X(cuMemcpy)                  \
  X(cuMemcpyAsync)             \
  X(cuMemsetD8Async)           \
  X(cuStreamGetCtx)            \
  X(cuStreamIsCapturing)       \
  X(cuStreamSynchronize)       \
  X(cuStreamWaitEvent)         \
  X(cuTensorMapEncodeTiled)    \
  X(cuThreadExchangeStreamCaptureMode)

namespace kiln::cuda {

// The CUDA driver's entry points.
struct Driver {
  // Loads and starts the driver on first use. Throws kUnavailable if there is none, or if this
  // process was forked after that.
  static const Driver& Get();
  // For a process that has called Get(): false in a fork of it.
  static bool IsUsable();
  // The GPU of this thread's current context, if it has one. It never starts the driver.
  static std::optional<int> CurrentGpu();

  // Throws unless `result` is success. `action` completes "cannot ...".
  void Check(CUresult result, std::string_view action) const {
    if (result != CUDA_SUCCESS) Throw(result, action);
  }
  [[noreturn]] void Throw(CUresult result, std::string_view action) const;
  const char* Describe(CUresult result) const;

#define KILN_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  KILN_CUDA_FUNCTIONS(KILN_DECLARE)
#undef KILN_DECLARE

  int fork_depth = 0;
};

// Lets this thread load and allocate while a CUDA graph is being captured, by it or by another.
class CaptureExemption {
 public:
  CaptureExemption() { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }
  CaptureExemption(const CaptureExemption&) = delete;
  CaptureExemption& operator=(const CaptureExemption&) = delete;
  ~CaptureExemption() { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  const Driver& driver_ = Driver::Get();
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace kiln::cuda
