#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "kiln/graph/attribute_spec.h"
#include "kiln/graph/graph.h"
#include "kiln/graph/json_fields.h"

namespace kiln {

Graph ReadGraph(const nlohmann::json& document);
// Those of one plain node, for a builder that checks each as it comes.
AttributeSpec ReadAttributes(const nlohmann::json& node, Op op,
                             const json_fields::SymbolScope& symbols);

// A file cannot repeat an output or state a launch demand, so extra nodes say those things.
std::string ToJson(const Graph& graph);

}  // namespace kiln
