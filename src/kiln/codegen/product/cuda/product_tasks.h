#pragma once

#include <string>

#include "kiln/codegen/product/cuda/tiling.h"

namespace kiln::cuda {

struct ProductTask {
  Value DepthAt(Value step, int depth) const { return first_term + step * depth; }

  Corner corner;
  Value steps;
  // A group's steps end with its last term, so the first of them may start before `group_begin`.
  Value first_term;
  Value group_begin;  // Absent unless the depth is grouped.
};

// Numbers the tiles of a product, those of a cluster as one, in an order that suits the cache.
class ProductTasks {
 public:
  // For groups of rows, this launches the kernel that lists their tiles.
  ProductTasks(Terms& terms, PlanBuilder& plan, const Multiplication& product,
               const Tiling& tiling);

  const Extent& count() const { return count_; }
  // Some thread must check the groups of each task.
  ProductTask Locate(KernelBuilder& b, Value number, bool checks = true) const;
  PlanBuilder::Launch Describe(const Extent& blocks, const ir::BlockShape& block) const;

 private:
  void ListRowTiles();

  Terms& terms_;
  PlanBuilder& plan_;
  const Multiplication& product_;
  const Tiling& tiling_;
  const int height_;  // Of a cluster's tiles together.
  Extent row_tiles_;  // With groups of rows, the most that there can be, over the whole batch.
  Extent column_tiles_;
  Extent count_;
  BufferId row_list_ = 0;
};

}  // namespace kiln::cuda
