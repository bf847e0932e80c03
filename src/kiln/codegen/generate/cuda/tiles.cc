#include <algorithm>
#include <deque>
#include <memory>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/cuda/generators.h"
#include "kiln/codegen/generate/cuda/tile_layout.h"
#include "kiln/codegen/generate/sweep_state.h"

namespace kiln {
namespace {

using ir::Value;

constexpr int kTileSlot = kRowSlot;
constexpr int kLineSlot = kColumnSlot;

class TileGenerator {
 public:
  TileGenerator(Launcher& launcher, const Permutation& permutation, const Tiles& schedule)
      : terms_(launcher.terms),
        plan_(launcher.plan),
        permutation_(permutation),
        layout_(permutation.shape, permutation.read_order, schedule) {
    for (size_t axis = 0; axis < layout_.box.size(); ++axis) {
      counts_.push_back(plan_.CeilDiv(permutation.shape[axis], layout_.box[axis]));
    }
    corner_ = terms_.Digits(terms_.Axis(kTileSlot, Blocks()), counts_);
    for (size_t axis = 0; axis < corner_.size(); ++axis) {
      corner_[axis] = corner_[axis] * layout_.box[axis];
    }
  }

  Extent Blocks() const { return ElementCount(counts_); }

  void Emit(KernelBuilder& b, Value block, Value /*last*/) const {
    Pass reading(*this, b, layout_.read, block);
    Pass writing(*this, b, layout_.write, block);
    std::vector<Stage> stages = permutation_.stages;
    for (Stage& stage : stages) stage.Rewrite(writing.rewrite);
    std::vector<TermId> reads;
    std::vector<TermId> uses;
    for (const TermId load : permutation_.crossing) {
      reads.push_back(reading.rewrite(load));
      uses.push_back(writing.rewrite(load));
    }
    // All loads are in flight before the barrier, those that need no tile too.
    std::vector<TermId> direct;
    terms_.Walk(RootsOf(stages), [&](TermId term) {
      if (std::ranges::count(uses, term) > 0) return false;
      const bool is_plain = terms_[term].kind == TermKind::kLoad &&
                            terms_.Find({&term, 1}, TermKind::kLoad).size() == 1;
      if (is_plain) direct.push_back(term);
      return true;
    });
    for (Visit& visit : reading.visits) visit.in_tensor.Preload(reads);
    for (Visit& visit : writing.visits) visit.in_tensor.Preload(direct);

    std::vector<BufferId> tiles;
    for (const TermId load : reads) {
      tiles.push_back(plan_.AddShared(terms_[load].dtype, layout_.padded_elements));
      for (Visit& visit : reading.visits) {
        visit.in_tile.Write(
            std::array{PendingStore{{tiles.back(), reading.place}, visit.in_tensor(load)}});
      }
    }
    b.Barrier();
    for (Visit& visit : writing.visits) {
      for (size_t i = 0; i < tiles.size(); ++i) {
        visit.in_tensor.Define(uses[i], visit.in_tile.Load(tiles[i], writing.place));
      }
      visit.in_tensor.Write(EvaluateMaps(visit.in_tensor, stages));
    }
  }

 private:
  // One vector of a thread's. A tile may reach past the tensor's edge.
  struct Visit {
    explicit Visit(Scope scope) : in_tile(std::move(scope)), in_tensor(in_tile.Nested()) {}
    Scope in_tile;
    Scope in_tensor;
  };

  // A phase, as one thread goes through it.
  struct Pass {
    Pass(const TileGenerator& tile, KernelBuilder& b, const TileLayout::Phase& phase, Value block)
        : within(tile.Within(phase)),
          place(Dot(within, {tile.layout_.strides.begin(), tile.layout_.strides.end()})),
          rewrite(tile.terms_, Substitution::Of(tile.Shifted(within))),
          top(b, tile.terms_, phase.lanes) {
      top.Bind(kTileSlot, block);
      const int64_t chunks = phase.run / phase.lanes;
      const Value chunk = Convert(Convert(b.Thread(), kU32) % phase.width, kI32);
      const Value line = Convert(Convert(b.Thread(), kU32) / phase.width, kI32);
      for (int64_t first_line = 0; first_line < phase.lines; first_line += phase.height) {
        for (int64_t first_chunk = 0; first_chunk < chunks; first_chunk += phase.width) {
          Scope scope = top.Nested();
          scope.Bind(kLineSlot, line, first_line);
          scope.BindChunk(chunk, first_chunk);
          scope.Restrict(line < std::min<int64_t>(phase.height, phase.lines - first_line));
          if (first_chunk + phase.width > chunks) scope.Restrict(chunk < chunks - first_chunk);
          tile.KeepWithinTensor(visits.emplace_back(std::move(scope)).in_tensor, phase, within);
        }
      }
    }

    Point within;  // The vector's place in the box.
    Index place;   // And in shared memory.
    Rewriter rewrite;
    Scope top;
    std::deque<Visit> visits;
  };

  Point Within(const TileLayout::Phase& phase) const {
    Point point(layout_.box.size());
    const auto spread = [&](const Index& position, const std::vector<int>& axes) {
      Shape sides;
      for (const int axis : axes) sides.emplace_back(layout_.box[axis]);
      const Point digits = terms_.Digits(position, sides);
      for (size_t i = 0; i < axes.size(); ++i) point[axes[i]] = digits[i];
    };
    spread(Chunked(terms_, plan_, phase.run, phase.lanes), phase.run_axes);
    spread(terms_.Axis(kLineSlot, phase.lines), phase.line_axes);
    return point;
  }

  Point Shifted(Point within) const {
    for (size_t axis = 0; axis < within.size(); ++axis) within[axis] = within[axis] + corner_[axis];
    return within;
  }

  void KeepWithinTensor(Scope& scope, const TileLayout::Phase& phase, const Point& within) const {
    const Shape& shape = permutation_.shape;
    const auto is_cut = [&](int axis) {
      return shape[axis].KnownFactor() % layout_.box[axis] != 0;
    };
    for (const int axis : phase.line_axes) {
      if (is_cut(axis))
        scope.Restrict(scope(terms_.Less(corner_[axis] + within[axis], shape[axis])));
    }
    if (phase.run_axes.empty() || !is_cut(phase.run_axes[0])) return;
    const int axis = phase.run_axes[0];
    const Index left = (Index(shape[axis]) - corner_[axis]) * (phase.run / layout_.box[axis]);
    const Value end = Convert(Min(scope(terms_.ValueOf(left)), phase.run), kI32);
    scope.KeepWithin({}, end, left.KnownFactor() % phase.lanes == 0);
  }

  Terms& terms_;
  PlanBuilder& plan_;
  const Permutation permutation_;
  const TileLayout layout_;
  Shape counts_;  // Of tiles, along each axis.
  Point corner_;  // Of the block's tile.
};

}  // namespace

Job Generate(Launcher& launcher, const Permutation& permutation, const Tiles& schedule) {
  const auto generator = std::make_shared<TileGenerator>(launcher, permutation, schedule);
  return {.tasks = generator->Blocks(),
          .block = {schedule.block},
          .emit = std::bind_front(&TileGenerator::Emit, generator),
          .runs_alone = true};
}

}  // namespace kiln
