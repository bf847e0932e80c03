#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <utility>

#include "kiln/runtime/artifact.h"
#include "kiln/runtime/cuda/context.h"
#include "kiln/runtime/cuda/device.h"
#include "kiln/runtime/cuda/driver.h"
#include "kiln/runtime/cuda/exit_signal.h"
#include "kiln/runtime/cuda/loaded_code.h"
#include "kiln/runtime/executor.h"

namespace kiln {
namespace {

using cuda::Code;
using cuda::Device;
using cuda::Driver;
using cuda::LoadedCode;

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
    if (cuda::IsCapturing(stream_)) loaded.captured = true;
  }

  uint64_t Allocate(size_t bytes) override {
    const cuda::CaptureExemption exemption;
    CUdeviceptr address = 0;
    driver_.Check(driver_.cuMemAllocFromPoolAsync(&address, bytes, loaded_.device.Pool(), stream_),
                  "allocate scratch memory");
    return address;
  }
  void Release(uint64_t address) override {
    const cuda::CaptureExemption exemption;
    driver_.cuMemFreeAsync(address, stream_);
  }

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
    // They lie end to end, so the first address also serves a kernel that takes them as one array.
    for (uint64_t& argument : workspace_.arguments) addresses.push_back(&argument);
    thread_local std::vector<CUtensorMap> maps;
    maps.clear();
    for (const TensorMap& map : step.tensor_maps) maps.push_back(Encode(map, workspace_));
    for (CUtensorMap& map : maps) addresses.push_back(&map);
    const CudaKernel& kernel = code_.kernels[step.kernel];
    // The driver takes a kernel for a function, and finds the one in the stream's context.
    auto* function = reinterpret_cast<CUfunction>(loaded_.kernels[step.kernel]);
    CUlaunchAttribute early_start{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                  .value = {.programmaticStreamSerializationAllowed = 1}};
    const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(tasks),
                                .gridDimY = 1,
                                .gridDimZ = 1,
                                .blockDimX = kernel.threads,
                                .blockDimY = 1,
                                .blockDimZ = 1,
                                .sharedMemBytes = kernel.shared_bytes,
                                .hStream = stream_,
                                .attrs = &early_start,
                                .numAttrs = StartsEarly(code_.target) ? 1U : 0U};
    driver_.Check(driver_.cuLaunchKernelEx(&config, function, addresses.data(), nullptr),
                  "launch the kernel");
  }

  uint64_t fault_address() override { return loaded_.fault ? loaded_.fault->address() : 0; }
  uint64_t assertion_address() override {
    return loaded_.fault ? loaded_.fault->assertion_address() : 0;
  }
  ExitSignal NewExitSignal() override { return cuda::NewExitSignal(loaded_.device); }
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
  // Loading waits for the GPU, so it is done now if the caller is already using one.
  CudaExecutor(Code code, bool exits_early) : code_(std::move(code)), exits_early_(exits_early) {
    try {
      if (const std::optional<int> gpu = Driver::CurrentGpu()) LoadedOn(*gpu);
    } catch (const Error&) {
      return;  // The code may be meant for another GPU. A launch on this one will say why not.
    }
  }

  ~CudaExecutor() override {
    ForEachLoaded([](LoadedCode& loaded) { cuda::Retire(std::unique_ptr<LoadedCode>(&loaded)); });
  }

  void Run(const CheckedLaunch& launch) override {
    Poll();
    const cuda::ContextScope scope(Device::Get(launch.device), launch.options.stream);
    LoadedCode& loaded = LoadedOn(launch.device);
    CudaQueue queue(code_, loaded, launch);
    RunPlan(launch, queue);
  }

  void Wait() override {
    ForEachLoaded([](const LoadedCode& loaded) { cuda::WaitAndUnloadRetired(loaded.device); });
  }

  void Poll() override {
    if (code_.faults.empty()) return;
    ForEachLoaded([](LoadedCode& loaded) {
      if (const auto fault = loaded.fault->Take()) throw Error(ErrorCode::kFault, *fault);
    });
  }

  void AssertFaults(const std::string& label) override {
    if (code_.faults.empty()) return;
    const std::scoped_lock lock(mutex_);
    label_ = label;
    ForEachLoaded([&](LoadedCode& loaded) { loaded.fault->Assert(label); });
  }

 private:
  void ForEachLoaded(auto visit) {
    for (int ordinal = 0; ordinal < device_limit_; ++ordinal) {
      if (LoadedCode* loaded = loaded_[ordinal]) visit(*loaded);
    }
  }

  LoadedCode& LoadedOn(int ordinal) {
    Device& device = Device::Get(ordinal);
    if (LoadedCode* loaded = loaded_[ordinal]) return *loaded;
    const std::scoped_lock lock(mutex_);
    if (loaded_[ordinal] == nullptr) {
      std::unique_ptr<LoadedCode> loaded = cuda::Load(code_, device);
      if (exits_early_) cuda::PinExitWords(device);
      if (label_) loaded->fault->Assert(*label_);
      loaded_[ordinal] = loaded.release();
      device_limit_ = std::max<int>(device_limit_, ordinal + 1);
    }
    return *loaded_[ordinal];
  }

  Code code_;
  bool exits_early_;
  std::optional<std::string> label_;
  std::mutex mutex_;  // Held to load, and never to launch.
  std::array<std::atomic<LoadedCode*>, cuda::kMostDevices> loaded_{};
  std::atomic<int> device_limit_ = 0;
};

}  // namespace

std::unique_ptr<Executor> MakeCudaExecutor(Artifact& artifact) {
  const bool exits_early = std::ranges::any_of(artifact.plan.steps, [](const Step& step) {
    return step.kind == Step::Kind::kRepeat && !step.arguments.empty();
  });
  return std::make_unique<CudaExecutor>(
      Code{artifact.target, std::move(artifact.cuda_modules), std::move(artifact.cuda_kernels),
           artifact.plan.faults},
      exits_early);
}

}  // namespace kiln
