#pragma once

#include <cstdint>

#include "kiln/graph/ops.h"

namespace kiln {

// Ops that are lowered in the same way.
enum class Family : uint8_t {
  kElementwise,
  kSource,
  kLayout,
  kIndexedRead,
  kScatter,
  kReduction,
  kSort,
  kMatMul,
  kRecurrence,  // With its placeholders and views.
};

// For an op of a canonical graph.
Family FamilyOf(Op op);

}  // namespace kiln
