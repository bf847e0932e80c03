#pragma once

#include "kiln/graph/graph.h"

namespace kiln {

bool HasOnlyForwardScans(const Graph& graph);

// Spells each scan's axis and direction as layout ops around a scan that goes forward along axis 0.
// They move no data, and the gradient rules and the compiler then know only one kind of scan.
Graph WithForwardScans(Graph graph);

}  // namespace kiln
