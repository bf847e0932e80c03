#pragma once

#include "kiln/base/target.h"
#include "kiln/codegen/plan_builder.h"
#include "kiln/graph/event/event_kernel.h"

namespace kiln {

// Turns an event kernel into one pass over the events, which lie across SIMD lanes or GPU threads.
ScheduledProgram Schedule(const EventKernel& kernel, const Target& target);

}  // namespace kiln
