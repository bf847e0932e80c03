#pragma once

#include <algorithm>
#include <optional>

#include "kiln/codegen/product/cuda/fragment_writer.h"
#include "kiln/codegen/product/cuda/task_queue.h"

namespace kiln::cuda {

// The result's rows are the left factor's outer axis, and its columns the right's.
struct Multiplication {
  Factor left;
  Factor right;
  std::optional<Factor> partner;
  Result result;
  std::optional<Groups> groups;
  std::optional<TermId> scale;  // Unless it is 1.

  bool IsGrouped(int slot) const { return groups && groups->slot == slot; }
};

// How a product is cut up. A task is `rows` by `columns` of the result, and one of `parts` parts of
// the sum, in steps of one panel's depth.
struct Tiling {
  Unit unit = Unit::kScalar;
  int rows = 0;
  int columns = 0;
  int warp_rows = 0;
  int warp_columns = 0;  // Of sums, so a partner's count too.
  // A block has two warp groups with a task each, and one's epilogue runs beside the other's sums.
  bool takes_turns = false;
  int stages = 0;
  int parts = 1;
  int cluster = 1;  // Blocks, one above another, that share their right tiles.
  int slabs = 0;    // For each warp's FragmentWriter; 0 for a ResultWriter.
  // After so many steps the sums are set aside, so that their error grows slowly. 0 for never.
  int steps_per_subtotal = 0;
  bool stores_subtotals = false;  // They are so rare that they need no registers.
  double clocks = 0;              // As estimated.

  int task_warps() const { return rows / warp_rows * std::max(columns / warp_columns, 1); }
  int warps() const { return task_warps() * (takes_turns ? 2 : 1); }
  int staging_bytes() const {  // For each warp.
    return slabs > 0 ? slabs * FragmentWriter::kSlabBytes : ResultWriter::kWarpBytes;
  }
};

// Typical sizes of one matrix of a product, or of one group's share.
struct Sizes {
  int64_t batch = 1;
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t depth = 1;
};

// The tiling that a simple model of the chip finds fastest. Only a partner can leave none.
std::optional<Tiling> ChooseTiling(Terms& terms, PlanBuilder& plan, const Multiplication& product,
                                   Unit unit, const Sizes& sizes);

}  // namespace kiln::cuda
