#pragma once

#include "kiln/base/target.h"
#include "kiln/codegen/tensor/stage.h"

// The custom stages that work along one axis, which is followed by `inner_axes` others.
namespace kiln {

// The stage's one value is the operand. Its totals are the sorted values and their positions. If
// only the first of them are wanted, the stage has the result's axes and then a folded one, which
// stands for the sorted axis in the operand.
struct SortAlgorithm final : Algorithm {
  SortAlgorithm(int inner_axes, bool descending) : inner_axes(inner_axes), descending(descending) {}

  bool TakesEpilogue() const override { return true; }
  void Schedule(Launcher& launcher, const FusedKernel& kernel) const override;

  int inner_axes;
  bool descending;
};

// About how many times each element of a line is read, to find the first k.
Extent ReadsToSelect(const Target& target, const Extent& length, const Extent& k);

// The stage has the result's axes and then a folded one, which stands for the scattered axis in
// the updates. Its values are the base, each update's destination, and the update. A destination
// is an i64 in [0, extent], and `extent` drops the update.
struct ScatterAlgorithm final : Algorithm {
  ScatterAlgorithm(int inner_axes, ScatterKind kind) : inner_axes(inner_axes), kind(kind) {}

  bool TakesEpilogue() const override { return true; }
  void Schedule(Launcher& launcher, const FusedKernel& kernel) const override;

  int inner_axes;
  ScatterKind kind;
};

}  // namespace kiln
