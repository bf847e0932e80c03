#pragma once

#include <cstdint>
#include <span>

// What the compiler knows of each class of machine. Counts and rates are nominal for the class:
// they steer the choice of schedules, so one target gives the same bits on every device.
namespace kiln {

inline constexpr int kLineBytes = 64;    // Of the host's caches.
inline constexpr int kPageBytes = 4096;  // The host's smallest.

// One x86-64 level.
struct Cpu {
  int level;
  int vector_bytes;
  int vector_registers;
  bool has_masks;  // Registers that switch lanes off at no cost.
  int cores;       // Of a large node.
  int64_t l1_bytes;
  int64_t l2_bytes;
  int64_t l3_bytes;  // That one core can use.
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
