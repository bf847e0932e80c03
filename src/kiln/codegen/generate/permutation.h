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

// The axes along which a host's tile is read, and those along which it is written, outermost
// first. A short axis takes its neighbours in memory with it.
struct TileSides {
  std::vector<int> read;
  std::vector<int> write;
};
TileSides SidesOfTiles(const Terms& terms, const Permutation& permutation);
Shape ExtentsOf(const Permutation& permutation, std::span<const int> axes);

}  // namespace kiln
