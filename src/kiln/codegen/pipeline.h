#pragma once

#include <string>

#include "kiln/base/target.h"
#include "kiln/codegen/choose/steering.h"
#include "kiln/codegen/plan_builder.h"
#include "kiln/graph/graph.h"

namespace kiln {

// Lowers, fuses and schedules a canonical tensor graph. The same graph and target always give the
// same result.
ScheduledProgram Schedule(const Graph& graph, const Target& target, const Steering& steering = {});

// What each pass leaves, as text. Each result is also verified.
std::string TracePasses(const Graph& graph, const Target& target);

}  // namespace kiln
