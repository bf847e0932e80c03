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
  return !std::ranges::all_of(reads, [&](BufferId buffer) { return plan.IsInput(buffer); }) &&
         std::ranges::any_of(reads, [&](BufferId buffer) {
           return plan.ElementsOf(buffer) == count && SizeOf(plan.ElementType(buffer)) >= bytes;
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

Tensor MultiplyReals(GraphLowering& graph, Pair operands, const Shape& shape) {
  Lowering& lowering = graph.lowering;
  Terms& terms = lowering.terms;
  Stage stage = StageOf(lowering, operands, shape);
  const Extent depth = stage.shape.back();

  const auto store = [&](int side) {
    operands[side] = lowering.MaterializeAsRead(operands[side]);
    stage.values[side] = Factor(lowering, stage, operands[side], side);
  };
  const auto store_if_it_faults = [&](int side) {
    if (terms.Find(operands[side].parts, TermKind::kCheck).empty()) return;
    const std::optional<Tensor> checked = WithCheckedIndices(lowering, operands[side]);
    if (!checked) return store(side);
    operands[side] = *checked;
    stage.values[side] = Factor(lowering, stage, operands[side], side);
  };
  const auto emit = [&](Stage custom) {
    const DType dtype = terms[custom.values[0]].dtype;
    const Store total = lowering.Allocate(dtype, shape, lowering.AxesOf(custom.values));
    custom.totals = {total};
    lowering.Emit(std::move(custom));
    return Tensor{shape, {lowering.LoadFrom(total)}};
  };

  if (depth != 0 && depth != 1) {
    store_if_it_faults(1);
    store_if_it_faults(0);
    const bool is_taken = ProductAlgorithm::Takes(terms, lowering.plan, stage);
    for (const int side : {0, 1}) {
      const bool is_reused = shape[shape.size() - 1 - side] != 1;
      const bool is_costly = terms.Cost(operands[side].parts) > kLargestRecomputedCost;
      if (is_taken ? IsFreeToStore(lowering, operands[side]) : is_reused && is_costly) store(side);
    }
    if (is_taken) {
      stage.algorithm = std::make_shared<ProductAlgorithm>();
      return emit(std::move(stage));
    }
  }
  const TermId each = terms.Apply(Op::kMul, stage.values);
  return {shape, lowering.Fold(stage.shape, stage.folded, Monoid::kAdd, {each})};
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
  const Tensor blocks = MultiplyReals(graph, reals, InBlocks(shape, {rows, 2}));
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
  return MultiplyReals(graph, operands, node.type.shape);
}

}  // namespace kiln
