#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "kiln/base/target.h"
#include "kiln/codegen/ir/ir.h"

namespace kiln::cuda {

// A __global__ function that takes each argument as a 64-bit parameter of its own.
struct Source {
  std::string name;
  std::string text;
  std::set<std::string> helpers;  // Definitions that must precede it.
  uint32_t shared_bytes = 0;
  bool needs_exact_architecture = false;  // It uses instructions that later GPUs lack.
};

// `overlapping` says which arguments may point at the same memory as another.
Source Emit(const ir::Kernel& kernel, const Target& target, std::string name,
            const std::vector<bool>& overlapping);

// CUDA C++ that needs no header.
std::string ModuleText(std::span<const Source> sources);

// Such as "sm_90" or "sm_90a".
std::string Architecture(std::span<const Source> sources, const Target& target);

}  // namespace kiln::cuda
