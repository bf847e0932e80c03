#pragma once

#include <vector>

#include "kiln/graph/graph.h"

namespace kiln::grad {

// The max folds of a canonical graph that no output depends on in exact arithmetic, such as the one
// that steadies a spelled-out softmax or log-sum-exp. Their adjoints would cost two more dependent
// folds, only to come to zero.
std::vector<ValueId> CancellingMaxima(const Graph& graph);

}  // namespace kiln::grad
