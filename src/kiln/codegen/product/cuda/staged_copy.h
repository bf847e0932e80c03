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
  Value group_begin;  // With a grouped depth: terms before this one are 0.
};

// How much of the chunk at a column lies within the factor, given that its start does.
Value BytesOfChunk(KernelBuilder& b, const Factor& factor, Value column);
// Starts to copy so many bytes of a chunk to a shared address. The rest of it becomes 0.
void CopyChunk(KernelBuilder& b, Value target, BufferId buffer, Value offset, Value bytes,
               Value is_wanted = {});

// What is left to do of a fill, once its loads have had time to arrive.
using Remainder = std::function<void()>;

// Fills tiles of any factor: asynchronously if it is plain and aligned, or else through registers.
// Terms past the end of the sum are 0.
class TileFiller {
 public:
  // Unless it `may_overhang`, a tile starts within the factor, at multiples of its own size.
  TileFiller(Terms& terms, PlanBuilder& plan, const Factor& factor, int threads,
             bool may_overhang = false);

  // Unless `is_wanted`, which may be absent, nothing is read.
  Remainder Fill(KernelBuilder& b, const Tile& tile, const TileOrigin& origin,
                 Value is_wanted) const;

 private:
  const Terms& terms_;
  Factor factor_;
  int threads_;
  bool may_overhang_;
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
