#pragma once

#include <vector>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/cuda/schedules.h"

namespace kiln {

// Picks the sizes of a CUDA schedule for a kernel that has sweeps.
class TilingRules {
 public:
  TilingRules(Launcher& launcher, const FusedKernel& kernel);

  int widest_lanes() const { return widest_lanes_; }
  // The most lanes at which most of the contiguous traffic is aligned as it stands.
  int AlignedLanes() const;

  RowTiling ForMap() const;
  // `team` serves rows whose length is a symbol.
  RowTiling ForRows(int team = kBlockThreads) const;
  RowTiling ForChainedScan() const;
  ColumnTiling ForColumns() const;

  static constexpr int kBlockThreads = 256;

 private:
  bool IsAligned(int lanes, const Index& shift) const;
  RowTiling Vectors(bool is_split) const;
  RowTiling InRounds(RowTiling tiling, int64_t vectors) const;
  ColumnTiling ForChains(ColumnTiling tiling) const;
  int Batch(int lanes, int bytes_in_flight) const;
  int MostBatch(int lanes) const;

  bool CanShareScans() const;

  Terms& terms_;
  PlanBuilder& plan_;
  const FusedKernel& kernel_;
  const Gpu& limits_;
  const int slot_;  // Along which the lanes lie.
  const int cost_;  // Of one element.
  const bool is_ordered_;
  const bool folds_rows_;
  Extent longest_;
  Extent length_;  // Of a part, or else of the longest sweep.
  int loaded_bytes_ = 0;
  int stored_bytes_ = 0;  // Of the widest element that is stored contiguously.
  int widest_lanes_ = 1;
  std::vector<Access> contiguous_;
};

}  // namespace kiln
