#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "kiln/base/machine.h"

namespace kiln {

// The machine that code is compiled for. It names features, never a particular device.
struct Target {
  enum class Kind : uint8_t { kHost, kCuda };

  Kind kind = Kind::kHost;
  // Host: a level of the architecture, from 1. CUDA: the SM, such as 90.
  int level = 1;
  Architecture architecture = Architecture::kX86;  // Of a host.

  // This machine's CPU. `runtime/` finds this machine's GPU.
  static Target Host();
  // Reads what ToString() writes, such as "host:x86-64-v3" or "cuda:sm_90", or throws kInvalid.
  static Target Parse(std::string_view text);
  std::string ToString() const;

  bool is_cuda() const { return kind == Kind::kCuda; }
  bool is_arm() const { return architecture == Architecture::kArm; }
  // Whether this host runs code that was compiled for `other`.
  bool Runs(const Target& other) const;
  // The widest access: a SIMD register on the host, 16 bytes on a GPU.
  int vector_bytes() const;
  const Cpu& cpu() const;
  const Gpu& gpu() const;

  bool operator==(const Target&) const = default;
};

}  // namespace kiln
