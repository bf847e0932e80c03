// A thread has one tile, of scalars. A fold goes through shuffles within a warp, and through shared
// memory between warps.

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "kiln/base/rounding.h"
#include "kiln/codegen/generate/cuda/team.h"
#include "kiln/codegen/steps/crew.h"

namespace kiln::steps {
namespace {

using ir::Value;

class Block final : public Crew {
 public:
  Block(KernelBuilder& b, const Terms& terms, const Loop& loop, const Tiling& tiling, int span)
      : b_(b),
        tiling_(tiling),
        span_(span),
        threads_(tiling.warps.rows * tiling.warps.columns * kWarpSize) {
    for (const Loop::Fold& fold : loop.folds) {
      if (fold.is_shared) continue;
      Pool& pool = pools_[{fold.side, fold.monoid, terms[fold.value].dtype}];
      places_[fold.name] = {&pool, pool.folds++};
    }
    for (auto& [key, pool] : pools_) {
      const auto& [side, monoid, dtype] = key;
      pool.stride = StrideOfSteps(tiling, OtherSide(side));
      pool.memory = b.Shared(dtype, int64_t{pool.folds} * tiling.warps[side] * span * pool.stride);
    }
  }

  ir::MemoryId Common(DType dtype, int64_t size) override { return b_.Shared(dtype, size); }
  ir::MemoryId Own(DType dtype, int64_t size) override { return b_.Local(dtype, size); }
  void Barrier() override { b_.Barrier(); }

  void ForTiles(const BySide<Value>& /*positions*/,
                const std::function<void(const Tile&)>& body) override {
    Tile tile{b_.Thread(), b_.Constant(kI32, int64_t{0})};
    for (const int side : kSides) {
      const Value lane = (b_.LaneOfWarp() / LaneStride(side)) % tiling_.lanes[side];
      tile.first[side] = (Warp(side) * tiling_.lanes[side] + lane) * tiling_.tile[side];
    }
    body(tile);
  }

  int TilesPerThread() const override { return 1; }

  std::vector<Value> Read(ir::MemoryId memory, Value first, int side) override {
    const int width = std::min(tiling_.tile[side], 4);
    std::vector<Value> values;
    for (int i = 0; i < tiling_.tile[side]; i += width) {
      const Value vector = b_.Load(memory, first + i, width, Aligned(memory, width));
      for (int lane = 0; lane < width; ++lane) values.push_back(Lane(vector, lane));
    }
    return values;
  }

  Patch PatchAlong(int side, bool lies_along_time) const override {
    const int longest = std::min(4, lies_along_time ? span_ : tiling_.block(side));
    return {side, lies_along_time ? kTime : side,
            std::clamp(span_ * tiling_.block(side) / threads_, 1, longest)};
  }

  int SpotsPerThread(const Patch& patch) const override {
    return CeilDiv(span_ * tiling_.block(patch.side) / patch.lanes, threads_);
  }

  Later ForSpots(const Patch& patch, std::function<Later(const Spot&)> begin) override {
    const bool along_time = patch.vector_axis == kTime;
    const int run = (along_time ? span_ : tiling_.block(patch.side)) / patch.lanes;
    std::vector<Later> rest;
    for (int turn = 0; turn < SpotsPerThread(patch); ++turn) {
      const Value number = b_.Thread() + turn * threads_;
      Spot spot{number / run, number % run * patch.lanes, b_.Constant(kI32, int64_t{turn})};
      if (along_time) std::swap(spot.step, spot.position);
      spot.active = (spot.step < patch.steps) & (spot.position < patch.positions);
      rest.push_back(begin(spot));
    }
    return [rest = std::move(rest)] {
      for (const Later& each : rest) each();
    };
  }

  Value Share(Monoid monoid, Value value) override {
    return FoldInWarp(monoid, {value}, 1, tiling_.lanes.columns)[0];
  }

  void Deposit(const Tile& tile, Value step, std::span<const Partial> partials) override {
    for (const auto& [key, pool] : pools_) {
      const auto& [side, monoid, dtype] = key;
      std::vector<Held> held;
      for (const auto& [fold, later, values] : partials) {
        const auto& [own, number] = places_.at(fold->name);
        for (size_t i = 0; own == &pool && i < values.size(); ++i) {
          const int64_t offset = (number * tiling_.warps[side] * span_ + later) * pool.stride + i;
          held.push_back({values[i], b_.Constant(kI32, offset), b_.Bits({kBool}, 1)});
        }
      }
      for (int distance = 1; distance < tiling_.lanes[side]; distance *= 2) {
        held = Halved(monoid, held, distance * LaneStride(side));
      }
      const Value first = Warp(side) * (span_ * pool.stride) + tile.first[OtherSide(side)];
      for (const auto& [value, offset, is_own] : held) {
        b_.Store(pool.memory, (first + offset) + step * pool.stride, value, {.mask = is_own});
      }
    }
  }

  Value Collect(const Loop::Fold& fold, const Patch& patch, const Spot& spot) override {
    const auto& [pool, number] = places_.at(fold.name);
    const Value offset = spot.Offset(patch, pool->stride);
    const int width = offset.lanes() == 1 ? patch.lanes : 1;
    ir::Access access = Aligned(pool->memory, width);
    access.mask = spot.active;
    const int warps = tiling_.warps[fold.side];
    std::vector<Tuple> parts;
    for (int warp = 0; warp < warps; ++warp) {
      const int first = (number * warps + warp) * span_ * pool->stride;
      parts.push_back({b_.Load(pool->memory, offset + first, width, access)});
    }
    return CombineAll(fold.monoid, std::move(parts))[0];
  }

 private:
  // The folds whose values may take each other's place in a shuffle. The memory has an array of
  // steps for each fold and each warp along its side.
  struct Pool {
    int folds = 0;
    int stride = 0;
    ir::MemoryId memory;
  };

  struct Held {
    Value value;
    Value offset;  // Tells which total it is a part of.
    Value is_own;  // False if another lane holds the same.
  };

  // Of each two values, a lane hands one to its partner and takes over the other. So n values cost
  // n shuffles in all, and not n at each distance.
  std::vector<Held> Halved(Monoid monoid, const std::vector<Held>& held, int distance) {
    const Value lane = b_.LaneOfWarp();
    const Value is_upper = Ne(lane & distance, 0);
    std::vector<Held> halved;
    for (size_t i = 0; i < held.size(); i += 2) {
      const bool is_pair = i + 1 < held.size();
      const Held& a = held[i];
      const Held& b = held[is_pair ? i + 1 : i];
      const auto pick = [&](Value upper, Value lower) {
        return is_pair ? ir::Select(is_upper, upper, lower) : lower;
      };
      const Value taken = WarpShuffle(pick(a.value, b.value), lane ^ distance);
      Value is_own = ~is_upper & a.is_own;
      if (is_pair)
        is_own = a.is_own.id() == b.is_own.id() ? a.is_own : is_own | (is_upper & b.is_own);
      halved.push_back({Combine(monoid, {pick(b.value, a.value)}, {taken})[0],
                        pick(b.offset, a.offset), is_own});
    }
    return halved;
  }

  int LaneStride(int side) const { return side == kRows ? tiling_.lanes.columns : 1; }

  Value Warp(int side) const {
    const int stride = side == kRows ? tiling_.warps.columns : 1;
    return b_.Thread() / (kWarpSize * stride) % tiling_.warps[side];
  }

  ir::Access Aligned(ir::MemoryId memory, int lanes) const {
    return {.alignment = std::min(lanes * SizeOf(b_.ElementType(memory)), kWidestGpuAccess)};
  }

  KernelBuilder& b_;
  const Tiling& tiling_;
  const int span_;
  const int threads_;
  std::map<std::tuple<int, Monoid, DType>, Pool> pools_;
  std::map<BufferId, std::pair<const Pool*, int>> places_;  // By fold.
};

}  // namespace

std::unique_ptr<Crew> CudaCrew(KernelBuilder& b, const Terms& terms, const Loop& loop,
                               const Tiling& tiling, int span) {
  return std::make_unique<Block>(b, terms, loop, tiling, span);
}

}  // namespace kiln::steps
