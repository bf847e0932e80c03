#pragma once

#include <span>
#include <string>

#include "kiln/graph/program.h"

namespace kiln {

// The backward graph, by reverse mode. Its inputs are the graph's, then a cotangent d_<name> for
// each float output. Its outputs are grad_<name> for each of the float inputs that `wrt` names. It
// takes the same launch scalars. docs/gradients.md gives the derivative at each kink and tie.
Graph Gradient(const Program& program, std::span<const std::string> wrt);

}  // namespace kiln
