#pragma once

#include "kiln/codegen/fusion/fused_kernel.h"
#include "kiln/codegen/plan_builder.h"

// A scan of split rows starts each part from the total of the parts before it.
namespace kiln {

bool ScansParts(const FusedKernel& kernel);
// Whether a part can wait for the totals before it within one launch.
bool ScansInOnePass(const Target& target, const FusedKernel& kernel);

// Three kernels: each part's total, a scan of those totals, and the parts themselves.
std::vector<FusedKernel> InThreePasses(Terms& terms, PlanBuilder& plan, FusedKernel kernel);

// For a kernel of one sweep, puts a sweep before it with a stage for each of its scans. That
// stage's totals are what the scan starts from, once the schedule has replaced them by those of the
// parts before. Gives what each scan itself started from.
std::vector<std::vector<TermId>> AddSweepOfTotals(Terms& terms, PlanBuilder& plan,
                                                  FusedKernel& kernel);

}  // namespace kiln
