#pragma once

#include <string>
#include <vector>

#include "kiln/codegen/choose/steering.h"
#include "kiln/codegen/fusion/fused_kernel.h"
#include "kiln/codegen/plan_builder.h"

namespace kiln {

// A schedule, for the launches at which `guard` is 1.
struct Case {
  Extent guard = 1;
  std::string condition;  // The guard, for people.
  FusedKernel kernel;     // With what the guard tells of its symbols.
  Candidate choice;
};

// A half of the Apart schedule, or a piece of a split, runs within a case already, and gets fewer.
enum class Role : uint8_t { kWhole, kHalf, kPiece };

// Picks by estimate, never by timing, so that every rank gets the same bits. A symbol may be any
// size, so a kernel with symbols may get a few cases. Exactly one holds at each launch.
std::vector<Case> Choose(Terms& terms, PlanBuilder& plan, const FusedKernel& kernel, Role role,
                         bool expects_large, const Steering& steering);

// The time of the kernel's best schedule at its usual size, in microseconds.
double Estimate(Terms& terms, PlanBuilder& plan, const FusedKernel& kernel);

}  // namespace kiln
