#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kiln {

inline constexpr int kLineBytes = 64;    // Of the host's caches.
inline constexpr int kPageBytes = 4096;  // The host's smallest.
inline constexpr int kWarpSize = 32;

// What one generation of NVIDIA GPUs allows.
struct SmLimits {
  int sm;
  int multiprocessors;  // Of its largest common chip. It sizes grids; it never affects correctness.
  int threads_per_multiprocessor;
  int shared_bytes_per_block;
  bool has_clusters;
};

// The machine that code is compiled for. It names features, never a particular device.
struct Target {
  enum class Kind : uint8_t { kHost, kCuda };

  Kind kind = Kind::kHost;
  // Host: the x86-64 level, 1 (baseline), 2, 3 (AVX2) or 4 (AVX-512). CUDA: the SM, such as 90.
  int level = 1;

  // This machine's CPU. `runtime/` finds this machine's GPU.
  static Target Host();
  // Reads what ToString() writes, such as "host:x86-64-v3" or "cuda:sm_90", or throws kInvalid.
  static Target Parse(std::string_view text);
  std::string ToString() const;

  bool is_cuda() const { return kind == Kind::kCuda; }
  // The widest access: a SIMD register on the host, 16 bytes on a GPU.
  int vector_bytes() const;
  const SmLimits& sm_limits() const;

  bool operator==(const Target&) const = default;
};

}  // namespace kiln
