#include "kiln/base/machine.h"

#include <array>

namespace kiln {
namespace {

constexpr auto kCpus = std::to_array<Cpu>({
    {.name = "x86-64", .has_rounding = false, .has_fma = false, .converts_f16 = false},
    {.name = "x86-64-v2", .level = 2, .has_fma = false, .converts_f16 = false},
    // AVX2.
    {.name = "x86-64-v3",
     .level = 3,
     .vector_bytes = 32,
     .narrowest_masked = 4,
     .l2_bytes = 512 << 10},
    // AVX-512.
    {.name = "x86-64-v4",
     .level = 4,
     .vector_bytes = 64,
     .vector_registers = 32,
     .has_masks = true,
     .narrowest_masked = 1,
     .l2_bytes = 1 << 20},
    // NEON, as in Neoverse N1.
    {.name = "aarch64",
     .architecture = Architecture::kArm,
     .vector_registers = 32,
     .l1_bytes = 64 << 10,
     .l2_bytes = 1 << 20},
    // SVE2 at 128 bits and BF16, as in Neoverse V2 (Grace). Only accesses use its predicates.
    {.name = "aarch64-sve2",
     .architecture = Architecture::kArm,
     .level = 2,
     .vector_registers = 32,
     .vector_units = 4,
     .converts_bf16 = true,
     .narrowest_masked = 1,
     .l1_bytes = 64 << 10,
     .l2_bytes = 1 << 20},
});

constexpr auto kGpus = std::to_array<Gpu>({
    {75, 40, 1024, 16, 64 << 10, false, 4 << 20, 1.59, 320},       // T4.
    {80, 108, 2048, 32, 163 << 10, false, 40 << 20, 1.41, 2039},   // A100.
    {86, 84, 1536, 16, 99 << 10, false, 6 << 20, 1.74, 696},       // A40.
    {87, 16, 1536, 16, 163 << 10, false, 4 << 20, 1.3, 205},       // Orin.
    {89, 142, 1536, 24, 99 << 10, false, 96 << 20, 2.52, 864},     // L40S.
    {90, 132, 2048, 32, 227 << 10, true, 50 << 20, 1.98, 3350},    // H100.
    {100, 148, 2048, 32, 227 << 10, true, 126 << 20, 1.97, 8000},  // B200.
    {103, 148, 2048, 32, 227 << 10, true, 126 << 20, 1.97, 8000},  // B300.
    {120, 170, 1536, 24, 99 << 10, true, 96 << 20, 2.41, 1792},    // RTX 5090.
    {121, 48, 1536, 24, 99 << 10, true, 24 << 20, 2.42, 273},      // GB10.
});

}  // namespace

std::span<const Cpu> Cpus() { return kCpus; }
std::span<const Gpu> Gpus() { return kGpus; }

}  // namespace kiln
