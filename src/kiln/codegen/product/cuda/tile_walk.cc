#include "kiln/codegen/product/cuda/tile_walk.h"

namespace kiln::cuda {

TileWalk::TileWalk(KernelBuilder& b, const Terms& terms, const Product& scores,
                   const ScoreMask& mask, const Extent& parts)
    : b_(b),
      terms_(terms),
      mask_(mask),
      queries_(mask.tile().queries),
      keys_(mask.tile().keys),
      parts_(parts),
      query_tiles_(b.plan().CeilDiv(scores.m, queries_)),
      matrices_(scores.batch * parts) {
  PlanBuilder& plan = b.plan();
  const Extent is_plenty = plan.LessEqual(plan.target().gpu().multiprocessors + 1, blocks());
  if (mask.live() != Terms::kTrue) mirrored_ = plan.FloorDiv(query_tiles_, 2) * is_plenty;
}

Scope TileWalk::ScopeOf(Value batch) const {
  Scope scope(b_, terms_, 1);
  scope.Bind(kBatchSlot, batch);
  return scope;
}

TileWalk::Task TileWalk::Locate(Value matrix, Value query_tile) const {
  const Value parts = Count(parts_);
  Task task{matrix / parts, matrix % parts, query_tile * queries_};
  Scope scope = ScopeOf(task.batch);
  const Span keys = mask_.Keys(scope, {task.first_query, task.first_query + queries_});
  const Value begin = keys.begin / keys_;
  const Value end = Select(keys.begin < keys.end, (keys.end + (keys_ - 1)) / keys_, begin);
  const Value length = (end - begin + parts - 1) / parts;
  task.begin = begin + task.part * length;
  task.end = parts_ != 1 ? Min(task.begin + length, end) : end;
  return task;
}

Value TileWalk::IsEmpty(const Task& task, Value tile) const {
  Scope scope = ScopeOf(task.batch);
  return mask_.IsEmpty(scope, {task.first_query, task.first_query + queries_},
                       {tile * keys_, (tile + 1) * keys_});
}

Value TileWalk::SkipEmpty(const Task& task, Value tile) const {
  if (mask_.live() == Terms::kTrue) return tile;
  const ir::Variable next = b_.Var(tile);
  b_.Loop([&] {
    b_.BreakIf((next.Get() >= task.end) | ~IsEmpty(task, next.Get()));
    next.Set(next.Get() + 1);
  });
  return next.Get();
}

void TileWalk::ForTilesAfter(const Task& task, Value tile,
                             const std::function<void(Value)>& body) const {
  const ir::Variable current = b_.Var(tile);
  b_.Loop([&] {
    const Value next = SkipEmpty(task, current.Get() + 1);
    b_.BreakIf(next >= task.end);
    current.Set(next);
    body(next);
  });
}

// Under a causal mask the last queries have the most work, so they start first.
TileWalk::Task TileWalk::TaskOfBlock() const {
  const Value tiles = Count(query_tiles_);
  return Locate(b_.Block() / tiles, tiles - 1 - b_.Block() % tiles);
}

void TileWalk::ForEachTask(const Roles& roles, const std::function<void(const Task&)>& body) const {
  roles.ForEachTask(b_, rounds(), [&](Value number) {
    const Value own = number % Count(query_tiles_ - mirrored_);
    const Value count =
        mirrored_ == 0 ? Int32(b_, 1) : Convert(own < b_.Int(mirrored_, kI32), kI32) + 1;
    b_.For(0, count, 1, [&](Value half) {
      body(Locate(number / Count(query_tiles_ - mirrored_),
                  Select(Eq(half, 0), Count(query_tiles_) - 1 - own, own)));
    });
  });
}

}  // namespace kiln::cuda
