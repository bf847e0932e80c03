#include "kiln/graph/substitute.h"

#include <functional>

#include "kiln/base/error.h"
#include "kiln/graph/analysis.h"

namespace kiln {

Graph SubstituteSymbols(Graph graph, std::span<const Extent> replacements) {
  const std::function<Extent(SymbolId)> lookup = [&](SymbolId id) { return replacements[id]; };
  const auto replace = [&](Extent& extent) {
    if (!extent.IsConstant()) extent = extent.Substitute(lookup);
  };
  for (auto& [bound, reason] : graph.demands.bounds) {
    const Extent written = bound;
    replace(bound);
    if (bound.AsConstant().value_or(0) < 0) {
      Invalid("{}: {} comes to {}", reason, written.ToString(graph.symbols), bound.constant());
    }
  }
  Normalize(graph.demands);
  for (Input& input : graph.inputs) {
    for (Extent& extent : input.type.shape) replace(extent);
    for (Extent& stride : input.strides) replace(stride);
  }
  for (Node& node : graph.nodes) {
    for (Extent& extent : node.type.shape) replace(extent);
    replace(node.attributes.start);
    replace(node.attributes.length);
    replace(node.attributes.bound);
    for (auto& [before, after] : node.attributes.pads) {
      replace(before);
      replace(after);
    }
  }
  return graph;
}

void DropDenseStrides(Input& input) {
  if (input.strides.empty()) return;
  const Shape dense = DenseStrides(input.type.shape);
  for (size_t axis = 0; axis < dense.size(); ++axis) {
    // Nothing steps along an axis of extent 1, and frameworks put anything there.
    if (input.type.shape[axis] == 1) input.strides[axis] = dense[axis];
  }
  if (input.strides == dense) input.strides.clear();
}

}  // namespace kiln
