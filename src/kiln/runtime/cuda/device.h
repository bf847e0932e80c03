#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "kiln/base/error.h"
#include "kiln/base/target.h"

// As in cuda.h, which this header's users need not have.
struct CUctx_st;
struct CUmemPoolHandle_st;

namespace kiln::cuda {

inline constexpr int kMostDevices = 64;

// The machine has no driver or no GPU, as opposed to one that fails.
class NoGpu : public Error {
 public:
  explicit NoGpu(const std::string& message) : Error(ErrorCode::kUnavailable, message) {}
};

// The newest CUDA that the driver supports.
struct DriverVersion {
  int major = 0;
  int minor = 0;
};
DriverVersion VersionOfDriver();

int GpuCount();

// The newest target whose code the GPU runs. It makes no context.
Target TargetOf(int ordinal);

// Host memory that kernels can use.
struct PinnedMemory {
  std::byte* host = nullptr;
  uint64_t device = 0;
};

// What all kernels share on one GPU. It lives as long as the process.
class Device {
 public:
  // Throws kUnavailable if there is no such GPU.
  static Device& Get(int ordinal);

  int ordinal() const { return ordinal_; }
  int sm() const { return sm_; }
  CUctx_st* context() const { return context_; }  // The primary one.
  // A few bytes that nothing depends on.
  uint64_t spare_address() const { return spare_address_; }

  // A pool for stream-ordered scratch, which keeps its memory. A context must be current.
  CUmemPoolHandle_st* Pool();

  // For every context on the GPU. It is never freed, and the host's side outlives the contexts.
  PinnedMemory AllocatePinned(size_t bytes);

  // The streams that use it are unknown, so the driver waits for them all to free it. What is let
  // go is therefore set aside, until FreeDropped() or until there is much of it.
  std::shared_ptr<std::byte> Allocate(size_t bytes);
  void FreeDropped();
  // Copies between host or device addresses, on the default stream, and waits.
  void Copy(void* to, const void* from, size_t bytes) const;
  // Waits for every stream of the primary context, of its green ones, and of the current one.
  void Wait() const;

 private:
  explicit Device(int ordinal);

  void Drop(uint64_t address, size_t bytes);

  int ordinal_;
  int sm_;
  CUctx_st* context_ = nullptr;
  uint64_t spare_address_ = 0;
  std::once_flag pool_made_;
  CUmemPoolHandle_st* pool_ = nullptr;
  std::mutex mutex_;
  PinnedMemory pinned_;  // The unused end of the last page.
  size_t pinned_bytes_ = 0;
  std::mutex dropped_mutex_;
  std::vector<uint64_t> dropped_;
  size_t dropped_bytes_ = 0;
};

}  // namespace kiln::cuda
