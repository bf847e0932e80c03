#include "kiln/codegen/lower/complex_parts.h"

#include <utility>

namespace kiln {
namespace {

Point PlaceInBlocks(Terms& terms, const Shape& shape, Cell size, Cell place) {
  Point point = terms.Axes(shape);
  Index& row = point[point.size() - 2];
  row = row * size.row + place.row;
  point.back() = point.back() * size.column + place.column;
  return point;
}

// `entries` are a block's, in row-major order.
Tensor StoreBlocks(Lowering& lowering, const Shape& shape, Cell size, std::vector<TermId> entries) {
  Terms& terms = lowering.terms;
  const Shape blocks = InBlocks(shape, size);
  const Store whole = lowering.Allocate(terms[entries[0]].dtype, blocks, lowering.AxesOf(entries));
  Stage stage{.shape = shape, .values = std::move(entries)};
  for (int i = 0; i < size.row * size.column; ++i) {
    const Point point = PlaceInBlocks(terms, shape, size, {i / size.column, i % size.column});
    stage.stores.push_back({whole.buffer, Rewriter(terms, Substitution::Of(point))(whole.offset)});
  }
  lowering.Emit(std::move(stage));
  return {blocks, {lowering.LoadFrom(whole)}};
}

}  // namespace

Shape InBlocks(Shape shape, Cell size) {
  shape[shape.size() - 2] *= size.row;
  shape.back() *= size.column;
  return shape;
}

TermId EntryOfBlocks(Lowering& lowering, const Tensor& blocks, const Shape& shape, Cell size,
                     Cell place) {
  return lowering.Reindex(blocks, shape, PlaceInBlocks(lowering.terms, shape, size, place)).term();
}

Tensor PartsAlongRows(Lowering& lowering, const Tensor& x) {
  Terms& terms = lowering.terms;
  const int last = static_cast<int>(x.shape.size()) - 1;
  if (const Term& re = terms[x.term()]; re.kind == TermKind::kLoad) {
    const Index start = re.index - terms.Axis(last, x.shape[last]) * 2;
    if (re.operands[0] == Terms::kTrue && (terms.AxesOf(start) & AxisBit(last)) == 0 &&
        x.parts[1] == terms.Load(re.id, re.dtype, re.index + 1)) {
      const Shape shape = InBlocks(x.shape, {1, 2});
      return {shape, {terms.Load(re.id, re.dtype, start + terms.Axis(last, shape[last]))}};
    }
  }
  return StoreBlocks(lowering, x.shape, {1, 2}, x.parts);
}

Tensor PartsAlongColumns(Lowering& lowering, const Tensor& x) {
  return StoreBlocks(lowering, x.shape, {2, 1}, x.parts);
}

Tensor AsRotations(Lowering& lowering, const Tensor& x) {
  const TermId re = x.parts[0];
  const TermId im = x.parts[1];
  return StoreBlocks(lowering, x.shape, {2, 2}, {re, im, lowering.terms.Apply(Op::kNeg, {im}), re});
}

}  // namespace kiln
