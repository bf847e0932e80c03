#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "kiln/graph/graph.h"

namespace kiln {

Graph ReadGraph(const nlohmann::json& document);

// A file cannot repeat an output or state a launch demand, so extra nodes say those things.
std::string ToJson(const Graph& graph);

}  // namespace kiln
