#pragma once

#include <optional>
#include <vector>

#include "kiln/codegen/fusion/fused_kernel.h"

// Lining a stage's axes up with a kernel's rows and columns.
namespace kiln {

// Cuts each axis that the stage divides by one of its own factors in two, so that reshapes leave
// offsets that are plain sums of axes.
Stage SplitDividedAxes(Terms& terms, Stage stage);

// Where each axis of a stage is, in terms of a kernel's row and column. Every (row, column) is
// exactly one of the stage's points.
struct Binding {
  Point point;
  Extent columns = 1;
  bool operator==(const Binding&) const = default;
};

// The ways in which a kernel walks its buffers. A stage that walks one of them the same way reads
// what the kernel has just read or made.
class Frame {
 public:
  // The folded axes of `seed` become the columns, and the others the rows.
  Frame(Terms& terms, const Stage& seed);

  const Shape& row_shape() const { return row_shape_; }
  const Binding& seed_binding() const { return seed_binding_; }

  // The most promising first.
  std::vector<Binding> BindingsFor(const Stage& stage) const;
  // The stage over {rows, columns}, unless its folded axes are neither the one nor the other.
  std::optional<Stage> Apply(const Stage& stage, const Binding& binding) const;
  void Remember(const Stage& stage, const Binding& binding);

 private:
  // A one-to-one walk over [0, count): by the rows alone, or by rows and columns.
  struct Walk {
    std::optional<BufferId> buffer;  // None for the row-major order of the seed.
    Index position;
    Extent columns;
  };

  Terms* terms_;
  bool is_of_maps_;
  Shape row_shape_;
  Extent rows_;
  Binding seed_binding_;
  std::vector<Walk> walks_;
};

}  // namespace kiln
