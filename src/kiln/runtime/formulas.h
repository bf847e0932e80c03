#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "kiln/runtime/plan.h"

namespace kiln {

// Nothing on overflow.
std::optional<int64_t> Evaluate(const Formula& formula, std::span<const int64_t> table);
// Fills the table after its symbols. Returns false on overflow.
bool EvaluateFormulas(const Plan& plan, std::span<int64_t> table);

}  // namespace kiln
