#include "kiln/runtime/cuda/loaded_code.h"

#include <array>
#include <mutex>
#include <optional>
#include <utility>

#include "kiln/runtime/cuda/context.h"

namespace kiln::cuda {
namespace {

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
  const DriverVersion version = VersionOfDriver();
  const bool own_target = TargetOf(device.ordinal()) == code.target;
  Fail(ErrorCode::kIncompatible,
       "GPU {} (sm_{}, driver for CUDA {}.{}) cannot run code for {}: {}; {}", device.ordinal(),
       device.sm(), version.major, version.minor, code.target.ToString(), driver.Describe(result),
       own_target ? "update the driver, or compile with an older NVRTC"
                  : "compile it for the target cuda");
}

void LoadInto(const Code& code, LoadedCode& loaded) {
  const Driver& driver = Driver::Get();
  Device& device = loaded.device;
  const auto check = [&](CUresult result) {
    if (result != CUDA_SUCCESS) RefuseCode(code, device, result);
  };
  const int sm = code.target.level;
  const bool cubin_suits = device.sm() / 10 == sm / 10 && device.sm() >= sm;
  for (const auto& [cubin, ptx] : code.modules) {
    CUlibrary library = nullptr;
    const std::string& image = cubin_suits && !cubin.empty() ? cubin : ptx;
    check(driver.cuLibraryLoadData(&library, image.c_str(), nullptr, nullptr, 0, nullptr, nullptr,
                                   0));
    loaded.libraries.push_back(library);
  }
  for (const CudaKernel& kernel : code.kernels) {
    CUkernel& handle = loaded.kernels.emplace_back();
    check(driver.cuLibraryGetKernel(&handle, loaded.libraries[kernel.module], kernel.name.c_str()));
    // Or the driver would put off the loading, and its wait, until the first launch.
    CUfunction function = nullptr;
    check(driver.cuKernelGetFunction(&function, handle));
    if (kernel.shared_bytes == 0) continue;
    // Needed once static and dynamic shared memory together pass 48 KiB.
    check(driver.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                      static_cast<int>(kernel.shared_bytes), handle,
                                      device.ordinal()));
  }
  if (!code.faults.empty()) loaded.fault = std::make_unique<FaultWord>(device, code.faults);
}

// What may still fault, or has, stays on the list.
void UnloadRetired(const Device& device) {
  Retired& retired = RetiredOn(device);
  std::unique_lock lock(retired.mutex);
  auto code = std::exchange(retired.code, {});
  lock.unlock();
  for (std::unique_ptr<LoadedCode>& loaded : code) {
    if (!loaded->captured) {
      for (CUlibrary library : std::exchange(loaded->libraries, {})) {
        Driver::Get().cuLibraryUnload(library);
      }
    }
    if (loaded->fault && (loaded->captured || loaded->fault->IsSet())) Retire(std::move(loaded));
  }
}

}  // namespace

std::unique_ptr<LoadedCode> Load(const Code& code, Device& device) {
  const ContextScope scope(device, nullptr);
  const CaptureExemption exemption;
  UnloadRetired(device);
  auto loaded = std::make_unique<LoadedCode>(device);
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

void WaitAndUnloadRetired(Device& device) {
  const ContextScope scope(device, nullptr);
  device.Wait();
  device.FreeDropped();
  UnloadRetired(device);
  Retired& retired = RetiredOn(device);
  const std::scoped_lock lock(retired.mutex);
  for (const std::unique_ptr<LoadedCode>& loaded : retired.code) {
    if (const auto fault = loaded->fault ? loaded->fault->Take() : std::nullopt) {
      Fail(ErrorCode::kFault, "{}, in a kernel that has since been freed", *fault);
    }
  }
}

}  // namespace kiln::cuda
