#pragma once

#include <span>
#include <string>

#include "kiln/graph/program.h"

namespace kiln {

// The backward graph, by reverse mode. Its inputs are the graph's, then a cotangent d_<name> for
// each float output. Its outputs are grad_<name> for each of the float inputs that `wrt` names. It
// takes the same launch scalars. docs/gradients.md gives the derivative at each kink and tie.
Graph Gradient(const Program& program, std::span<const std::string> wrt);

enum class Saving : uint8_t { kNothing, kCostlyValues };

struct GradientPasses {
  Graph forward;   // The graph, with the saved values as further outputs.
  Graph backward;  // As Gradient gives it, with the saved values as further inputs.
};

// Both passes of a vector-Jacobian product. A new name that is taken gets underscores added.
GradientPasses Vjp(const Program& program, std::span<const std::string> wrt,
                   Saving saving = Saving::kCostlyValues);

}  // namespace kiln
