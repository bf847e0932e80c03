#pragma once

#include <vector>

#include "kiln/codegen/fusion/fused_kernel.h"
#include "kiln/codegen/generate/schedule.h"
#include "kiln/codegen/plan_builder.h"

// The one way to share a fold or a scan among tasks: each takes a part and stores a partial result,
// and another kernel combines those.
namespace kiln {

struct Piece {
  FusedKernel kernel;
  bool has_schedule = false;  // If not, it needs one of its own.
};

// The kernels that do the work of one with sweeps under that schedule, in order.
std::vector<Piece> Split(Terms& terms, PlanBuilder& plan, FusedKernel kernel,
                         const KernelSchedule& schedule);
// The two kernels of the Apart schedule, in order.
std::vector<FusedKernel> Halves(Terms& terms, FusedKernel kernel);

// How many clusters, or lone blocks, a kernel that folds its rows keeps on the GPU.
int ResidentClusters(const Gpu& gpu, const RowSweep& sweep);

// Cuts the rows of a kernel of one sweep. Rows that start out of line get room to be shifted.
void CutIntoParts(PlanBuilder& plan, FusedKernel& kernel, const KernelSchedule& schedule);

// Whether the parts of a scan can wait for the totals before them within one launch.
bool ScansInOnePass(const KernelSchedule& schedule, bool has_chained_scans);
// Whether a scan of the sweep takes the prefixes of another.
bool HasChainedScans(const Terms& terms, const Sweep& sweep);
// The stage that gives only a scan's total.
Stage TotalOf(Stage scan);

}  // namespace kiln
