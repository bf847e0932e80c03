#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "kiln/codegen/steps/step_loop.h"

namespace kiln::steps {

// Positions within a block are i32.
struct Tile {
  ir::Value number;  // Within the block.
  ir::Value turn;    // Among the tiles that take turns on one thread.
  BySide<ir::Value> first;
};

// A walk over the steps of a span, and a block's positions along one side.
struct Patch {
  int side;
  int vector_axis;  // That side, or time.
  int lanes;
  ir::Value steps;      // How many of the span's exist.
  ir::Value positions;  // Likewise of the block's.
};

// One vector of a patch.
struct Spot {
  // Of an array with a row of `stride` for each step. A vector if the lanes are not adjacent.
  ir::Value Offset(const Patch& patch, int stride) const;

  ir::Value step;
  ir::Value position;
  ir::Value turn;    // Among the spots that take turns on one thread.
  ir::Value active;  // Absent if it always exists.
};

// A tile's part of a fold: a value for each of its positions along the other side.
struct Partial {
  const Loop::Fold* fold;
  int step;  // Within its batch.
  std::vector<ir::Value> values;
};

// The threads or lanes that share a block: all that a loop's kernel does differently by target.
class Crew {
 public:
  using Later = std::function<void()>;

  virtual ~Crew() = default;

  virtual ir::MemoryId Common(DType dtype, int64_t size) = 0;
  // An array of each thread's own.
  virtual ir::MemoryId Own(DType dtype, int64_t size) = 0;
  virtual void Barrier() = 0;

  // Tiles that lie wholly past `positions` may be left out.
  virtual void ForTiles(const BySide<ir::Value>& positions,
                        const std::function<void(const Tile&)>& body) = 0;
  virtual int TilesPerThread() const = 0;
  // A value for each of a tile's positions along one side, from a common array.
  virtual std::vector<ir::Value> Read(ir::MemoryId memory, ir::Value first, int side) = 0;

  // Gives the patch's vector axis and lanes.
  virtual Patch PatchAlong(int side, bool lies_along_time) const = 0;
  virtual int SpotsPerThread(const Patch& patch) const = 0;
  // `begin` issues a spot's loads, and gives the rest of its work. A GPU begins every spot at once,
  // so that the loads are in flight until the result is called. The host does everything then.
  virtual Later ForSpots(const Patch& patch, std::function<Later(const Spot&)> begin) = 0;

  // The total of one row's values over the warp's lanes, for all of them.
  virtual ir::Value Share(Monoid monoid, ir::Value value) = 0;
  // After a barrier, `Collect` gives the block's total of what its tiles have deposited.
  virtual void Deposit(const Tile& tile, ir::Value step, std::span<const Partial> partials) = 0;
  virtual ir::Value Collect(const Loop::Fold& fold, const Patch& patch, const Spot& spot) = 0;
};

// For a kernel that takes `span` steps at a time.
std::unique_ptr<Crew> CudaCrew(KernelBuilder& b, const Terms& terms, const Loop& loop,
                               const Tiling& tiling, int span);
std::unique_ptr<Crew> HostCrew(KernelBuilder& b, const Terms& terms, const Loop& loop,
                               const Tiling& tiling, int span);

// Of a common array's rows. The padding spreads neighbouring steps over a GPU's banks.
inline int StrideOfSteps(const Tiling& tiling, int side) {
  return tiling.block(side) + (tiling.block(side) < 4 ? 0 : 4);
}

inline ir::Value Spot::Offset(const Patch& patch, int stride) const {
  const ir::Value first = step * stride + position;
  if (patch.vector_axis != kTime || patch.lanes == 1) return first;
  return first + step.builder().LaneIndex({kI32, patch.lanes}) * stride;
}

}  // namespace kiln::steps
