#include "kiln/runtime/cuda/loaded_code.h"

#include <array>
#include <mutex>
#include <optional>
#include <utility>

#include "kiln/runtime/executor.h"

namespace kiln::cuda {
namespace {

constexpr size_t kMostRetired = 32;

struct Retired {
  std::mutex mutex;
  std::vector<std::unique_ptr<LoadedCode>> code;
};

Retired& RetiredOn(const Device& device) {
  // Never freed, since a kernel in another static may be retired at exit.
  static auto& retired = *new std::array<Retired, kMostDevices>;
  return retired[device.ordinal()];
}

[[noreturn]] void RefuseCode(const Code& code, const Device& device, CUresult result) {
  const Driver& driver = Driver::Get();
  // The range from 200 holds the errors of images and of the PTX compiler.
  const bool about_code = result == CUDA_ERROR_INVALID_VALUE || result / 100 == 2;
  if (!about_code) driver.Throw(result, "load the kernel");
  int version = 0;
  driver.cuDriverGetVersion(&version);
  const bool own_target = TargetOf(device.ordinal()) == code.target;
  Fail(ErrorCode::kIncompatible,
       "GPU {} (sm_{}, driver for CUDA {}.{}) cannot run code for {}: {}; {}", device.ordinal(),
       device.sm(), version / 1000, version % 1000 / 10, code.target.ToString(),
       driver.Describe(result),
       own_target ? "update the driver, or compile with an older NVRTC"
                  : "compile it for the target cuda");
}

void LoadInto(const Code& code, LoadedCode& loaded) {
  const Driver& driver = Driver::Get();
  Device& device = loaded.device;
  const ContextScope scope(device.context());
  const CaptureExemption exemption;
  const int sm = code.target.level;
  const bool cubin_suits = device.sm() / 10 == sm / 10 && device.sm() >= sm;
  for (const auto& [cubin, ptx] : code.modules) {
    CUmodule module = nullptr;
    const std::string& image = cubin_suits && !cubin.empty() ? cubin : ptx;
    const CUresult result = driver.cuModuleLoadData(&module, image.c_str());
    if (result != CUDA_SUCCESS) RefuseCode(code, device, result);
    loaded.modules.push_back(module);
  }
  for (const CudaKernel& kernel : code.kernels) {
    CUfunction& function = loaded.functions.emplace_back();
    driver.Check(
        driver.cuModuleGetFunction(&function, loaded.modules[kernel.module], kernel.name.c_str()),
        "find the kernel in its module");
    if (kernel.shared_bytes == 0) continue;
    // Needed once static and dynamic shared memory together pass 48 KiB.
    const CUresult result =
        driver.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                  static_cast<int>(kernel.shared_bytes));
    if (result != CUDA_SUCCESS) RefuseCode(code, device, result);
  }
  if (!code.faults.empty()) loaded.fault_word = device.TakeFaultWord();
}

}  // namespace

const std::string* LoadedCode::TakeFault() const {
  if (fault_word == nullptr) return nullptr;
  Driver::Get();  // It throws in a forked process, which must not touch pinned memory.
  const std::atomic_ref word(*fault_word);
  const uint32_t fault = word.load(std::memory_order_relaxed) == 0 ? 0 : word.exchange(0);
  return fault == 0 ? nullptr : &FaultMessage(faults, fault);
}

std::unique_ptr<LoadedCode> Load(const Code& code, Device& device) {
  auto loaded = std::make_unique<LoadedCode>(device, code.faults);
  try {
    LoadInto(code, *loaded);
  } catch (...) {
    Retire(std::move(loaded));
    throw;
  }
  return loaded;
}

void Retire(std::unique_ptr<LoadedCode> loaded) {
  Retired& retired = RetiredOn(loaded->device);
  const std::scoped_lock lock(retired.mutex);
  retired.code.push_back(std::move(loaded));
}

bool MuchIsRetired(const Device& device) {
  Retired& retired = RetiredOn(device);
  const std::scoped_lock lock(retired.mutex);
  return retired.code.size() >= kMostRetired;
}

void WaitAndUnloadRetired(Device& device) {
  Retired& retired = RetiredOn(device);
  std::unique_lock lock(retired.mutex);
  const auto finished = std::exchange(retired.code, {});
  lock.unlock();
  device.Wait();

  const ContextScope scope(device.context());
  std::optional<std::string> fault;
  for (const std::unique_ptr<LoadedCode>& loaded : finished) {
    if (const std::string* message = loaded->TakeFault()) fault = *message;
    if (loaded->captured) continue;
    for (CUmodule module : loaded->modules) Driver::Get().cuModuleUnload(module);
    if (loaded->fault_word != nullptr) device.ReturnFaultWord(loaded->fault_word);
  }
  if (fault) Fail(ErrorCode::kFault, "{}, in a kernel that has since been freed", *fault);
}

}  // namespace kiln::cuda
