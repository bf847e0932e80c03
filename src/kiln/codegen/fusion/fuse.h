#pragma once

#include <optional>
#include <vector>

#include "kiln/codegen/fusion/fused_kernel.h"
#include "kiln/codegen/plan_builder.h"

namespace kiln {

struct FusedSection {
  std::vector<FusedKernel> kernels;
  std::optional<Extent> repeats;
};

// Gathers stages into kernels, so that a value stays in registers between its making and its uses
// and a shared input is read once. Each stage tries a few kernels only, so the time is linear.
// `most_folds` bounds the stages of a kernel that are not maps.
std::vector<FusedSection> Fuse(Terms& terms, PlanBuilder& plan,
                               const std::vector<Section>& sections, int most_folds);

}  // namespace kiln
