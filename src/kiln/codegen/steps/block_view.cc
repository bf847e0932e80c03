#include "kiln/codegen/steps/block_view.h"

#include <bit>

#include "kiln/codegen/generate/accesses.h"

namespace kiln::steps {
namespace {

using ir::Value;

// The loop's axes move to the slots from here on, past those that a scope vectorizes.
constexpr int kFirstSlot = kLaneSlot + 1;

}  // namespace

void LoopScope::Preload(std::vector<TermId> roots) {
  for (TermId& root : roots) root = (*rewrite_)(root);
  scope.Preload(roots);
}

void LoopScope::Write(const Store& store, Value value) {
  const PendingStore pending{{store.buffer, (*rewrite_)(store.offset)}, value};
  scope.Write({&pending, 1});
}

Extent TaskCount(PlanBuilder& plan, const Shape& shape, const Tiling& tiling) {
  Extent count = shape[kGroup];
  for (const int side : kSides) count *= plan.CeilDiv(shape[side], tiling.block(side));
  return count;
}

BlockView::BlockView(KernelBuilder& b, Terms& terms, const Shape& shape, const Tiling& tiling,
                     Value task)
    : b_(b), terms_(terms), shape_(shape), tiling_(tiling), group_(task) {
  const Scope any(b, terms, 1);
  time_type_ = any.CounterType(shape[kTime]);
  for (const int side : {kColumns, kRows}) {
    const int block = tiling.block(side);
    const Extent parts = b.plan().CeilDiv(shape[side], block);
    const Value rest = b.Divide(group_, parts);
    const DType dtype = any.CounterType(shape[side]);
    const Value part = parts == 1 ? b.Int(0) : group_ - rest * b.Int(parts, task.dtype());
    first_[side] = Convert(part, dtype) * block;
    positions_[side] = IsRagged(side)
                           ? Convert(Min(b.Int(shape[side], dtype) - first_[side], block), kI32)
                           : b.Int(block, kI32);
    group_ = rest;
  }
}

Value BlockView::Position(int side, Value within) const {
  return first_[side] + Convert(within, first_[side].dtype());
}

LoopScope BlockView::Bind(const std::array<Value, 4>& point, const std::array<int, 4>& shifts,
                          int vector_axis, int lanes) {
  Scope scope(b_, terms_, lanes);
  Substitution axes;
  for (int axis = 0; axis < std::ssize(point); ++axis) {
    const Extent& extent = shape_[axis];
    if (axis != vector_axis) {
      axes.axes[axis] = terms_.Axis(kFirstSlot + axis, extent);
      if (point[axis]) scope.Bind(kFirstSlot + axis, point[axis], shifts[axis]);
      continue;
    }
    axes.axes[axis] = Chunked(terms_, b_.plan(), extent, lanes);
    scope.BindChunk(point[axis] >> std::countr_zero(static_cast<unsigned>(lanes)), shifts[axis],
                    extent.KnownFactor() % lanes == 0 ? std::nullopt : std::optional(extent));
  }
  const auto rewriter = rewriters_.try_emplace({vector_axis, lanes}, terms_, std::move(axes)).first;
  return {std::move(scope), rewriter->second};
}

std::vector<LoopScope> BlockView::Elements(const Tile& tile, Value time) {
  const bool has_vectors = !b_.target().is_cuda();
  const int vector_side = has_vectors && tiling_.lanes.rows > 1 ? kRows : kColumns;
  const std::array point = {time, group_, Position(kRows, tile.first.rows),
                            Position(kColumns, tile.first.columns)};
  std::vector<LoopScope> scopes;
  for (int i = 0; i < tiling_.elements(); ++i) {
    const BySide<int> at{i / tiling_.tile.columns, i % tiling_.tile.columns};
    LoopScope& element = scopes.emplace_back(Bind(point, {0, 0, at.rows, at.columns}, vector_side,
                                                  has_vectors ? tiling_.lanes[vector_side] : 1));
    for (const int side : kSides) {
      const int shift = at[side] * (has_vectors ? tiling_.lanes[side] : 1);
      if (IsRagged(side)) element.scope.Restrict(tile.first[side] + shift < positions_[side]);
    }
  }
  return scopes;
}

LoopScope BlockView::At(const Patch& patch, const Spot& spot, Value first_step) {
  std::array point = {first_step + Convert(spot.step, time_type_), group_, first_.rows,
                      first_.columns};
  point[patch.side] = Position(patch.side, spot.position);
  LoopScope at = Bind(point, {}, patch.vector_axis, patch.lanes);
  at.scope.Restrict(spot.active);
  return at;
}

Value BlockView::Exists(const Tile& tile, int side, int i) const {
  if (!IsRagged(side)) return {};
  const int lanes = b_.target().is_cuda() ? 1 : tiling_.lanes[side];
  const Value left = positions_[side] - tile.first[side];
  return lanes == 1 ? i < left : b_.LaneIndex({kI32, lanes}) + i * lanes < left;
}

}  // namespace kiln::steps
