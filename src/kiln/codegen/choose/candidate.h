#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "kiln/base/target.h"
#include "kiln/codegen/generate/schedule.h"

// The cost model. It counts what a launch asks of the hardware, and weighs each count. A launch
// takes its fixed costs, and about as long as the busiest of the other resources.
namespace kiln {

enum class Resource : uint8_t { kFixed, kMemory, kOuterCache, kInnerCache, kIssue, kLatency };
// The busiest is a norm of this order, since resources overlap less than perfectly.
inline constexpr int kOverlap = 3;

struct Weight {
  std::string_view name;
  Resource resource;
  double value;  // As bench/schedules/fit.py fitted it.
};
std::span<const Weight> WeightsOf(const Target& target);

// One launch's counts, in the order of the weights, each in microseconds at the nominal rates.
using Counts = std::array<double, 40>;

struct Candidate {
  KernelSchedule schedule;
  std::vector<Counts> launches;
  std::vector<Counts> later;  // A guess at the kernels that it leaves to other schedules.
  double microseconds = 0;
  double cost = 0;  // What ranks it: its time, and a little more for a longer compile.
};
double Microseconds(std::span<const Counts> launches, std::span<const Weight> weights);
// Fills in the time and the cost.
void Weigh(Candidate& candidate, std::span<const Weight> weights);

}  // namespace kiln
