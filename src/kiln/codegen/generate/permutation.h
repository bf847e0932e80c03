#pragma once

#include <optional>
#include <vector>

#include "kiln/codegen/fusion/fused_kernel.h"
#include "kiln/codegen/plan_builder.h"

namespace kiln {

// A kernel of maps that reads in one order of its axes, and writes in row-major order.
struct Permutation {
  Shape shape;                   // Axes that are neighbours in both orders count as one.
  std::vector<Stage> stages;     // Over those axes.
  std::vector<TermId> crossing;  // The loads that lie in the read order.
  std::vector<int> read_order;   // Innermost first.
};

std::optional<Permutation> FindPermutation(Terms& terms, const PlanBuilder& plan,
                                           const FusedKernel& maps);

}  // namespace kiln
