#pragma once

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "kiln/codegen/fusion/fused_kernel.h"
#include "kiln/codegen/generate/cuda/slabs.h"
#include "kiln/codegen/generate/permutation.h"
#include "kiln/codegen/plan_builder.h"

// A kernel reduced to the numbers that its time depends on, so that hundreds of schedules can be
// estimated without touching a term.
namespace kiln {

// A value for some of the symbols. The others are nominal.
using Sizes = std::map<SymbolId, double>;

// An extent, and its value at the sizes being tried.
struct Size {
  Size(Extent extent = 0) : extent(std::move(extent)), value(Nominal(this->extent)) {}
  void Bind(const Sizes& sizes);
  operator double() const { return value; }

  Extent extent;
  double value;
};

// How an offset moves along the rows or the columns: by `stride`, and after each `run` of steps by
// `jump` more. A position that comes from data counts as a long way off.
struct Walk {
  int64_t At(int64_t position) const;
  bool moves() const { return stride != 0 || run != 0; }

  Size stride;
  Size run;  // 0 if it never jumps.
  Size jump;
  std::vector<std::pair<Size, Size>> outer;  // Longer runs with their jumps, shortest first.
  int unbroken = ir::kMostLanes;             // The most lanes that no jump falls between.
  int unguarded = ir::kMostLanes;  // The most lanes that a guard lets through or stops together.
  int aligned = ir::kMostLanes;    // The most elements that each vector starts at a multiple of.
};

// A load or a store.
struct Stream {
  const Walk& Along(bool rows) const { return rows ? row : column; }
  // Whether it has whole rows that lie along memory.
  bool CanTurn() const {
    return column.stride == 1 && column.run == 0 && std::abs(row.stride) > 1 && !is_picked &&
           std::min(row.unguarded, column.unguarded) == ir::kMostLanes;
  }

  BufferId buffer = 0;
  int bytes = 0;
  Size elements;  // Of the buffer.
  Walk row;
  Walk column;
  int aligned_if_shifted = 1;
  int peers = 1;         // How many of the sweep's streams use this buffer.
  bool is_first = true;  // Of those.
  bool is_store = false;
  bool is_main = false;
  bool is_picked = false;
  bool is_repeated = false;  // An earlier sweep has loaded it.
};

struct Instructions {
  double arithmetic = 0;
  double functions = 0;
  double divisions = 0;  // Of indices.

  double total() const { return arithmetic + functions + divisions; }
};

// A sweep's instructions, by the log2 of the most lanes in which each has a single value.
struct Work {
  Instructions ForEachLane(int lanes) const;
  Instructions Once(int lanes) const;

  std::array<Instructions, 7> by_lanes;
};

// The running values of some folds or scans.
struct States {
  int count = 0;
  int words = 0;
  double step = 0;     // Instructions to take in one element.
  double combine = 0;  // And to join two states.
};

struct SweepLoad {
  const Work& WorkAlong(bool rows) const { return rows ? across : along; }
  bool only_maps() const { return folds.count + scans.count + column_folds.count == 0; }
  double cost() const {
    return along.ForEachLane(ir::kMostLanes).total() + folds.step + scans.step;
  }

  Size length;
  int level = 0;
  std::vector<Stream> streams;
  Work along;
  Work across;
  double fresh = 1;  // The share of that work which no earlier sweep has done.
  States folds;
  States scans;  // Recurrences too.
  States column_folds;
  bool has_chained_scans = false;
};

struct Workload {
  Workload(Terms& terms, PlanBuilder& plan, const FusedKernel& kernel);
  void Bind(const Sizes& sizes);

  double longest() const;
  double cost() const;       // Of one column of every sweep.
  double footprint() const;  // In bytes.
  // How much of its buffer a stream and its peers touch, in bytes.
  double BytesOf(const Stream& stream, const SweepLoad& sweep) const;
  bool AnyStream(const std::function<bool(const Stream&)>& holds) const;
  // Whether some main stream takes at most this step along the rows, or the columns.
  bool StepsWithin(bool rows, double stride) const;
  // The lanes that fill that many bytes with the widest elements that the main streams move.
  int LanesFor(int bytes) const;
  // The most lanes, up to `lanes`, at which some main stream makes aligned vectors.
  int AlignedLanes(bool rows, int lanes, bool is_shifted = false) const;

  Size rows;
  Size run;  // Of rows.
  std::vector<SweepLoad> sweeps;
  double row_cost = 0;
  int widest_value = 1;  // In bytes. Indices count as four.
  bool has_constant_lengths = true;
  bool has_scans = false;
  bool has_recurrence = false;
  bool has_chained_scans = false;
  bool folds_rows = false;
  bool are_sweeps_alike = false;
  bool can_shift = false;
  std::optional<Slabs> slabs;
};

// What tiles add to the workload of the same maps.
struct PermutationLoad {
  PermutationLoad(const Terms& terms, const Permutation& permutation);
  void Bind(const Sizes& sizes);

  Shape shape;
  std::vector<int> read_order;
  std::vector<Size> extents;
  std::vector<Size> read_strides;
  int64_t read_start = 0;  // A factor of where the reads begin.
  std::vector<BufferId> crossing;
  // The sides of a host's tiles.
  Size read_length;
  Size write_length;
  bool has_adjacent_reads = false;  // One line of a tile ends where the next begins.
  bool has_adjacent_writes = false;
};

// The stream once `ways` columns of each run of rows have become rows. True if that
// leaves its runs contiguous.
bool Interleave(Stream& stream, const Workload& load, int ways);

// The contiguous pieces of memory that a stream covers over so many rows and columns.
struct Pieces {
  double count = 1;
  double bytes = 0;  // Of each.
};
Pieces PiecesOf(const Stream& stream, double rows, double columns, int grain_bytes);

}  // namespace kiln
