#pragma once

#include "kiln/graph/event/event_kernel.h"
#include "kiln/v1/event.pb.h"

namespace kiln {

// Checks the kernel, and throws kInvalid if it breaks a rule.
EventKernel FromProto(const v1::EventKernel& message);
void ToProto(const EventKernel& kernel, v1::EventKernel* message);

}  // namespace kiln
