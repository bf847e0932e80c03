#pragma once

#include <string>
#include <vector>

#include "kiln/codegen/event/expression.h"
#include "kiln/graph/event/event_kernel.h"

namespace kiln::event {

// Adds to `graph` the effects that store a kernel's outputs and raise its faults, and gives them.
// `faults` receives the messages, by number.
std::vector<NodeId> LowerOutputs(const EventKernel& kernel, ExprGraph& graph,
                                 std::vector<std::string>& faults);

}  // namespace kiln::event
