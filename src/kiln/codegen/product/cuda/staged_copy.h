#pragma once

#include <functional>
#include <optional>

#include "kiln/codegen/product/cuda/run.h"

// Tiles that all of a block's threads fill, some steps before they multiply them.
namespace kiln::cuda {

// Where a tile starts in its factor.
struct TileOrigin {
  Value batch;
  Value outer;
  Value depth;
};

// What is left to do of a fill, once its loads have had time to arrive.
using Remainder = std::function<void()>;

// Fills tiles of any factor: asynchronously if it is plain and aligned, or else through registers.
// Terms past the end of the sum are 0.
class TileFiller {
 public:
  TileFiller(Terms& terms, PlanBuilder& plan, const Factor& factor, int threads);

  // Unless `is_wanted`, which may be absent, nothing is read.
  Remainder Fill(KernelBuilder& b, const Tile& tile, const TileOrigin& origin,
                 Value is_wanted) const;

 private:
  void CopyChunk(Scope& scope, const Tile& tile, Value offset, Value column, Value is_inside) const;

  const Terms& terms_;
  Factor factor_;
  int threads_;
  TermId chunk_offset_ = 0;
  std::optional<Run> run_;
};

struct StagedLoop {
  int stages = 2;
  Value begin;
  Value end;
  // These take a step and its stage, and `fill` also whether that step exists.
  std::function<Remainder(Value, Value, Value)> fill;
  std::function<void(Value, Value)> use;
};
// Also completes earlier fills before the first use. Afterwards the stages are free.
void RunStaged(ir::Builder& b, const StagedLoop& loop);

}  // namespace kiln::cuda
