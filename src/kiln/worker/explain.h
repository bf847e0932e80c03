#pragma once

#include <string>

#include "kiln/jit/compiler.h"

// What `kiln explain` prints. Every program here is canonical, so none holds a user's text.
namespace kiln {

// The graph, its key's parts, and its kernels with the bytes that each moves.
std::string Explain(const Program& canonical, const Target& target, const ExplainOptions& options);

// Why two programs have different keys, or that they do not.
std::string ExplainDifference(const Program& first, const Program& second, const Target& target);

// Graphviz source for the graph, coloured by kernel.
std::string DrawKernels(const Program& canonical, const Target& target);

}  // namespace kiln
