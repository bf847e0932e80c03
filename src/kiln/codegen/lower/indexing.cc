#include "kiln/codegen/lower/indexing.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "kiln/codegen/choose/storing.h"
#include "kiln/codegen/generate/indexing/algorithms.h"

namespace kiln {
namespace {

// The totals of a sort's stage, which the values and their positions share.
std::vector<Store> Sorted(Lowering& lowering, Stage wanted, const Shape& result,
                          const SortAlgorithm& algorithm) {
  for (const Stage& stage : lowering.sections.back().stages) {
    const auto* sort = dynamic_cast<const SortAlgorithm*>(stage.algorithm.get());
    if (sort != nullptr && sort->inner_axes == algorithm.inner_axes &&
        sort->descending == algorithm.descending && stage.shape == wanted.shape &&
        stage.folded == wanted.folded && stage.values == wanted.values) {
      return stage.totals;
    }
  }
  const AxisSet axes = lowering.AxesOf(wanted.values);
  std::vector<Store> totals = {
      lowering.Allocate(lowering.terms[wanted.values[0]].dtype, result, axes),
      lowering.Allocate(kI64, result, axes)};
  wanted.totals = totals;
  wanted.algorithm = std::make_shared<SortAlgorithm>(algorithm);
  lowering.Emit(std::move(wanted));
  return totals;
}

TermId Combined(Terms& terms, ScatterKind kind, TermId earlier, TermId later) {
  if (kind == ScatterKind::kAssign) return later;
  if (kind == ScatterKind::kAdd) return terms.Apply(Op::kAdd, {earlier, later});
  return terms.Apply(kind == ScatterKind::kMin ? Op::kMinimum : Op::kMaximum, {earlier, later});
}

// A scatter's index and source at one position along the axis.
struct Update {
  TermId destination;  // The axis's extent if the index is out of range.
  TermId value;
};

Update UpdateAt(Lowering& lowering, const Node& node, Operands operands, const Index& position) {
  Terms& terms = lowering.terms;
  const Shape& shape = node.type.shape;
  const int axis = node.attributes.axis;
  const bool takes_slices = node.op == Op::kIndexAdd;
  Point point = terms.Axes(shape);
  point[axis] = position;
  const Tensor source =
      takes_slices ? operands[2] : lowering.Broadcast(operands[2], operands[1].shape);
  const bool is_repeated = takes_slices && axis + 1 == std::ssize(shape);
  const Tensor indices =
      lowering.Repeated(operands[1], is_repeated ? CountAlong(shape, ~AxisBit(axis)) : 1);
  const TermId index = terms.Cast(
      lowering.Reindex(indices, shape, takes_slices ? Point{position} : point).term(), kI64);
  const TermId in_range = InRange(terms, index, shape[axis]);
  TermId destination = terms.Select(in_range, index, terms.ValueOf(shape[axis]));
  if (node.attributes.oob == OutOfBounds::kError) {
    destination = terms.Check(destination, terms.Not(in_range));
  }
  return {destination, lowering.Reindex(source, shape, point).term()};
}

}  // namespace

Tensor LowerSort(Lowering& lowering, const Node& node, const Tensor& x) {
  const Attributes& attributes = node.attributes;
  const Shape& shape = node.type.shape;
  const int rank = shape.size();
  const int axis = attributes.axis;
  const bool gives_values = node.op == Op::kSort || node.op == Op::kTopK;
  const bool is_top = node.op == Op::kTopK || node.op == Op::kArgTopK;
  if (x.shape[axis] == 1) {
    return gives_values ? Tensor{shape, x.parts} : lowering.Fill(node.type, int64_t{0});
  }
  Stage stage{.kind = Stage::Kind::kCustom, .shape = shape};
  TermId operand = x.term();
  if (shape != x.shape) {
    stage.folded = AxisBit(rank);
    stage.shape.push_back(x.shape[axis]);
    Point source = lowering.terms.Axes(shape);
    source[axis] = lowering.terms.Axis(rank, x.shape[axis]);
    const Extent reads = ReadsToSelect(lowering.plan.target(), x.shape[axis], shape[axis]);
    operand = lowering.Reindex(lowering.Repeated(x, reads), stage.shape, source).term();
  }
  stage.values = {Narrowest(lowering.terms, operand)};
  const SortAlgorithm sort(rank - 1 - axis, is_top ? attributes.largest : attributes.descending);
  const std::vector<Store> totals = Sorted(lowering, std::move(stage), shape, sort);
  return {shape, {lowering.LoadFrom(totals[gives_values ? 0 : 1])}};
}

Tensor LowerScatter(Lowering& lowering, const Node& node, Operands operands) {
  Terms& terms = lowering.terms;
  const Shape& shape = node.type.shape;
  const int rank = shape.size();
  const int axis = node.attributes.axis;
  const Extent& length = operands[1].shape[node.op == Op::kIndexAdd ? 0 : axis];
  const ScatterKind kind = node.op == Op::kScatter ? node.attributes.scatter : ScatterKind::kAdd;
  TermId result = operands[0].term();

  if (IsWorthComparing(length)) {
    const TermId position = terms.ValueOf(terms.Axis(axis, shape[axis]));
    for (int64_t i = 0; i < length.constant(); ++i) {
      const auto [destination, value] = UpdateAt(lowering, node, operands, i);
      result = terms.Select(terms.Apply(Op::kEqual, {destination, position}),
                            Combined(terms, kind, result, value), result);
    }
    return {shape, {result}};
  }
  const auto [destination, value] = UpdateAt(lowering, node, operands, terms.Axis(rank, length));
  Stage stage{.kind = Stage::Kind::kCustom,
              .shape = shape,
              .folded = AxisBit(rank),
              .values = {result, destination, value},
              .algorithm = std::make_shared<ScatterAlgorithm>(rank - 1 - axis, kind)};
  stage.shape.push_back(length);
  const Store total = lowering.Allocate(terms[result].dtype, shape, lowering.AxesOf(stage.values));
  stage.totals = {total};
  lowering.Emit(std::move(stage));
  return {shape, {lowering.LoadFrom(total)}};
}

}  // namespace kiln
