#pragma once

#include <cstdint>
#include <span>

#include "kiln/runtime/plan.h"

namespace kiln {

// Fills the table after its symbols. Returns false on overflow.
bool EvaluateFormulas(const Plan& plan, std::span<int64_t> table);

}  // namespace kiln
