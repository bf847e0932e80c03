#include "kiln/base/target.h"

#include <algorithm>

#include "kiln/base/error.h"

namespace kiln {

Target Target::Host() {
  if (__builtin_cpu_supports("x86-64-v4")) return {Kind::kHost, 4};
  if (__builtin_cpu_supports("x86-64-v3")) return {Kind::kHost, 3};
  return {Kind::kHost, __builtin_cpu_supports("x86-64-v2") ? 2 : 1};
}

Target Target::Parse(std::string_view text) {
  for (const Cpu& cpu : Cpus()) {
    if (const Target host{Kind::kHost, cpu.level}; host.ToString() == text) return host;
  }
  std::string sms;
  for (const Gpu& gpu : Gpus()) {
    if (const Target cuda{Kind::kCuda, gpu.sm}; cuda.ToString() == text) return cuda;
    sms += Format("{}{}", sms.empty() ? "" : ", ", gpu.sm);
  }
  Invalid("unknown target {}: use host, cuda, host:x86-64[-v2|-v3|-v4] or cuda:sm_N with N in {}",
          Quote(text), sms);
}

std::string Target::ToString() const {
  if (is_cuda()) return Format("cuda:sm_{}", level);
  return level == 1 ? "host:x86-64" : Format("host:x86-64-v{}", level);
}

int Target::vector_bytes() const { return is_cuda() ? kWidestGpuAccess : cpu().vector_bytes; }

const Cpu& Target::cpu() const {
  const auto cpu = std::ranges::find(Cpus(), level, &Cpu::level);
  KILN_CHECK(!is_cuda() && cpu != Cpus().end());
  return *cpu;
}

const Gpu& Target::gpu() const {
  const auto gpu = std::ranges::find(Gpus(), level, &Gpu::sm);
  KILN_CHECK(is_cuda() && gpu != Gpus().end());
  return *gpu;
}

}  // namespace kiln
