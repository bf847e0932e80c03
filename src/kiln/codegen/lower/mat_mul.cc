#include "kiln/codegen/lower/lowering.h"

namespace kiln {

Tensor LowerMatMul(Lowering& lowering, const Node& node, Operands operands) {
  Terms& terms = lowering.terms;
  const int rank = node.type.shape.size();
  Shape shape = node.type.shape;
  shape.push_back(operands[0].shape.back());
  const Point point = terms.Axes(shape);
  const auto factor = [&](const Tensor& x, const Index& row, const Index& column) {
    Point source(point.begin() + rank - x.shape.size(), point.begin() + rank - 2);
    source.insert(source.end(), {row, column});
    return lowering.Reindex(x, shape, source).term();
  };
  const TermId product = terms.Apply(Op::kMul, {factor(operands[0], point[rank - 2], point[rank]),
                                                factor(operands[1], point[rank], point[rank - 1])});
  return {node.type.shape, lowering.Fold(shape, AxisBit(rank), Monoid::kAdd, {product})};
}

}  // namespace kiln
