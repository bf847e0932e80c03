#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kiln/graph/graph.h"

namespace kiln {

// A scan node's operands, by their part.
struct ScanOperands {
  explicit ScanOperands(const Node& scan);

  ValueId init;
  std::span<const ValueId> xs;
  std::span<const ValueId> consts;
  std::span<const ValueId> results;  // `next`, `y`, and `stop` if there is one.
  ValueId next;
  ValueId y;
  std::optional<ValueId> stop;
};

// The shape of `count` rows of the shape `row`.
Shape Stacked(const Extent& count, Shape row);

// A node's operands without a scan's consts, which mean nothing unless its body reads them.
std::vector<ValueId> EssentialOperands(const Node& node);

// By value: whether some output depends on it.
std::vector<bool> LiveValues(const Graph& graph);

// By value: whether it is a placeholder, or depends on one other than through a scan. Several
// scans may share such a value, and each gives the placeholders its own meaning.
std::vector<bool> BodyValues(const Graph& graph);

// Drops the bounds that always hold or that another implies, and sorts the rest.
void Normalize(LaunchDemands& demands);

}  // namespace kiln
