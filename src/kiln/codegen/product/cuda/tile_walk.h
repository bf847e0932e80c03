#pragma once

#include <functional>

#include "kiln/codegen/product/cuda/task_queue.h"
#include "kiln/codegen/product/score_mask.h"

namespace kiln::cuda {

// How blocks share out the tiles of a matrix of scores. A task keeps a tile of queries, and goes
// through those tiles of one part of the keys that the mask does not rule out.
class TileWalk {
 public:
  struct Task {
    Value batch;
    Value part;
    Value first_query;
    Value begin;  // In tiles of keys.
    Value end;
  };

  TileWalk(KernelBuilder& b, const Terms& terms, const Product& scores, const ScoreMask& mask,
           const Extent& parts = 1);

  Scope ScopeOf(Value batch) const;
  Value IsEmpty(const Task& task, Value tile) const;
  // The first tile from this one on that is not ruled out, or one past the task's end.
  Value SkipEmpty(const Task& task, Value tile) const;
  // Calls `body` for each tile after `tile` that is not ruled out.
  void ForTilesAfter(const Task& task, Value tile, const std::function<void(Value)>& body) const;

  Extent tasks() const { return matrices_ * query_tiles_; }
  // With a block for each task.
  Task TaskOfBlock() const;
  // With blocks that stay.
  TaskQueue Queue(const SharedBytes& shared, const Roles& roles) const;
  void ForEachTask(const TaskQueue& queue, TaskQueue::Role role,
                   const std::function<void(const Task&)>& body) const;

 private:
  Value Count(const Extent& extent) const { return Max(b_.Int(extent, kI32), 1); }
  Task Locate(Value matrix, Value query_tile) const;

  KernelBuilder& b_;
  const Terms& terms_;
  const ScoreMask& mask_;
  const int queries_;  // Of a tile.
  const int keys_;
  const Extent parts_;
  const Extent query_tiles_;
  const Extent matrices_;
  const Extent key_count_;
};

}  // namespace kiln::cuda
