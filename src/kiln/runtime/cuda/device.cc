#include "kiln/runtime/cuda/device.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <new>
#include <utility>

#include "kiln/base/rounding.h"
#include "kiln/runtime/artifact.h"
#include "kiln/runtime/cuda/context.h"
#include "kiln/runtime/cuda/driver.h"

namespace kiln::cuda {
namespace {

constexpr int kOldestSm = 75;
constexpr size_t kMostDropped = 1024;
constexpr size_t kMostDroppedBytes = 256 << 20;

CUdevice HandleOf(int ordinal) {
  const Driver& driver = Driver::Get();
  const int count = GpuCount();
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

DriverVersion VersionOfDriver() {
  int version = 0;
  Driver::Get().cuDriverGetVersion(&version);
  return {version / 1000, version % 1000 / 10};
}

int GpuCount() {
  const Driver& driver = Driver::Get();
  int count = 0;
  driver.Check(driver.cuDeviceGetCount(&count), "count the GPUs");
  return count;
}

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
  static std::array<std::atomic<Device*>, kMostDevices> devices{};
  if (ordinal >= 0 && ordinal < kMostDevices && devices[ordinal] != nullptr) {
    return *devices[ordinal];
  }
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

PinnedMemory Device::AllocatePinned(size_t bytes) {
  bytes = RoundUp(bytes, sizeof(uint64_t));
  const std::scoped_lock lock(mutex_);
  if (bytes > pinned_bytes_) {
    const Driver& driver = Driver::Get();
    const ContextScope scope(context_);
    const CaptureExemption exemption;
    const size_t size = RoundUp(bytes, size_t{kPageBytes});
    void* pages = operator new(size, std::align_val_t{kPageBytes});
    driver.Check(driver.cuMemHostRegister(
                     pages, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
                 "pin memory");
    CUdeviceptr address = 0;
    driver.Check(driver.cuMemHostGetDevicePointer(&address, pages, 0), "map pinned memory");
    pinned_ = {static_cast<std::byte*>(pages), address};
    pinned_bytes_ = size;
  }
  pinned_bytes_ -= bytes;
  return std::exchange(pinned_, {pinned_.host + bytes, pinned_.device + bytes});
}

std::shared_ptr<std::byte> Device::Allocate(size_t bytes) {
  const Driver& driver = Driver::Get();
  const ContextScope scope(context_);
  const CaptureExemption exemption;
  CUdeviceptr address = 0;
  const auto allocate = [&] { return driver.cuMemAlloc(&address, std::max<size_t>(bytes, 1)); };
  if (allocate() != CUDA_SUCCESS) {
    FreeDropped();
    driver.Check(allocate(), Format("allocate {} bytes on GPU {}", bytes, ordinal_));
  }
  return {reinterpret_cast<std::byte*>(address),
          [this, address, bytes](std::byte*) { Drop(address, bytes); }};
}

void Device::Drop(uint64_t address, size_t bytes) {
  if (!Driver::IsUsable()) return;
  std::unique_lock lock(dropped_mutex_);
  dropped_.push_back(address);
  dropped_bytes_ += bytes;
  const bool is_much = dropped_.size() > kMostDropped || dropped_bytes_ > kMostDroppedBytes;
  lock.unlock();
  if (is_much) FreeDropped();
}

void Device::FreeDropped() {
  std::unique_lock lock(dropped_mutex_);
  const std::vector<uint64_t> dropped = std::exchange(dropped_, {});
  dropped_bytes_ = 0;
  lock.unlock();
  const Driver& driver = Driver::Get();
  if (driver.cuCtxPushCurrent(context_) != CUDA_SUCCESS) return;  // The process is ending.
  const CaptureExemption exemption;
  for (const uint64_t address : dropped) driver.cuMemFree(address);
  CUcontext popped = nullptr;
  driver.cuCtxPopCurrent(&popped);
}

void Device::Copy(void* to, const void* from, size_t bytes) const {
  if (bytes == 0) return;
  const Driver& driver = Driver::Get();
  const ContextScope scope(*this, nullptr);
  const CaptureExemption exemption;
  driver.Check(driver.cuMemcpy(reinterpret_cast<CUdeviceptr>(to),
                               reinterpret_cast<CUdeviceptr>(from), bytes),
               "copy to or from the GPU");
  WaitFor(*this, nullptr);
}

void Device::Wait() const {
  const Driver& driver = Driver::Get();
  const auto wait = [&] { driver.Check(driver.cuCtxSynchronize(), "finish the GPU's work"); };
  if (Driver::CurrentGpu() == ordinal_) wait();
  const ContextScope scope(context_);
  wait();
}

}  // namespace kiln::cuda
