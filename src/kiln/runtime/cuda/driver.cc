#include "kiln/runtime/cuda/driver.h"

#include <dlfcn.h>

#include <atomic>

#include "kiln/runtime/cuda/device.h"
#include "kiln/runtime/fork.h"
#include "kiln/runtime/memory.h"

namespace kiln::cuda {
namespace {

constexpr const char* kLibrary = "libcuda.so.1";

template <typename Function>
void Bind(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr) {
    Fail(ErrorCode::kUnavailable, "the NVIDIA driver lacks {}: update it to version 525 or later",
         name);
  }
}

Driver Load() {
  void* library = dlopen(kLibrary, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw NoGpu(
        "no NVIDIA driver was found (libcuda.so.1): use the target host, or name a GPU such as "
        "cuda:sm_90 to compile without running");
  }
  Driver driver;
#define KILN_STRING(name) #name
#define KILN_BIND(name) Bind(library, KILN_STRING(name), driver.name);
  KILN_CUDA_FUNCTIONS(KILN_BIND)
#undef KILN_BIND
#undef KILN_STRING
  if (const CUresult result = driver.cuInit(0); result != CUDA_SUCCESS) {
    const std::string message =
        Format("cannot start CUDA: {}; check nvidia-smi and CUDA_VISIBLE_DEVICES",
               driver.Describe(result));
    if (result == CUDA_ERROR_NO_DEVICE) throw NoGpu(message);
    throw Error(ErrorCode::kUnavailable, message);
  }
  driver.fork_depth = ForkDepth();
  return driver;
}

const Driver& Loaded() {
  static const Driver driver = Load();
  return driver;
}

}  // namespace

bool Driver::IsUsable() { return Loaded().fork_depth == ForkDepth(); }

const Driver& Driver::Get() {
  if (!IsUsable()) {
    Fail(ErrorCode::kUnavailable,
         "CUDA cannot be used in a process that was forked after it started: spawn the process "
         "instead");
  }
  return Loaded();
}

std::optional<int> Driver::CurrentGpu() {
  static std::atomic<decltype(&::cuCtxGetDevice)> get_device = nullptr;
  if (get_device == nullptr) {
    void* library = dlopen(kLibrary, RTLD_NOW | RTLD_NOLOAD);
    if (library == nullptr) return std::nullopt;
    get_device = reinterpret_cast<decltype(&::cuCtxGetDevice)>(dlsym(library, "cuCtxGetDevice"));
  }
  CUdevice device = 0;
  const bool is_known = get_device != nullptr && get_device.load()(&device) == CUDA_SUCCESS;
  return is_known ? std::optional(device) : std::nullopt;
}

const char* Driver::Describe(CUresult result) const {
  const char* text = nullptr;
  return cuGetErrorString(result, &text) == CUDA_SUCCESS ? text : "unknown error";
}

void Driver::Throw(CUresult result, std::string_view action) const {
  const std::string message =
      Format("cannot {}: {} (CUDA error {})", action, Describe(result), static_cast<int>(result));
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory(message);
  throw Error(result == CUDA_ERROR_ASSERT ? ErrorCode::kFault : ErrorCode::kInternal, message);
}

}  // namespace kiln::cuda
