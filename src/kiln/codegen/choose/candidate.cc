#include "kiln/codegen/choose/candidate.h"

#include <cmath>

#include "kiln/codegen/choose/cuda_weights.h"
#include "kiln/codegen/choose/host_weights.h"

namespace kiln {

std::span<const Weight> WeightsOf(const Target& target) {
#define KILN_FIRST(name, resource, value, ...) {#name, Resource::resource, value},
#define KILN_SECOND(name, resource, first, value) KILN_FIRST(name, resource, value)
  static constexpr auto kCuda = std::to_array<Weight>({KILN_CUDA_COUNTS(KILN_FIRST)});
  static constexpr auto kHost = std::to_array<Weight>({KILN_HOST_COUNTS(KILN_FIRST)});
  static constexpr auto kHostWithMasks = std::to_array<Weight>({KILN_HOST_COUNTS(KILN_SECOND)});
#undef KILN_SECOND
#undef KILN_FIRST
  static_assert(kCuda.size() <= Counts().size() && kHost.size() <= Counts().size());
  if (target.is_cuda()) return kCuda;
  return target.cpu().has_masks ? kHostWithMasks : kHost;
}

double Microseconds(std::span<const Counts> launches, std::span<const Weight> weights) {
  static_assert(kOverlap == 3);
  double total = 0;
  for (const Counts& counts : launches) {
    std::array<double, static_cast<size_t>(Resource::kLatency) + 1> times{};
    for (size_t i = 0; i < weights.size(); ++i) {
      times[static_cast<size_t>(weights[i].resource)] += weights[i].value * counts[i];
    }
    double cubes = 0;
    for (const double time : std::span(times).subspan(1)) cubes += time * time * time;
    total += times[0] + std::cbrt(cubes);
  }
  return total;
}

void Weigh(Candidate& candidate, std::span<const Weight> weights) {
  // Both targets count their code second, in units of about two empty kernels' compile time.
  constexpr int kCode = 1;
  // Twice the compile time must buy 3% of speed.
  constexpr double kExponent = 0.043;
  double compile_time = 0;
  for (const auto* launches : {&candidate.launches, &candidate.later}) {
    candidate.microseconds += Microseconds(*launches, weights);
    for (const Counts& counts : *launches) compile_time += 0.5 + counts[kCode];
  }
  // Sizes past all reason must still sort.
  if (std::isnan(candidate.microseconds)) candidate.microseconds = 0x1p1000;
  candidate.cost = candidate.microseconds * std::pow(compile_time, kExponent);
}

}  // namespace kiln
