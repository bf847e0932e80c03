#include "kiln/base/target.h"

#include <sys/auxv.h>
#include <sys/prctl.h>

#include <algorithm>

#include "kiln/base/error.h"

namespace kiln {

#ifdef __aarch64__
Target Target::Host() {
  static const int level = [] {
    // From Linux's hwcap.h and prctl.h, which are newer than the oldest supported C library.
    constexpr unsigned long kSve2AndBf16 = 1 << 1 | 1 << 14;
    constexpr int kGetVectorLength = 51;
    const bool has_features = (getauxval(AT_HWCAP2) & kSve2AndBf16) == kSve2AndBf16;
    return has_features && (prctl(kGetVectorLength) & 0xffff) == 16 ? 2 : 1;
  }();
  return {Kind::kHost, level, Architecture::kArm};
}
#else
Target Target::Host() {
  if (__builtin_cpu_supports("x86-64-v4")) return {Kind::kHost, 4};
  if (__builtin_cpu_supports("x86-64-v3")) return {Kind::kHost, 3};
  return {Kind::kHost, __builtin_cpu_supports("x86-64-v2") ? 2 : 1};
}
#endif

Target Target::Parse(std::string_view text) {
  for (const Cpu& cpu : Cpus()) {
    if (text.starts_with("host:") && text.substr(5) == cpu.name) {
      return {Kind::kHost, cpu.level, cpu.architecture};
    }
  }
  std::string sms;
  for (const Gpu& gpu : Gpus()) {
    if (const Target cuda{Kind::kCuda, gpu.sm}; cuda.ToString() == text) return cuda;
    sms += Format("{}{}", sms.empty() ? "" : ", ", gpu.sm);
  }
  Invalid(
      "unknown target {}: use host, cuda, host:x86-64[-v2|-v3|-v4], host:aarch64[-sve2] or "
      "cuda:sm_N with N in {}",
      Quote(text), sms);
}

std::string Target::ToString() const {
  return is_cuda() ? Format("cuda:sm_{}", level) : Format("host:{}", cpu().name);
}

bool Target::Runs(const Target& other) const {
  return !other.is_cuda() && other.architecture == architecture && other.level <= level;
}

int Target::vector_bytes() const { return is_cuda() ? kWidestGpuAccess : cpu().vector_bytes; }

const Cpu& Target::cpu() const {
  const auto cpu = std::ranges::find_if(Cpus(), [&](const Cpu& row) {
    return row.architecture == architecture && row.level == level;
  });
  KILN_CHECK(!is_cuda() && cpu != Cpus().end());
  return *cpu;
}

const Gpu& Target::gpu() const {
  const auto gpu = std::ranges::find(Gpus(), level, &Gpu::sm);
  KILN_CHECK(is_cuda() && gpu != Gpus().end());
  return *gpu;
}

}  // namespace kiln
