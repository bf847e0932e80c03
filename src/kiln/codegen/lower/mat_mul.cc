#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <numeric>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/lower/complex_parts.h"
#include "kiln/codegen/lower/graph_lowering.h"
#include "kiln/codegen/product/algorithms.h"

namespace kiln {
namespace {

// A fold computes its operands anew for each element of the result.
constexpr int kLargestRecomputedCost = 12;

// Whether the operand follows from an earlier kernel's result and takes no more room than what it
// is made from. That kernel can then store it, at no cost.
bool IsFreeToStore(const Lowering& lowering, const Tensor& x) {
  const Terms& terms = lowering.terms;
  const PlanBuilder& plan = lowering.plan;
  if (terms[Unwidened(terms, x.term())].kind == TermKind::kLoad) return false;
  Extent count = 1;
  for (size_t slot = 0; slot < x.shape.size(); ++slot) {
    if ((terms.AxesOf(x.term()) & AxisBit(slot)) != 0) count *= x.shape[slot];
  }
  const int bytes = SizeOf(terms[Narrowest(terms, x.term())].dtype);
  const std::vector<BufferId> reads = Reads(terms, {.values = x.parts});
  const std::vector<TermId> loads = terms.Find(x.parts, TermKind::kLoad);
  return !std::ranges::all_of(reads, [&](BufferId buffer) { return plan.IsInput(buffer); }) &&
         std::ranges::any_of(reads, [&](BufferId buffer) {
           // A gate is made from both halves of its buffer.
           const int64_t parts =
               std::ranges::count(loads, buffer, [&](TermId load) { return terms[load].id; });
           const Extent& elements = plan.ElementsOf(buffer);
           return (elements == count || elements == count * parts) &&
                  SizeOf(plan.ElementType(buffer)) >= bytes;
         });
}

// An operand as a term over the stage's axes. `side` is 0 for the left one.
TermId Factor(Lowering& lowering, const Stage& product, const Tensor& x, int side) {
  const Point point = lowering.terms.Axes(product.shape);
  Point source(point.end() - 1 - x.shape.size(), point.end() - 1);
  source[source.size() - 1 - side] = point.back();
  return lowering.Reindex(x, product.shape, source).term();
}

using Pair = std::array<Tensor, 2>;

// The product of the operands' real parts.
Stage StageOf(Lowering& lowering, const Pair& operands, const Shape& shape) {
  Stage stage{.kind = Stage::Kind::kCustom, .shape = shape, .folded = AxisBit(shape.size())};
  stage.shape.push_back(operands[0].shape.back());
  for (const int side : {0, 1})
    stage.values.push_back(Factor(lowering, stage, operands[side], side));
  return stage;
}

// A product may skip or repeat loads, so a gather's indices are checked beforehand, on their way to
// a temporary. Nothing if a check is of something else.
std::optional<Tensor> WithCheckedIndices(Lowering& lowering, Tensor x) {
  Terms& terms = lowering.terms;
  // A softmax must stay as its folds saw it.
  if (!terms.Find(x.parts, TermKind::kSoftExp).empty()) return std::nullopt;
  while (true) {
    const std::vector<TermId> checks = terms.Find(x.parts, TermKind::kCheck);
    if (checks.empty()) return x;
    const TermId value = terms[checks[0]].operands[0];
    const TermId fault = terms[checks[0]].operands[1];
    const std::vector<TermId> clamps = terms.Find({&value, 1}, TermKind::kClamp);
    if (clamps.empty() || terms.AxesOf(clamps.back()) != terms.AxesOf(fault) ||
        terms.AxesOf(fault) == terms.AxesOf(x.term())) {
      return std::nullopt;
    }
    const TermId index = terms[clamps.back()].operands[0];
    const TermId checked = lowering.Materialize({x.shape, {terms.Check(index, fault)}}).term();
    const TermId unchecked = Rewriter(terms, {.terms = {{index, checked}}})(value);
    x.parts = {Rewriter(terms, {.terms = {{checks[0], unchecked}}})(x.term())};
  }
}

// A product's operand cannot fault.
Tensor Unfaulting(Lowering& lowering, const Tensor& x) {
  if (lowering.terms.Find(x.parts, TermKind::kCheck).empty()) return x;
  const std::optional<Tensor> checked = WithCheckedIndices(lowering, x);
  return checked ? *checked : lowering.MaterializeAsRead(x);
}

// For a product that is sure to have a kernel of its own.
Tensor AsOperand(Lowering& lowering, const Tensor& x, std::span<const int> order = {}) {
  Tensor safe = Unfaulting(lowering, x);
  if (!IsFreeToStore(lowering, safe)) return safe;
  return order.empty() ? lowering.MaterializeAsRead(safe)
                       : lowering.MaterializeInOrder(safe, order);
}

Tensor EmitProduct(Lowering& lowering, Stage stage, const ProductAlgorithm& algorithm) {
  const Shape shape = Restrict({stage.shape.begin(), stage.shape.end() - 1}, ~stage.folded);
  const Store total = lowering.Allocate(lowering.terms[stage.values[0]].dtype, shape,
                                        lowering.AxesOf(stage.values));
  stage.totals = {total};
  stage.algorithm = std::make_shared<ProductAlgorithm>(algorithm);
  lowering.Emit(std::move(stage));
  return {shape, {lowering.LoadFrom(total)}};
}

Tensor MultiplyReals(Lowering& lowering, Pair operands, const TensorType& type) {
  Terms& terms = lowering.terms;
  const Shape& shape = type.shape;
  if (const Extent depth = operands[0].shape.back(); depth != 0 && depth != 1) {
    for (const int side : {1, 0}) operands[side] = Unfaulting(lowering, operands[side]);
    const bool is_taken =
        ProductAlgorithm::Takes(terms, lowering.plan, StageOf(lowering, operands, shape));
    for (const int side : {0, 1}) {
      Tensor& x = operands[side];
      const bool is_reused = shape[shape.size() - 1 - side] != 1;
      const bool is_costly = terms.Cost(x.parts) > kLargestRecomputedCost;
      if (is_taken ? IsFreeToStore(lowering, x) : is_reused && is_costly)
        x = lowering.MaterializeAsRead(x);
    }
    if (is_taken)
      return EmitProduct(lowering, StageOf(lowering, operands, shape),
                         ProductAlgorithm(type.dtype));
  }
  const Stage stage = StageOf(lowering, operands, shape);
  const TermId each = terms.Apply(Op::kMul, stage.values);
  return {shape, lowering.Fold(stage.shape, stage.folded, Monoid::kAdd, {each})};
}

Tensor MultiplyGroups(Lowering& lowering, Pair operands, Tensor ends, const TensorType& type) {
  Terms& terms = lowering.terms;
  if (operands[0].shape.back() == 0) return lowering.Fill(type, int64_t{0});
  for (Tensor& x : operands) x = AsOperand(lowering, x);
  if (terms[ends.term()].kind != TermKind::kLoad) ends = lowering.Materialize(ends);
  const bool groups_rows = type.shape.size() == 2;
  Stage stage =
      StageOf(lowering, operands, {ends.shape[0], operands[0].shape[0], type.shape.back()});
  stage.values.push_back(terms.Cast(ends.term(), kI64));
  if (groups_rows) stage.folded |= AxisBit(0);
  return lowering.Reshape(EmitProduct(lowering, std::move(stage),
                                      ProductAlgorithm(type.dtype, groups_rows ? kMSlot : kKSlot)),
                          type.shape);
}

// The scale of each element of a matrix.
Tensor ScalesOf(Lowering& lowering, Tensor scales, const Shape& shape) {
  Terms& terms = lowering.terms;
  if (terms[scales.term()].kind != TermKind::kLoad && terms.AxesOf(scales.term()) != 0)
    scales = lowering.Materialize(scales);
  Point point = terms.Axes(shape);
  for (const int axis : {0, 1}) {
    const Extent& count = scales.shape[axis];
    point[axis] =
        count == 1 ? Index() : terms.FloorDiv(point[axis], *DivideExactly(shape[axis], count));
  }
  return lowering.Reindex(Unfaulting(lowering, scales), shape, point);
}

// Scales that cover the whole sum multiply its result. Others multiply a GPU's subtotals, or else
// the operands.
Tensor MultiplyScaled(Lowering& lowering, Pair operands, const Pair& given_scales,
                      const TensorType& type) {
  Terms& terms = lowering.terms;
  const Extent depth = operands[0].shape.back();
  if (depth == 0) return lowering.Fill(type, int64_t{0});
  const Stage outline = StageOf(lowering, operands, type.shape);
  const bool has_subtotals =
      lowering.plan.target().is_cuda() && ProductAlgorithm::Takes(terms, lowering.plan, outline);
  const auto times = [&](std::optional<TermId> a, TermId b) {
    return a ? terms.Apply(Op::kMul, {*a, b}) : b;
  };
  std::optional<TermId> inside;
  std::optional<TermId> outside;
  for (const int side : {0, 1}) {
    const Tensor scales = ScalesOf(lowering, given_scales[side], operands[side].shape);
    const TermId scale = Factor(lowering, outline, scales, side);
    if ((terms.AxesOf(scale) & outline.folded) == 0) {
      outside = times(outside, scale);
    } else if (has_subtotals) {
      inside = times(inside, scale);
    } else {
      operands[side].parts = {times(operands[side].term(), scales.term())};
    }
  }
  const auto finish = [&](const Tensor& sums) {
    return Tensor{type.shape, {times(outside, sums.term())}};
  };
  if (!has_subtotals) return finish(MultiplyReals(lowering, operands, type));
  // fp8 instructions need both contiguous along the sum.
  for (const int side : {0, 1})
    operands[side] = AsOperand(lowering, operands[side], std::array{side, 1 - side});
  Stage stage = StageOf(lowering, operands, type.shape);
  stage.values.push_back(inside.value_or(terms.Constant(kF32, 1.0)));
  ProductAlgorithm algorithm(type.dtype);
  algorithm.is_scaled = true;
  return finish(EmitProduct(lowering, std::move(stage), algorithm));
}

// Two folds, which share their loads.
Tensor FoldComplex(Lowering& lowering, const Pair& operands, const Stage& product,
                   const Shape& shape) {
  Terms& terms = lowering.terms;
  std::array<std::vector<TermId>, 2> factors;
  for (const int side : {0, 1}) {
    const Tensor x = lowering.Repeated(operands[side], shape[shape.size() - 1 - side]);
    for (const TermId part : x.parts) {
      factors[side].push_back(Factor(lowering, product, {x.shape, {part}}, side));
    }
  }
  const auto times = [&](int p, int q) {
    return terms.Apply(Op::kMul, {factors[0][p], factors[1][q]});
  };
  Tensor result{shape};
  for (const TermId part : {terms.Apply(Op::kSub, {times(0, 0), times(1, 1)}),
                            terms.Apply(Op::kAdd, {times(0, 1), times(1, 0)})}) {
    result.parts.push_back(lowering.Fold(product.shape, product.folded, Monoid::kAdd, {part})[0]);
  }
  return result;
}

// One real product does all four multiplications of parts, and reads one operand as it lies in
// memory. Either the other operand or the result then takes twice its room.
Tensor MultiplyComplex(GraphLowering& graph, const Pair& operands, const Shape& shape) {
  Lowering& lowering = graph.lowering;
  Terms& terms = lowering.terms;
  const auto& [a, b] = operands;
  const Stage probe = StageOf(lowering, operands, shape);
  if (IsBelow(probe.shape.back(), 2) || !ProductAlgorithm::Takes(terms, lowering.plan, probe)) {
    return FoldComplex(lowering, operands, probe, shape);
  }
  const auto count = [](const Shape& of) { return Nominal(ElementCount(of)); };
  const int rows = count(b.shape) <= count(shape) + count(a.shape) / 2 ? 1 : 2;
  const Pair reals = rows == 1 ? Pair{PartsAlongRows(lowering, a), AsRotations(lowering, b)}
                               : Pair{PartsAlongColumns(lowering, a), PartsAlongRows(lowering, b)};
  const Tensor blocks =
      MultiplyReals(lowering, reals, {terms[a.term()].dtype, InBlocks(shape, {rows, 2})});
  const auto entry = [&](int row, int column) {
    return EntryOfBlocks(lowering, blocks, shape, {rows, 2}, {row, column});
  };
  if (rows == 1) return {shape, {entry(0, 0), entry(0, 1)}};
  return {shape,
          {terms.Apply(Op::kSub, {entry(0, 0), entry(1, 1)}),
           terms.Apply(Op::kAdd, {entry(0, 1), entry(1, 0)})}};
}

}  // namespace

Tensor LowerMatMul(GraphLowering& graph, ValueId product) {
  const Node& node = graph.graph.NodeOf(product);
  const Pair operands = {graph.tensors[node.operands[0]], graph.tensors[node.operands[1]]};
  if (IsComplex(node.type.dtype)) return MultiplyComplex(graph, operands, node.type.shape);
  if (node.op == Op::kMatMul) return MultiplyReals(graph.lowering, operands, node.type);
  const Tensor& third = graph.tensors[node.operands[2]];
  if (node.op == Op::kGroupedMatMul)
    return MultiplyGroups(graph.lowering, operands, third, node.type);
  return MultiplyScaled(graph.lowering, operands, {third, graph.tensors[node.operands[3]]},
                        node.type);
}

}  // namespace kiln
