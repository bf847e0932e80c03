#pragma once

#include <nlohmann/json_fwd.hpp>

#include "kiln/graph/event/event_kernel.h"

namespace kiln {

// A document is an event kernel if it has the key "instructions". The result is checked.
EventKernel ReadEventKernel(const nlohmann::json& document);

}  // namespace kiln
