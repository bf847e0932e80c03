#pragma once

#include <cstdint>
#include <span>
#include <string_view>

// What the compiler knows of each class of machine. Counts and rates are nominal for the class:
// they steer the choice of schedules, so one target gives the same bits on every device.
namespace kiln {

inline constexpr int kLineBytes = 64;    // Of the host's caches.
inline constexpr int kPageBytes = 4096;  // The host's smallest.

enum class Architecture : uint8_t { kX86, kArm };

// One level of an architecture. A core also runs the code of the levels below its own.
struct Cpu {
  std::string_view name;
  Architecture architecture = Architecture::kX86;
  int level = 1;
  int vector_bytes = 16;
  int vector_registers = 16;
  int vector_units = 2;  // That multiply and add.
  bool has_rounding = true;
  bool has_fma = true;
  bool converts_f16 = true;
  bool converts_bf16 = false;
  bool has_masks = false;    // Registers that switch lanes off at no cost.
  int narrowest_masked = 0;  // The smallest element that it loads and stores under a mask, if any.
  int cores = 128;           // Of a large node.
  int64_t l1_bytes = 32 << 10;
  int64_t l2_bytes = 256 << 10;
  int64_t l3_bytes = 32 << 20;  // That one core can use.

  bool has_many_registers() const { return vector_registers >= 32; }
  bool masks_every_access() const { return MasksAccesses(1); }
  bool MasksAccesses(int element_bytes) const {
    return narrowest_masked != 0 && element_bytes >= narrowest_masked;
  }
};

inline constexpr int kWarpSize = 32;
inline constexpr int kSectorBytes = 32;  // What a GPU moves between its caches.
inline constexpr int kWidestGpuAccess = 16;
inline constexpr int kMostBlockThreads = 1024;
inline constexpr int kLargestCluster = 8;
inline constexpr int kRegistersPerMultiprocessor = 1 << 16;

// One generation of NVIDIA GPUs. Its size and rates are those of its largest common chip.
struct Gpu {
  int sm;
  int multiprocessors;
  int threads_per_multiprocessor;
  int blocks_per_multiprocessor;
  int shared_bytes_per_block;
  bool has_clusters;
  int64_t l2_bytes;
  double gigahertz;
  double memory_gigabytes_per_second;
};

std::span<const Cpu> Cpus();
std::span<const Gpu> Gpus();

}  // namespace kiln
