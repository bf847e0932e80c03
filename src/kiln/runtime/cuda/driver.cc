#include "kiln/runtime/cuda/driver.h"

#include <dlfcn.h>

#include "kiln/runtime/fork.h"

namespace kiln::cuda {
namespace {

template <typename Function>
void Bind(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr) {
    Fail(ErrorCode::kUnavailable, "the NVIDIA driver lacks {}: update it to version 525 or later",
         name);
  }
}

Driver Load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    Fail(ErrorCode::kUnavailable,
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
    Fail(ErrorCode::kUnavailable,
         "cannot start CUDA: {}; check nvidia-smi and CUDA_VISIBLE_DEVICES",
         driver.Describe(result));
  }
  driver.fork_depth = ForkDepth();
  return driver;
}

}  // namespace

const Driver& Driver::Get() {
  static const Driver driver = Load();
  if (driver.fork_depth != ForkDepth()) {
    Fail(ErrorCode::kUnavailable,
         "CUDA cannot be used in a process that was forked after it started: spawn the process "
         "instead");
  }
  return driver;
}

const char* Driver::Describe(CUresult result) const {
  const char* text = nullptr;
  return cuGetErrorString(result, &text) == CUDA_SUCCESS ? text : "unknown error";
}

void Driver::Throw(CUresult result, std::string_view action) const {
  Fail(result == CUDA_ERROR_OUT_OF_MEMORY ? ErrorCode::kUnavailable : ErrorCode::kInternal,
       "cannot {}: {} (CUDA error {})", action, Describe(result), static_cast<int>(result));
}

ContextScope::ContextScope(CUcontext context) {
  CUcontext current = nullptr;
  driver_.Check(driver_.cuCtxGetCurrent(&current), "read the current context");
  if (current == context) return;
  driver_.Check(driver_.cuCtxPushCurrent(context), "switch to the GPU's context");
  pushed_ = true;
}

ContextScope::~ContextScope() {
  CUcontext popped = nullptr;
  if (pushed_) driver_.cuCtxPopCurrent(&popped);
}

}  // namespace kiln::cuda
