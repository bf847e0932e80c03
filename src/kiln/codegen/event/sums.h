#pragma once

#include <span>
#include <vector>

#include "kiln/codegen/event/expression.h"

namespace kiln::event {

// The f64 sum over events of `weight` times `term`. An absent weight is 1.
Expr SumOverEvents(Expr term, Expr weight);

// The same for several terms, using that a sum is linear: additions and invariant factors move
// after it wherever that saves work or accumulators. This is how a gradient passes through a
// model's invariant part once a launch. Nodes below `first_movable` are computed at each event
// anyway.
std::vector<Expr> SumOverEvents(std::span<const Expr> terms, Expr weight, NodeId first_movable);

}  // namespace kiln::event
