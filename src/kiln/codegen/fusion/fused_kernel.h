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
// earlier stages of the same sweep. A stage may fold the rows instead.
struct Sweep {
  Extent length;
  bool reverse = false;
  std::vector<Stage> stages;
  int level = 0;  // It needs totals only from sweeps of lower levels.
};

// How a schedule has shared a fold or scan among tasks.
struct Parts {
  Extent count = 1;              // Of each row. In a kernel that folds its rows, of each column.
  int64_t length = 0;            // In columns; 0 if rows are whole.
  bool are_shared = false;       // Another kernel relies on where each part begins.
  bool are_interleaved = false;  // The last axis of the rows then lies together in memory.
};

struct FusedKernel {
  Shape row_shape;              // The axes that were flattened into rows.
  std::optional<Stage> custom;  // In its own axes. A kernel with one has no sweeps.
  std::vector<Sweep> sweeps;
  std::vector<Stage> row_stages;     // Maps with one value a row. They run last.
  std::vector<Stage> column_stages;  // Maps with one value a column, from the folds of the rows.
  Parts parts;

  Extent rows() const { return ElementCount(row_shape); }
  bool is_split() const { return parts.length != 0; }
  bool HasRaggedPart(const Sweep& sweep) const {
    return is_split() && parts.count * parts.length != sweep.length;
  }
  std::vector<Stage*> Stages();
  std::vector<const Stage*> Stages() const;
  std::vector<TermId> Roots() const;
};

inline bool FoldsRows(const Stage& stage) { return stage.folded == AxisBit(kRowSlot); }

}  // namespace kiln
