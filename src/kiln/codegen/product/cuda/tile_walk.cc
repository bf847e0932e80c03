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
      matrices_(scores.batch * parts),
      key_count_(scores.n) {}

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

// A mask makes tasks differ in length, so drawing them pays as soon as there are enough to share.
TaskQueue TileWalk::Queue(const SharedBytes& shared, const Roles& roles) const {
  constexpr double kScoresPerClock = 6;
  const double rounds = Nominal(tasks()) / b_.target().gpu().multiprocessors;
  const double clocks = rounds * queries_ * Nominal(key_count_) / Nominal(parts_) / kScoresPerClock;
  const bool draws =
      rounds > 1 && (mask_.live() != Terms::kTrue || TaskQueue::IsWorthDrawing(clocks));
  return {b_, shared, roles, tasks(), draws};
}

// Tasks go in sections of as few matrices as keep the chip busy, whose keys stay in the cache.
// Within a section the longest go first, so that all blocks end together.
void TileWalk::ForEachTask(const TaskQueue& queue, TaskQueue::Role role,
                           const std::function<void(const Task&)>& body) const {
  constexpr int kRoundsInASection = 2;
  const Value tiles = Count(query_tiles_);
  const Value usual = Count(b_.plan().CeilDiv(kRoundsInASection * b_.target().gpu().multiprocessors,
                                              b_.plan().Max(query_tiles_, 1)));
  queue.ForEach(role, [&](Value number) {
    if (mask_.live() == Terms::kTrue) return body(Locate(number / tiles, number % tiles));
    // Counting from the end leaves the last section whole.
    const Value left = Count(tasks()) - 1 - number;
    const Value first = left / (usual * tiles) * usual;
    const Value within = left - first * tiles;
    const Value matrices = Min(Count(matrices_) - first, usual);
    const Value rank = within / matrices;
    const auto length = [&](Value query_tile) {
      const Task task = Locate(first, query_tile);
      return task.end - task.begin;
    };
    const Value grows = length(Int32(b_, 0)) <= length(tiles - 1);
    body(Locate(first + within % matrices, Select(grows, rank, tiles - 1 - rank)));
  });
}

}  // namespace kiln::cuda
