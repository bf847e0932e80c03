#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "kiln/base/target.h"

// As in cuda.h, which this header's users need not have.
struct CUctx_st;
struct CUmemPoolHandle_st;

namespace kiln::cuda {

inline constexpr int kMostDevices = 64;

// The newest target whose code the GPU runs. It makes no context.
Target TargetOf(int ordinal);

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

  // A pool for stream-ordered scratch, which keeps its memory. The context must be current.
  CUmemPoolHandle_st* Pool();

  // A zeroed word of host memory that kernels can write. The context must be current.
  uint32_t* TakeFaultWord();
  void ReturnFaultWord(uint32_t* word);

  std::shared_ptr<std::byte> Allocate(size_t bytes) const;
  // Copies between host or device addresses, on the default stream, and waits.
  void Copy(void* to, const void* from, size_t bytes) const;
  // Waits for every stream.
  void Wait() const;

 private:
  explicit Device(int ordinal);

  int ordinal_;
  int sm_;
  CUctx_st* context_ = nullptr;
  uint64_t spare_address_ = 0;
  std::once_flag pool_made_;
  CUmemPoolHandle_st* pool_ = nullptr;
  std::mutex mutex_;
  std::vector<uint32_t*> free_fault_words_;
};

}  // namespace kiln::cuda
