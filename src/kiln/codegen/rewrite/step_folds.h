#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kiln/codegen/plan_builder.h"
#include "kiln/codegen/tensor/stage.h"

namespace kiln {

// For stages that end in a recurrence whose states the others read, and so cannot run in order:
// stages that can, with one loop for the recurrence and the folds that feed it. Nothing if the
// states' elements depend on each other in any other way. `contracts` is as for FoldWithinSteps.
std::optional<std::vector<Stage>> CloseCycle(Terms& terms, PlanBuilder& plan,
                                             std::span<const Stage> stages,
                                             const std::vector<bool>& contracts);

}  // namespace kiln
