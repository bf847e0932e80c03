#include "kiln/codegen/generate/indexing/scatter.h"

namespace kiln {
namespace {

FoldKind FoldOf(ScatterKind kind) {
  if (kind == ScatterKind::kMin) return FoldKind::kMin;
  return kind == ScatterKind::kMax ? FoldKind::kMax : FoldKind::kAdd;
}

}  // namespace

Scatter::Scatter(Launcher& launcher, const FusedKernel& kernel, int inner_axes, ScatterKind kind)
    : AxisView(launcher, kernel, inner_axes),
      kind(kind),
      length(stage().shape.back()),
      base(stage().values[0]),
      destination(stage().values[1]),
      update(stage().values[2]),
      dtype(terms[base].dtype) {}

ir::Value Scatter::Combine(ir::Value earlier, ir::Value later) const {
  return kind == ScatterKind::kAssign ? later : ir::FoldCombine(FoldOf(kind), earlier, later);
}

ir::Value Scatter::Identity(ir::Builder& b, ir::Type type) const {
  return SumsFloats() ? b.Constant(type, -0.0) : ir::FoldIdentity(b, FoldOf(kind), type);
}

}  // namespace kiln
