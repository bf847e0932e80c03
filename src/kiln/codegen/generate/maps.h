#pragma once

#include <optional>
#include <vector>

#include "kiln/codegen/fusion/fused_kernel.h"
#include "kiln/codegen/generate/schedule.h"
#include "kiln/codegen/plan_builder.h"

// Changes to a kernel of maps that both targets make before they schedule it.
namespace kiln {

// Where an element's formula depends on which of a few equal pieces of an axis it is in, as after a
// `concat`, unrolling those makes the choice disappear, and they share their loads.
std::optional<KernelSchedule> MergingView(Terms& terms, const FusedKernel& maps);
// Does so for good, unless the pieces are so short that they share lines of the cache.
FusedKernel MergeLongPieces(Terms& terms, const FusedKernel& maps);

// Takes out of large maps the costly work that many elements would repeat, such as a channel's
// rsqrt. Returns the kernels that must first store it.
std::vector<FusedKernel> TakeOutRepeatedWork(Terms& terms, PlanBuilder& plan, FusedKernel& maps);

// The stages over the axes of a shape with as many elements.
std::vector<Stage> MapsOver(Terms& terms, const FusedKernel& maps, const Shape& shape);

// The maps as the one sweep that the schedule says, or as its segments. They are not yet split.
FusedKernel AsSweep(Terms& terms, const FusedKernel& maps, const KernelSchedule& schedule);
// The reverse, for a kernel of one sweep with only maps. Its axes take the order of its first
// store.
FusedKernel AsMaps(Terms& terms, const FusedKernel& kernel);

}  // namespace kiln
