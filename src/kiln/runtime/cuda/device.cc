#include "kiln/runtime/cuda/device.h"

#include <algorithm>
#include <array>

#include "kiln/runtime/artifact.h"
#include "kiln/runtime/cuda/driver.h"

namespace kiln::cuda {
namespace {

constexpr int kOldestSm = 75;

CUdevice HandleOf(int ordinal) {
  const Driver& driver = Driver::Get();
  int count = 0;
  driver.Check(driver.cuDeviceGetCount(&count), "count the GPUs");
  if (ordinal < 0 || ordinal >= std::min(count, kMostDevices)) {
    Fail(ErrorCode::kUnavailable, "there is no GPU {}: this process sees {}", ordinal, count);
  }
  CUdevice handle = 0;
  driver.Check(driver.cuDeviceGet(&handle, ordinal), "open the GPU");
  return handle;
}

int SmOf(int ordinal) {
  const Driver& driver = Driver::Get();
  const auto attribute = [&, handle = HandleOf(ordinal)](CUdevice_attribute which) {
    int value = 0;
    driver.Check(driver.cuDeviceGetAttribute(&value, which, handle), "describe the GPU");
    return value;
  };
  return 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
         attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

}  // namespace

Target TargetOf(int ordinal) {
  const int sm = SmOf(ordinal);
  for (int level = sm; level >= kOldestSm; --level) {
    try {
      return Target::Parse(Format("cuda:sm_{}", level));
    } catch (const Error&) {
      continue;  // A GPU that is newer than kiln runs an older one's PTX.
    }
  }
  Fail(ErrorCode::kIncompatible, "GPU {} is sm_{}, but kiln needs sm_{} or later", ordinal, sm,
       kOldestSm);
}

Device& Device::Get(int ordinal) {
  static std::mutex mutex;
  static std::array<Device*, kMostDevices> devices{};
  HandleOf(ordinal);
  const std::scoped_lock lock(mutex);
  if (devices[ordinal] == nullptr) devices[ordinal] = new Device(ordinal);
  return *devices[ordinal];
}

Device::Device(int ordinal) : ordinal_(ordinal), sm_(SmOf(ordinal)) {
  const Driver& driver = Driver::Get();
  const CaptureExemption exemption;
  driver.Check(driver.cuDevicePrimaryCtxRetain(&context_, HandleOf(ordinal)),
               "get the GPU's primary context");
  const ContextScope scope(context_);
  CUdeviceptr spare = 0;
  driver.Check(driver.cuMemAlloc(&spare, kScratchAlignment), "allocate GPU memory");
  spare_address_ = spare;
}

CUmemoryPool Device::Pool() {
  std::call_once(pool_made_, [this] {
    const Driver& driver = Driver::Get();
    const CaptureExemption exemption;
    CUmemPoolProps properties{};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = ordinal_;
    driver.Check(driver.cuMemPoolCreate(&pool_, &properties), "make a pool for scratch memory");
    cuuint64_t kept = UINT64_MAX;
    driver.Check(driver.cuMemPoolSetAttribute(pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept),
                 "set up the pool for scratch memory");
  });
  return pool_;
}

uint32_t* Device::TakeFaultWord() {
  constexpr size_t kWordsPerPage = 1024;
  const std::scoped_lock lock(mutex_);
  if (free_fault_words_.empty()) {
    const Driver& driver = Driver::Get();
    // With unified addressing, which every 64-bit process has, the GPU uses the host's pointer.
    void* page = nullptr;
    driver.Check(driver.cuMemHostAlloc(&page, kWordsPerPage * sizeof(uint32_t),
                                       CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP),
                 "allocate pinned memory");
    for (size_t i = 0; i < kWordsPerPage; ++i) {
      free_fault_words_.push_back(static_cast<uint32_t*>(page) + i);
    }
  }
  uint32_t* word = free_fault_words_.back();
  free_fault_words_.pop_back();
  *word = 0;
  return word;
}

void Device::ReturnFaultWord(uint32_t* word) {
  const std::scoped_lock lock(mutex_);
  free_fault_words_.push_back(word);
}

std::shared_ptr<std::byte> Device::Allocate(size_t bytes) const {
  const Driver& driver = Driver::Get();
  const ContextScope scope(context_);
  CUdeviceptr address = 0;
  driver.Check(driver.cuMemAlloc(&address, std::max<size_t>(bytes, 1)),
               Format("allocate {} bytes on GPU {}", bytes, ordinal_));
  const auto release = [&driver, address, context = context_](std::byte*) {
    if (driver.cuCtxPushCurrent(context) != CUDA_SUCCESS) return;  // The process is ending.
    driver.cuMemFree(address);
    CUcontext popped = nullptr;
    driver.cuCtxPopCurrent(&popped);
  };
  return {reinterpret_cast<std::byte*>(address), release};
}

void Device::Copy(void* to, const void* from, size_t bytes) const {
  if (bytes == 0) return;
  const Driver& driver = Driver::Get();
  const ContextScope scope(context_);
  driver.Check(driver.cuMemcpy(reinterpret_cast<CUdeviceptr>(to),
                               reinterpret_cast<CUdeviceptr>(from), bytes),
               "copy to or from the GPU");
  driver.Check(driver.cuStreamSynchronize(nullptr), "copy to or from the GPU");
}

void Device::Wait() const {
  const Driver& driver = Driver::Get();
  const ContextScope scope(context_);
  driver.Check(driver.cuCtxSynchronize(), "finish the GPU's work");
}

}  // namespace kiln::cuda
