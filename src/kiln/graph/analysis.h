#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kiln/graph/graph.h"

namespace kiln {

// A scan node's operands, by their part.
struct ScanOperands {
  explicit ScanOperands(const Node& scan);

  std::span<const ValueId> inits;
  std::span<const ValueId> xs;
  std::span<const ValueId> consts;
  std::span<const ValueId> results;  // The nexts, the ys, and `stop` if there is one.
  std::span<const ValueId> nexts;
  std::span<const ValueId> ys;
  std::optional<ValueId> stop;
};

// The slot that a scan's own name stands for. Its slots are its stacked ys, then its last carries.
inline int64_t OwnSlot(const Attributes& scan) {
  return scan.emit == ScanEmit::kAll ? 0 : scan.n_ys;
}
// The axis along which a scan steps through one of its xs, or stacks a y, of this rank.
inline int StepAxis(const Attributes& scan, size_t rank) {
  return scan.axis < 0 ? scan.axis + static_cast<int>(rank) : scan.axis;
}
// The shape of `count` rows of the shape `row`.
Shape Stacked(const Extent& count, Shape row);
// The shape of all the rows that a scan takes, from that of one, and back.
Shape Stacked(const Attributes& scan, Shape row);
Shape RowOf(const Attributes& scan, Shape stack);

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
