#pragma once

#include "kiln/graph/graph.h"
#include "kiln/v1/graph.pb.h"

namespace kiln {

Graph FromProto(const v1::Graph& message);
void ToProto(const Graph& graph, v1::Graph* message);

}  // namespace kiln
