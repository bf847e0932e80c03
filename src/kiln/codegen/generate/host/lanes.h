#pragma once

#include "kiln/codegen/generate/accesses.h"

// How many lanes a host kernel works on at once.
namespace kiln {

// As many as fill a register with the widest values. Indices and positions may take two.
int NativeLanes(const Terms& terms, const Target& target, const FusedKernel& kernel);
// Along rows of `length`, for a kernel that only maps.
int MapLanes(const Terms& terms, const Target& target, const FusedKernel& kernel,
             const Extent& length);
// Along rows, for one that folds or scans them.
int RowLanes(const Terms& terms, const Target& target, const FusedKernel& kernel);
// Across rows. Where each column lies in cache lines of its own, a step takes whole lines.
int ColumnLanes(const Terms& terms, const PlanBuilder& plan, const FusedKernel& kernel);

// Whether a line holds several columns of the access, as with tiny rows and windows.
bool HasAdjacentColumns(const Terms& terms, const Access& access);

}  // namespace kiln
