#pragma once

#include <vector>

#include "kiln/codegen/choose/storing.h"
#include "kiln/graph/graph.h"

namespace kiln {

// What lowering a node needs to know of the nodes after it. Each is by ValueId.
struct GraphFacts {
  explicit GraphFacts(const Graph& graph);

  std::vector<Uses> uses;
  std::vector<bool> in_body;  // It depends on a scan's placeholder.
  // A narrow value may keep f32 precision, but one that reaches a matrix unit is rounded for all.
  std::vector<bool> rounded;
  std::vector<bool> multiplied;  // It is narrow and reaches a matrix unit, as it is or moved.
  // It is a product or a negation, or holds the elements of one.
  std::vector<bool> may_cancel;
  // It is a sum of products, which may be fused into it as multiply-adds.
  std::vector<bool> contracts;
};

// Whether operand `product` of `value` may be fused into it as a multiply-add. A fused product is
// not rounded, so taking an equal one from it would leave the rounding error, and not 0.
bool CanContract(const Graph& graph, const GraphFacts& facts, ValueId value, size_t product);

}  // namespace kiln
