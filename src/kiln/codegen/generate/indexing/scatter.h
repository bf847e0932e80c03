#pragma once

#include "kiln/codegen/generate/indexing/axis_view.h"

namespace kiln {

// A ScatterAlgorithm's stage. No schedule lets the timing of threads show in the result.
struct Scatter : AxisView {
  Scatter(Launcher& launcher, const FusedKernel& kernel, int inner_axes, ScatterKind kind);

  bool SumsFloats() const { return kind == ScatterKind::kAdd && IsFloat(dtype); }
  ir::Value Combine(ir::Value earlier, ir::Value later) const;
  // What changes nothing when combined. `assign` has none.
  ir::Value Identity(ir::Builder& b, ir::Type type) const;

  ScatterKind kind;
  Extent length;  // Updates in each line.
  TermId base;
  TermId destination;
  TermId update;
  DType dtype;
};

// For destinations that are the same along `inner`: inverts them, then writes each slice once.
void ScatterSlices(const Scatter& scatter);
// For many lines that share their destinations: inverts them, then gives each element a thread.
void ScatterLinesOnCuda(const Scatter& scatter);
// Applies each line's updates in order.
void ScatterElementsOnHost(const Scatter& scatter);
// Applies them all at once, by integer atomics.
void ScatterElementsOnCuda(const Scatter& scatter);

}  // namespace kiln
