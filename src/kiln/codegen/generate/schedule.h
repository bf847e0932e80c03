#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>

// A schedule says how one fused kernel runs. It is a plain value: choose/ picks it, and generate/
// writes it out. Every field is a number, and a flag is 0 or 1.
namespace kiln {

// CUDA. A team of threads sweeps a row, with lanes along it. In each round a thread takes `batch`
// vectors. If one round covers the row, its values stay in registers from sweep to sweep.
struct RowSweep {
  int lanes = 1;
  int team = 1;  // Threads in each block: a power of two, or whole warps.
  int batch = 1;
  int block = 0;  // Threads.
  int cluster = 1;
  // Blocks that must fit on a multiprocessor, or 0. A kernel that folds its rows launches that
  // many.
  int residents = 0;
  int holds = 0;  // Its guard promises that one round covers a row of symbolic length.
  int stash = 0;  // A row of several rounds waits in shared memory for the later sweeps.
  int shift = 0;  // A row that starts out of line begins with a partial vector.
  int slab = 0;   // A block copies this many slabs to shared memory, and sweeps them there.

  int64_t round_length() const { return int64_t{lanes} * team * cluster * batch; }
  auto operator<=>(const RowSweep&) const = default;
};

// CUDA. A thread takes a vector of neighbouring rows, and shares their columns with `depth` - 1
// others.
struct ColumnSweep {
  int lanes = 1;
  int width = 1;  // Threads across the rows.
  int depth = 1;
  int batch = 1;   // Columns whose loads are in flight together.
  int holds = 0;   // As in RowSweep.
  int unroll = 0;  // A thread takes every column, so that adjacent ones load as whole vectors.
  auto operator<=>(const ColumnSweep&) const = default;
};

// CUDA. A block reorders a tile in shared memory, so that both its reads and its writes coalesce.
struct Tiles {
  int read = 1;  // About how many adjacent elements it reads at a stretch.
  int write = 1;
  int read_lanes = 1;
  int write_lanes = 1;
  int block = 0;
  auto operator<=>(const Tiles&) const = default;
};

// A task sweeps a row, with lanes along it.
struct HostRowSweep {
  int lanes = 1;
  int rows = 1;   // The fewest for a task, in a kernel that folds its rows.
  int shift = 0;  // As in RowSweep, so that its stores can stream.
  auto operator<=>(const HostRowSweep&) const = default;
};

// A thread sweeps a tile of neighbouring rows, with lanes across them.
struct HostColumnSweep {
  static constexpr int kStrip = 64;  // The rows of a task: whole lines and vectors of any dtype.

  int lanes = 1;
  int tile = 0;  // Rows; whole strips.
  // Columns that a vector of rows takes before its running values go back to memory; 0 for all.
  int visit = 0;
  int unroll = 0;  // As in ColumnSweep.
  int gather = 0;  // Vectors run on from one run of rows into the next.
  int turn = 0;    // Rows that lie along memory are transposed, so many columns at a time.
  auto operator<=>(const HostColumnSweep&) const = default;
};

// A task transposes a square tile in its thread's scratch.
struct HostTiles {
  int lanes = 1;
  int side = 0;
  auto operator<=>(const HostTiles&) const = default;
};

// The folds of the rows leave for a kernel of their own. Each kernel then gets its own schedule.
struct Apart {
  auto operator<=>(const Apart&) const = default;
};

struct KernelSchedule {
  std::variant<RowSweep, ColumnSweep, Tiles, HostRowSweep, HostColumnSweep, HostTiles, Apart> loops;

  int part = 0;  // Longer rows are split into parts of this many columns.
  // A split across rows first makes this many columns of each row into rows, so that few or odd
  // rows still fill aligned vectors.
  int interleave = 1;

  // A kernel of maps is swept as one long row, unless these say otherwise.
  // This axis, counted from 1, is cut into `copies` pieces, whose elements are worked out together.
  int unrolled_axis = 0;
  int copies = 1;
  int by_rows = 0;   // A row ends wherever an index jumps. With 2, it runs past the shortest jumps.
  int segments = 0;  // Rows are cut wherever a condition changes.

  bool is_across_rows() const {
    return std::holds_alternative<ColumnSweep>(loops) ||
           std::holds_alternative<HostColumnSweep>(loops);
  }
  auto operator<=>(const KernelSchedule&) const = default;
};

// Such as "rows lanes=8 team=32 block=128 part=4096". Fields that have their default are left out.
std::string ToString(const KernelSchedule& schedule);
// The same without the numbers, so that schedules which work the same way have one kind.
std::string KindOf(const KernelSchedule& schedule);
// Reads what ToString() writes, or throws kInvalid.
KernelSchedule ParseSchedule(std::string_view text);

}  // namespace kiln
