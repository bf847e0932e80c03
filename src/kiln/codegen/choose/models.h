#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "kiln/codegen/choose/candidate.h"
#include "kiln/codegen/choose/workload.h"
#include "kiln/codegen/generate/cuda/tile_layout.h"

// Each target lists the schedules that are right for a workload, and counts what each asks of it.
namespace kiln {

struct Request {
  // What each candidate starts from. For maps it says how they became this sweep.
  KernelSchedule view;
  bool is_of_maps = false;
  bool may_split = true;
  // What a guard promises that no symbolic length passes.
  std::optional<int64_t> longest;
};

std::vector<KernelSchedule> SchedulesFor(const Gpu& gpu, const Workload& load,
                                         const Request& request);
std::vector<KernelSchedule> SchedulesFor(const Cpu& cpu, const Workload& load,
                                         const Request& request);
std::vector<KernelSchedule> SchedulesFor(const Gpu& gpu, const Workload& load,
                                         const PermutationLoad& permutation);
std::vector<KernelSchedule> SchedulesFor(const Cpu& cpu, const Workload& load,
                                         const PermutationLoad& permutation);

// The sweeps of one launch, each task taking at most `part` columns of a row.
struct Pass {
  std::span<const SweepLoad> sweeps;
  double part = 0;           // 0 for all.
  bool only_totals = false;  // The first of a split scan's passes, which stores nothing.
};
Counts Count(const Gpu& gpu, const Workload& load, const KernelSchedule& schedule,
             const Pass& pass);
Counts Count(const Cpu& cpu, const Workload& load, const KernelSchedule& schedule,
             const Pass& pass);
Counts Count(const Gpu& gpu, const Workload& load, const PermutationLoad& permutation,
             const KernelSchedule& schedule);
Counts Count(const Cpu& cpu, const Workload& load, const PermutationLoad& permutation,
             const KernelSchedule& schedule);

// The most lanes, up to `most`, at which a tile's reads, or its writes, are aligned vectors.
int AlignedLanes(const PermutationLoad& permutation, const TileLayout& layout, bool is_read,
                 int most);

// A guess at a well-scheduled launch that moves so many bytes, as `lines` of `length` elements.
struct Chore {
  double bytes = 0;
  double footprint = 0;  // Of it and its neighbours, which decides what is in the cache.
  double lines = 0;
  double length = 1;
};
Counts Count(const Gpu& gpu, const Chore& chore);
Counts Count(const Cpu& cpu, const Chore& chore);

// How many partial results each column of a fold of the rows gets.
double PartialRows(const Gpu& gpu, const Workload& load, const KernelSchedule& schedule);
double PartialRows(const Cpu& cpu, const Workload& load, const KernelSchedule& schedule);

inline int CeilPow2(double x) {
  return std::bit_ceil(static_cast<unsigned>(std::clamp(std::ceil(x), 1.0, 0x1p30)));
}
// The share of a cache's requests that miss, with that many bytes in use.
inline double Misses(double bytes, int64_t cache_bytes) {
  return std::clamp((bytes / static_cast<double>(cache_bytes) - 0.4) / 0.8, 0.0, 1.0);
}

}  // namespace kiln
