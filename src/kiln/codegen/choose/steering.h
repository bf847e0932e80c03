#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "kiln/codegen/choose/candidate.h"

namespace kiln {

// Overrules the model, for tests and for fitting. It sees each kernel's candidates, the model's
// choice first, and gives the position of the one to use.
using Steering = std::function<size_t(std::span<const Candidate>)>;

// Gives the kernels these schedules in turn, and the model's choice to any others. It throws
// kInvalid at one that is not a candidate.
Steering Force(std::vector<KernelSchedule> schedules);

// Draws a kind of schedule, and then one of that kind, so that rare kinds come up too.
Steering DrawAtRandom(uint64_t seed);

}  // namespace kiln
