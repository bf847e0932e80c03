#include "kiln/base/target.h"

#include <algorithm>
#include <array>

#include "kiln/base/error.h"

namespace kiln {
namespace {

constexpr int kHighestHostLevel = 4;

constexpr auto kSms = std::to_array<SmLimits>({
    {75, 40, 1024, 64 << 10, false},
    {80, 108, 2048, 163 << 10, false},
    {86, 84, 1536, 99 << 10, false},
    {87, 16, 1536, 163 << 10, false},
    {89, 142, 1536, 99 << 10, false},
    {90, 132, 2048, 227 << 10, true},
    {100, 148, 2048, 227 << 10, true},
    {103, 148, 2048, 227 << 10, true},
    {120, 170, 1536, 99 << 10, true},
    {121, 48, 1536, 99 << 10, true},
});

}  // namespace

Target Target::Host() {
  if (__builtin_cpu_supports("x86-64-v4")) return {Kind::kHost, 4};
  if (__builtin_cpu_supports("x86-64-v3")) return {Kind::kHost, 3};
  return {Kind::kHost, __builtin_cpu_supports("x86-64-v2") ? 2 : 1};
}

Target Target::Parse(std::string_view text) {
  for (int level = 1; level <= kHighestHostLevel; ++level) {
    if (const Target host{Kind::kHost, level}; host.ToString() == text) return host;
  }
  std::string sms;
  for (const SmLimits& limits : kSms) {
    if (const Target cuda{Kind::kCuda, limits.sm}; cuda.ToString() == text) return cuda;
    sms += Format("{}{}", sms.empty() ? "" : ", ", limits.sm);
  }
  Invalid("unknown target {}: use host, cuda, host:x86-64[-v2|-v3|-v4] or cuda:sm_N with N in {}",
          Quote(text), sms);
}

std::string Target::ToString() const {
  if (is_cuda()) return Format("cuda:sm_{}", level);
  return level == 1 ? "host:x86-64" : Format("host:x86-64-v{}", level);
}

int Target::vector_bytes() const {
  if (is_cuda() || level < 3) return 16;
  return level == 3 ? 32 : 64;
}

const SmLimits& Target::sm_limits() const {
  const auto* limits = std::ranges::find(kSms, level, &SmLimits::sm);
  KILN_CHECK(is_cuda() && limits != kSms.end());
  return *limits;
}

}  // namespace kiln
