#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <utility>

#include "kiln/runtime/cuda/device.h"
#include "kiln/runtime/cuda/driver.h"
#include "kiln/runtime/executor.h"

namespace kiln {
namespace {

using cuda::Device;
using cuda::Driver;

// A fault whose kernel was freed before anyone saw it. The next launch of any kernel throws it.
std::atomic<std::string*> orphaned_fault = nullptr;

void ThrowOrphanedFault() {
  if (orphaned_fault.load(std::memory_order_relaxed) == nullptr) return;
  if (const std::unique_ptr<std::string> message{orphaned_fault.exchange(nullptr)}) {
    Fail(ErrorCode::kFault, "{}, in a kernel that has since been freed", *message);
  }
}

struct Code {
  Target target;
  std::vector<CudaModule> modules;
  std::vector<CudaKernel> kernels;
  std::vector<std::string> faults;
};

// A kernel's code on one GPU.
struct LoadedCode {
  Device& device;
  std::vector<CUmodule> modules;
  std::vector<CUfunction> functions;
  uint32_t* fault_word = nullptr;
  // A CUDA graph refers to the code, and may outlive the kernel: it is never unloaded.
  std::atomic<bool> captured = false;

  uint32_t TakeFault() const {
    if (fault_word == nullptr) return 0;
    const std::atomic_ref word(*fault_word);
    return word.load(std::memory_order_relaxed) == 0 ? 0 : word.exchange(0);
  }
};

[[noreturn]] void RefuseCode(const Code& code, const Device& device, CUresult result) {
  const Driver& driver = Driver::Get();
  // The range from 200 holds the errors of images and of the PTX compiler.
  const bool about_code = result == CUDA_ERROR_INVALID_VALUE || result / 100 == 2;
  if (!about_code) driver.Throw(result, "load the kernel");
  int version = 0;
  driver.cuDriverGetVersion(&version);
  const bool own_target = cuda::TargetOf(device.ordinal()) == code.target;
  Fail(ErrorCode::kIncompatible,
       "GPU {} (sm_{}, driver for CUDA {}.{}) cannot run code for {}: {}; {}", device.ordinal(),
       device.sm(), version / 1000, version % 1000 / 10, code.target.ToString(),
       driver.Describe(result),
       own_target ? "update the driver, or compile with an older NVRTC"
                  : "compile it for the target cuda");
}

void Load(const Code& code, LoadedCode& loaded) {
  const Driver& driver = Driver::Get();
  Device& device = loaded.device;
  const cuda::ContextScope scope(device.context());
  const cuda::CaptureExemption exemption;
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

void Unload(const Code& code, LoadedCode& loaded) noexcept try {
  const cuda::ContextScope scope(loaded.device.context());
  const cuda::CaptureExemption exemption;
  // Unloading waits for the module's launches, so their faults are in by the end of it.
  if (!loaded.captured) {
    for (CUmodule module : loaded.modules) Driver::Get().cuModuleUnload(module);
  }
  if (const uint32_t word = loaded.TakeFault(); word != 0) {
    delete orphaned_fault.exchange(new std::string(FaultMessage(code.faults, word)));
  }
  if (loaded.fault_word != nullptr && !loaded.captured) {
    loaded.device.ReturnFaultWord(loaded.fault_word);
  }
} catch (const Error&) {
  return;  // The driver has shut down, or belongs to the parent process: nothing is left to free.
}

// This only fills in the structure, so it is quick, and allowed while a stream is being captured.
CUtensorMap Encode(const TensorMap& map, const Workspace& workspace) {
  std::array<cuuint64_t, TensorMap::kMostAxes> shape{};
  std::array<cuuint64_t, TensorMap::kMostAxes> strides{};
  const auto value_of = [&](Slot slot) { return workspace.table[slot]; };
  std::ranges::transform(map.shape, shape.begin(), value_of);
  std::ranges::transform(map.strides, strides.begin(), value_of);
  const std::array box{TensorMap::kRowBytes / map.element_bytes, map.box_rows, 1U, 1U, 1U};
  const std::array steps{1U, 1U, 1U, 1U, 1U};
  const uint64_t address = workspace.arguments[map.argument];

  const Driver& driver = Driver::Get();
  CUtensorMap encoded;
  const CUresult result = driver.cuTensorMapEncodeTiled(
      &encoded,
      map.element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
      map.shape.size(), reinterpret_cast<void*>(address), shape.data(), strides.data(), box.data(),
      steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  driver.Check(result, "describe a tensor to the copy engine");
  return encoded;
}

class CudaQueue final : public Queue {
 public:
  CudaQueue(const Code& code, LoadedCode& loaded, const CheckedLaunch& launch)
      : code_(code),
        loaded_(loaded),
        workspace_(launch.workspace),
        stream_(static_cast<CUstream>(launch.options.stream)) {
    if (stream_ == nullptr) return;  // The default stream cannot be captured.
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    driver_.Check(driver_.cuStreamIsCapturing(stream_, &status), "use the stream");
    if (status != CU_STREAM_CAPTURE_STATUS_NONE) loaded.captured = true;
  }

  uint64_t Allocate(size_t bytes) override {
    CUdeviceptr address = 0;
    driver_.Check(driver_.cuMemAllocFromPoolAsync(&address, bytes, loaded_.device.Pool(), stream_),
                  "allocate scratch memory");
    return address;
  }
  void Release(uint64_t address) override { driver_.cuMemFreeAsync(address, stream_); }

  void Copy(uint64_t to, uint64_t from, size_t bytes) override {
    driver_.Check(driver_.cuMemcpyAsync(to, from, bytes, stream_), "copy a tensor");
  }
  void Zero(uint64_t address, size_t bytes) override {
    driver_.Check(driver_.cuMemsetD8Async(address, 0, bytes, stream_), "clear a buffer");
  }

  void Launch(const Step& step, int64_t tasks) override {
    if (tasks > INT32_MAX) Invalid("the launch needs {} blocks; a GPU allows 2^31 - 1", tasks);
    std::vector<void*>& addresses = workspace_.argument_addresses;
    addresses.clear();
    for (uint64_t& argument : workspace_.arguments) addresses.push_back(&argument);
    thread_local std::vector<CUtensorMap> maps;
    maps.clear();
    for (const TensorMap& map : step.tensor_maps) maps.push_back(Encode(map, workspace_));
    for (CUtensorMap& map : maps) addresses.push_back(&map);
    const CudaKernel& kernel = code_.kernels[step.kernel];
    driver_.Check(
        driver_.cuLaunchKernel(loaded_.functions[step.kernel], tasks, 1, 1, kernel.threads, 1, 1,
                               kernel.shared_bytes, stream_, addresses.data(), nullptr),
        "launch the kernel");
  }

  uint64_t fault_address() override { return reinterpret_cast<uint64_t>(loaded_.fault_word); }
  uint64_t spare_address() override { return loaded_.device.spare_address(); }

 private:
  const Driver& driver_ = Driver::Get();
  const Code& code_;
  LoadedCode& loaded_;
  Workspace& workspace_;
  CUstream stream_;
};

class CudaExecutor final : public Executor {
 public:
  explicit CudaExecutor(Code code) : code_(std::move(code)) {}

  ~CudaExecutor() override {
    ForEachLoaded([this](LoadedCode& loaded) {
      Unload(code_, loaded);
      delete &loaded;
    });
  }

  void Run(const CheckedLaunch& launch) override {
    Poll();
    LoadedCode& loaded = LoadedOn(launch.device);
    const cuda::ContextScope scope(loaded.device.context());
    CudaQueue queue(code_, loaded, launch);
    RunPlan(launch, queue);
  }

  void Wait() override {
    ForEachLoaded([](const LoadedCode& loaded) { loaded.device.Wait(); });
  }

  void Poll() override {
    ThrowOrphanedFault();
    if (code_.faults.empty()) return;
    ForEachLoaded([this](const LoadedCode& loaded) {
      Driver::Get();  // A forked process must not touch pinned memory.
      if (const uint32_t word = loaded.TakeFault(); word != 0) {
        throw Error(ErrorCode::kFault, FaultMessage(code_.faults, word));
      }
    });
  }

 private:
  void ForEachLoaded(auto visit) {
    for (int ordinal = 0; ordinal < device_limit_; ++ordinal) {
      if (LoadedCode* loaded = loaded_[ordinal]) visit(*loaded);
    }
  }

  LoadedCode& LoadedOn(int ordinal) {
    if (ordinal >= 0 && ordinal < device_limit_ && loaded_[ordinal] != nullptr) {
      return *loaded_[ordinal];
    }
    Device& device = Device::Get(ordinal);
    const std::scoped_lock lock(mutex_);
    if (loaded_[ordinal] == nullptr) {
      auto loaded = std::make_unique<LoadedCode>(device);
      try {
        Load(code_, *loaded);
      } catch (...) {
        Unload(code_, *loaded);
        throw;
      }
      loaded_[ordinal] = loaded.release();
      device_limit_ = std::max<int>(device_limit_, ordinal + 1);
    }
    return *loaded_[ordinal];
  }

  Code code_;
  std::mutex mutex_;  // Held to load, and never to launch.
  std::array<std::atomic<LoadedCode*>, cuda::kMostDevices> loaded_{};
  std::atomic<int> device_limit_ = 0;
};

}  // namespace

std::unique_ptr<Executor> MakeCudaExecutor(Artifact& artifact) {
  return std::make_unique<CudaExecutor>(Code{artifact.target, std::move(artifact.cuda_modules),
                                             std::move(artifact.cuda_kernels),
                                             artifact.plan.faults});
}

}  // namespace kiln
