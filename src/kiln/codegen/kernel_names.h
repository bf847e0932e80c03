#pragma once

#include <vector>

#include "kiln/codegen/plan_builder.h"

namespace kiln {

// Completes each kernel's list of nodes, and names it after the ops that tell most of what it does,
// such as "max_exp_sum". Users' own names stay out of code.
void NameKernels(const Graph& graph, std::vector<KernelSummary>& summaries);

}  // namespace kiln
