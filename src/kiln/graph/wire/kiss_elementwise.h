#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "kiln/graph/expression.h"

namespace kiln {

// A KISS op with one or two operands, no attributes and an elementwise result.
struct KissElementwise {
  size_t arity = 0;
  std::function<ops::Value(const std::vector<ops::Value>&)> spell;
};

const KissElementwise* FindKissElementwise(std::string_view name);

// Gives `x`, or throws for an integer. A region promotes nothing, though the builder would.
ops::Value NoInteger(ops::Value x);

}  // namespace kiln
