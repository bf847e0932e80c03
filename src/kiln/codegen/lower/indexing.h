#pragma once

#include "kiln/codegen/lower/lowering.h"

// The ops in which the data decides where an element goes.
namespace kiln {

// `sort`, `top_k`, and the positions of both.
Tensor LowerSort(Lowering& lowering, const Node& node, const Tensor& x);
// `index_add`, `scatter_add` and `scatter`.
Tensor LowerScatter(Lowering& lowering, const Node& node, Operands operands);

}  // namespace kiln
