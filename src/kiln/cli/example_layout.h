#pragma once

#include <span>

#include "kiln/agent/protocol.h"
#include "kiln/graph/program.h"

namespace kiln::cli {

using agent::Example;

// The program for inputs that are laid out as the examples are. With `bind` it is also specialised
// to their extents; without, its strides follow the symbols where the examples suggest how.
// A varying stride that follows from no extent becomes a symbol of its own.
Program FitToExamples(const Program& program, std::span<const Example> examples, bool bind);

}  // namespace kiln::cli
