#pragma once

#include <optional>
#include <vector>

#include "kiln/codegen/tensor/stage.h"

namespace kiln {

// A fused kernel sees every tensor as rows, which are independent, and columns, along which it
// folds. Its stages have the shape {rows, columns}, whatever shapes and axis orders they came with.
inline constexpr int kRowSlot = 0;
inline constexpr int kColumnSlot = 1;
// Numbers the partial results of a fold that no single task sees all of.
inline constexpr int kPartSlot = 2;

// One pass along the columns. Its stages may use the totals of earlier sweeps, and the prefixes of
// earlier stages of the same sweep. A stage that folds the rows instead gives partial results.
struct Sweep {
  Extent length;
  bool reverse = false;
  std::vector<Stage> stages;
};

struct Layout {
  // Whether neighbouring lanes hold neighbouring rows, rather than neighbouring columns.
  bool across_rows = false;
  // With too few rows to fill the machine, each is cut into parts of `part_length` columns.
  bool is_split = false;
  Extent parts = 1;
  Extent part_length;
  bool operator==(const Layout&) const = default;
};

struct FusedKernel {
  Shape row_shape;  // The axes that were flattened into rows.
  Layout layout;
  bool shares_parts = false;  // Another kernel relies on where each part begins.
  Extent row_parts = 1;       // Into how many runs the rows are cut for the stages that fold them.
  std::optional<Stage> custom;  // In its own axes. A kernel with one has no sweeps.
  std::vector<Sweep> sweeps;
  std::vector<Stage> row_stages;  // Maps with one value a row. They run last.

  Extent rows() const { return ElementCount(row_shape); }
  std::vector<Stage*> Stages();
  std::vector<const Stage*> Stages() const;
  std::vector<TermId> Roots() const;
};

inline bool FoldsRows(const Stage& stage) { return stage.folded == AxisBit(kRowSlot); }

}  // namespace kiln
