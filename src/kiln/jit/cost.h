#pragma once

#include <optional>

#include "kiln/codegen/plan_builder.h"
#include "kiln/graph/program.h"
#include "kiln/runtime/artifact.h"

namespace kiln {

// Adds up what the schedules say of their kernels. Empty if that depends on a symbol.
std::optional<Cost> EstimateCost(const Program& program, const ScheduledProgram& scheduled);

}  // namespace kiln
