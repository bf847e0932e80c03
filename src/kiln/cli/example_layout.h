#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kiln/graph/program.h"

namespace kiln::cli {

// A tensor that a caller is about to pass.
struct Example {
  DType dtype = kF32;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // In elements. Empty means row-major.
  std::vector<bool> varying;     // By axis: whether later calls will have other strides.
};

// The program for inputs that are laid out as the examples are. With `bind` it is also specialised
// to their extents; without, its strides follow the symbols where the examples suggest how.
// A varying stride that follows from no extent becomes a symbol of its own.
Program FitToExamples(const Program& program, std::span<const Example> examples, bool bind);

}  // namespace kiln::cli
