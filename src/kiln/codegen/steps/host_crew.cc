// One thread takes a block's tiles in turn, and their values are vectors along one side. Folds add
// up in its scratch, and their lanes are combined only once for the whole block.

#include <algorithm>
#include <map>
#include <utility>

#include "kiln/codegen/generate/monoid.h"
#include "kiln/codegen/steps/crew.h"

namespace kiln::steps {
namespace {

using ir::Value;

// Lane i of the result is the total of vector i. There is a power of two of them, up to the lanes.
Value FoldEachVector(Monoid monoid, std::vector<Value> vectors) {
  const int count = static_cast<int>(vectors.size());
  while (vectors.size() > 1 || vectors[0].lanes() > count) {
    const size_t take = std::min<size_t>(vectors.size(), 2);
    std::vector<Value> halved;
    for (size_t i = 0; i < vectors.size(); i += take) {
      const auto every_other = [&](int first) {
        std::vector<int> lanes(vectors[i].lanes() * take / 2);
        for (size_t lane = 0; lane < lanes.size(); ++lane) lanes[lane] = first + 2 * lane;
        return Shuffle(std::span(vectors).subspan(i, take), lanes);
      };
      halved.push_back(Combine(monoid, {every_other(0)}, {every_other(1)})[0]);
    }
    vectors = std::move(halved);
  }
  return vectors[0];
}

class Task final : public Crew {
 public:
  Task(KernelBuilder& b, const Terms& terms, const Loop& loop, const Tiling& tiling, int span)
      : b_(b), tiling_(tiling), span_(span) {
    for (const Loop::Fold& fold : loop.folds) {
      if (fold.is_shared) continue;
      const int size = span * tiling.block(OtherSide(fold.side)) * tiling.lanes[fold.side];
      totals_[fold.name] = b.ThreadScratch(terms[fold.value].dtype, size);
    }
  }

  ir::MemoryId Common(DType dtype, int64_t size) override { return b_.ThreadScratch(dtype, size); }
  ir::MemoryId Own(DType dtype, int64_t size) override { return b_.ThreadScratch(dtype, size); }
  void Barrier() override {}

  void ForTiles(const BySide<Value>& positions,
                const std::function<void(const Tile&)>& body) override {
    b_.For(0, positions.rows, Width(kRows), [&](Value row) {
      b_.For(0, positions.columns, Width(kColumns), [&](Value column) {
        const Value number = row / Width(kRows) * tiling_.warps.columns + column / Width(kColumns);
        body({number, number, {row, column}});
      });
    });
  }

  int TilesPerThread() const override { return tiling_.warps.rows * tiling_.warps.columns; }

  std::vector<Value> Read(ir::MemoryId memory, Value first, int side) override {
    std::vector<Value> values;
    for (int i = 0; i < Width(side); i += tiling_.lanes[side]) {
      values.push_back(b_.Load(memory, first + i, tiling_.lanes[side]));
    }
    return values;
  }

  Patch PatchAlong(int side, bool /*lies_along_time*/) const override {
    return {side, side, std::min(tiling_.lanes.rows * tiling_.lanes.columns, tiling_.block(side))};
  }

  int SpotsPerThread(const Patch& patch) const override {
    return span_ * tiling_.block(patch.side) / patch.lanes;
  }

  Later ForSpots(const Patch& patch, std::function<Later(const Spot&)> begin) override {
    return [this, patch, begin = std::move(begin)] {
      b_.For(0, patch.steps, 1, [&](Value step) {
        b_.For(0, patch.positions, patch.lanes, [&](Value position) {
          begin({step, position, (step * tiling_.block(patch.side) + position) / patch.lanes})();
        });
      });
    };
  }

  Value Share(Monoid monoid, Value value) override { return FoldLanes(monoid, {value})[0]; }

  void Deposit(const Tile& tile, Value step, std::span<const Partial> partials) override {
    const int lanes = tiling_.lanes.rows * tiling_.lanes.columns;
    for (const auto& [fold, later, values] : partials) {
      const ir::MemoryId memory = totals_.at(fold->name);
      const int other = OtherSide(fold->side);
      Value offset =
          ((step + later) * tiling_.block(other) + tile.first[other]) * tiling_.lanes[fold->side];
      for (Value value : values) {
        value = Splat(value, lanes);
        if (tiling_.warps[fold->side] > 1) {
          const Tuple earlier =
              Select(Eq(tile.first[fold->side], 0), Identity(fold->monoid, {value}),
                     {b_.Load(memory, offset, lanes)});
          value = Combine(fold->monoid, earlier, {value})[0];
        }
        b_.Store(memory, offset, value);
        offset = offset + lanes;
      }
    }
  }

  Value Collect(const Loop::Fold& fold, const Patch& patch, const Spot& spot) override {
    const ir::MemoryId memory = totals_.at(fold.name);
    const int lanes = tiling_.lanes[fold.side];
    const Value first = spot.Offset(patch, tiling_.block(patch.side));
    if (lanes == 1) return b_.Load(memory, first, patch.lanes);
    std::vector<Value> vectors(patch.lanes);
    for (int i = 0; i < patch.lanes; ++i) vectors[i] = b_.Load(memory, (first + i) * lanes, lanes);
    return FoldEachVector(fold.monoid, std::move(vectors));
  }

 private:
  int Width(int side) const { return tiling_.lanes[side] * tiling_.tile[side]; }

  KernelBuilder& b_;
  const Tiling& tiling_;
  const int span_;
  std::map<BufferId, ir::MemoryId> totals_;  // By fold.
};

}  // namespace

std::unique_ptr<Crew> HostCrew(KernelBuilder& b, const Terms& terms, const Loop& loop,
                               const Tiling& tiling, int span) {
  return std::make_unique<Task>(b, terms, loop, tiling, span);
}

}  // namespace kiln::steps
