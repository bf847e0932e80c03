#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "kiln/graph/grad/adjoint.h"

namespace kiln::grad {

// A node of a canonical graph, and the adjoint of its result, which is not zero.
struct Site {
  Value result;
  Adjoint adjoint;

  const Node& node() const;
  const Attributes& attributes() const { return node().attributes; }
  Value operand(size_t i) const { return {result.graph(), node().operands[i]}; }
  // The adjoint in the result's full shape.
  Value Expanded() const { return adjoint.Expand(result.shape()); }
};

// Each gives what a node adds to the adjoint of one operand, a float or complex one.

// Before the operand's broadcast is undone.
Adjoint ElementwiseAdjoint(const Site& site, size_t operand);
// Folds, prefix scans, sorts, softmax and matrix products.
Adjoint FoldAdjoint(const Site& site, size_t operand);
// For a product whose left operand is a softmax, or a multiple of one: the softmax's own operand,
// and what its adjoint gains.
std::optional<std::pair<Value, Value>> AttentionAdjoint(const Site& product,
                                                        const std::vector<bool>& is_active);
// Layout and indexing. `offset` is where a concat's operand begins.
Adjoint MovementAdjoint(const Site& site, size_t operand, const Extent& offset);

// The mask of the elements of `x` that are the `extreme`, which is NaN if any of them is.
inline Value Attains(Value x, Value extreme) { return Equal(x, extreme) | Ne(x, x); }

}  // namespace kiln::grad
