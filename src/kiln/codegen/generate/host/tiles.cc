// A task turns a tile of each crossing load in its own scratch, and then streams through the tile
// as any map does.

#include <algorithm>
#include <memory>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/host/generators.h"
#include "kiln/codegen/generate/host/loops.h"
#include "kiln/codegen/generate/host/turning.h"
#include "kiln/codegen/generate/sweep_state.h"

namespace kiln {
namespace {

using ir::Value;

// A permutation over {kRowSlot: the other axes, kReadSlot, kWriteSlot}.
struct Transposition {
  static constexpr int kReadSlot = 1;
  static constexpr int kWriteSlot = 2;

  Transposition(Terms& terms, PlanBuilder& plan, const Permutation& permutation, int lanes)
      : stages(permutation.stages) {
    const TileSides sides = SidesOfTiles(terms, permutation);
    read_length = ElementCount(ExtentsOf(permutation, sides.read));
    write_length = ElementCount(ExtentsOf(permutation, sides.write));
    Shape others = permutation.shape;
    for (const std::vector<int>* side : {&sides.read, &sides.write}) {
      for (const int axis : *side) others[axis] = 1;
    }
    batches = ElementCount(others);
    Point point = terms.Digits(terms.Axis(kRowSlot, batches), others);
    const auto spread = [&](const Index& position, const std::vector<int>& side) {
      const Point digits = terms.Digits(position, ExtentsOf(permutation, side));
      for (size_t i = 0; i < side.size(); ++i) point[side[i]] = digits[i];
    };
    spread(terms.Axis(kReadSlot, read_length), sides.read);
    spread(terms.Axis(kWriteSlot, write_length), sides.write);
    Rewriter onto_sides(terms, Substitution::Of(point));
    Rewriter reading(terms, {.axes = {{kReadSlot, Chunked(terms, plan, read_length, lanes)}}});
    Rewriter writing(terms, {.axes = {{kWriteSlot, Chunked(terms, plan, write_length, lanes)}}});
    for (Stage& stage : stages) stage.Rewrite(onto_sides);
    for (Stage& stage : stages) stage.Rewrite(writing);
    for (const TermId load : permutation.crossing) {
      reads.push_back(reading(onto_sides(load)));
      uses.push_back(writing(onto_sides(load)));
    }
  }

  Extent batches;
  Extent read_length;
  Extent write_length;
  std::vector<Stage> stages;  // With lanes along the write axis.
  std::vector<TermId> reads;  // The crossing loads, with lanes along the read axis.
  std::vector<TermId> uses;   // What each of those is called in the stages.
};

class TileGenerator {
 public:
  TileGenerator(Launcher& launcher, const FusedKernel& maps, const Permutation& permutation,
                const HostTiles& schedule)
      : terms_(launcher.terms),
        plan_(launcher.plan),
        shape_(terms_, plan_, permutation, schedule.lanes),
        lanes_(schedule.lanes),
        streaming_(launcher, maps),
        side_(schedule.side),
        pitch_(side_ + lanes_),
        read_tiles_(plan_.CeilDiv(shape_.read_length, side_)),
        write_tiles_(plan_.CeilDiv(shape_.write_length, side_)) {
    streaming_.RequireWholeLines(plan_, shape_.write_length);
  }

  Extent Tasks() const { return shape_.batches * read_tiles_ * write_tiles_; }

  void Emit(KernelBuilder& b, Value first, Value last) {
    for (const TermId read : shape_.reads)
      tiles_.push_back(b.ThreadScratch(terms_[read].dtype, side_ * pitch_));
    Scope top(b, terms_, lanes_);
    top.Hoist(RootsOf(shape_.stages), /*with_loads=*/false);
    b.For(first, last, 1, [&](Value task) {
      const Value line = task / b.Int(write_tiles_);
      Scope tile = top.Nested();
      tile.Bind(kRowSlot, line / b.Int(read_tiles_));
      const Value read = line % b.Int(read_tiles_) * side_;
      const Value write = task % b.Int(write_tiles_) * side_;
      const Corner begin{read, write};
      const Corner end{Min(read + side_, b.Int(shape_.read_length)),
                       Min(write + side_, b.Int(shape_.write_length))};
      for (size_t i = 0; i < tiles_.size(); ++i) Fill(tile, i, begin, end);
      Drain(tile, begin, end);
    });
    streaming_.Finish(b);
  }

 private:
  struct Corner {
    Value read;
    Value write;
  };

  Value Chunks(Value position) const { return (position + (lanes_ - 1)) / lanes_; }

  void Fill(const Scope& tile, size_t number, const Corner& begin, const Corner& end) const {
    KernelBuilder& b = tile.builder();
    const TermId read = shape_.reads[number];
    const bool is_ragged = shape_.write_length.KnownFactor() % lanes_ != 0;
    const bool prefetches = streaming_.IsWorthPrefetching() && !terms_.IsPicked(read);
    b.For(begin.write, end.write, lanes_, [&](Value write) {
      const auto line_at = [&](int i) {
        Scope line = tile.Nested();
        if (is_ragged) {
          line.Bind(Transposition::kWriteSlot, Min(write + i, b.Int(shape_.write_length) - 1));
        } else {
          line.Bind(Transposition::kWriteSlot, write, i);
        }
        line.Hoist({&read, 1}, /*with_loads=*/false);
        return line;
      };
      const int count = (prefetches ? 2 : 1) * lanes_;  // The next square's are fetched ahead.
      std::vector<Scope> lines;
      lines.reserve(count);
      for (int i = 0; i < count; ++i) lines.push_back(line_at(i));
      ForChunks(tile, shape_.read_length, Chunks(begin.read), Chunks(end.read),
                [&](Scope& scope, Value chunk) {
                  Tuple square;
                  for (int i = 0; i < count; ++i) {
                    Scope line = lines[i].Nested();
                    line.BindChunk(chunk, 0,
                                   scope.Mask() ? std::optional(shape_.read_length) : std::nullopt);
                    if (i < lanes_) {
                      square.push_back(Splat(line(read), lanes_));
                    } else if (!scope.Mask()) {
                      line.Prefetch(terms_[read].id, terms_[read].index, 0);
                    }
                  }
                  const Value corner =
                      (chunk * lanes_ - begin.read) * pitch_ + (write - begin.write);
                  square = Turn(square);
                  for (int i = 0; i < lanes_; ++i)
                    b.Store(tiles_[number], corner + i * pitch_, square[i]);
                });
    });
  }

  void Drain(const Scope& tile, const Corner& begin, const Corner& end) const {
    KernelBuilder& b = tile.builder();
    const std::vector<TermId> roots = RootsOf(shape_.stages);
    b.For(begin.read, end.read, 1, [&](Value read) {
      Scope line = tile.Nested();
      line.Bind(Transposition::kReadSlot, read);
      line.Hoist(roots);
      ForChunks(line, shape_.write_length, Chunks(begin.write), Chunks(end.write),
                [&](Scope& scope, Value chunk) {
                  for (size_t i = 0; i < tiles_.size(); ++i) {
                    const Value offset =
                        (read - begin.read) * pitch_ + (chunk * lanes_ - begin.write);
                    scope.Define(shape_.uses[i], b.Load(tiles_[i], offset, lanes_));
                  }
                  Scope ahead = tile.Nested();
                  ahead.Bind(Transposition::kReadSlot, read, 4);
                  ahead.BindChunk(chunk);
                  for (const TermId load : terms_.Find(roots, TermKind::kLoad)) {
                    if (streaming_.IsWorthPrefetching() && !terms_.IsPicked(load)) {
                      ahead.Prefetch(terms_[load].id, terms_[load].index, 0);
                    }
                  }
                  const std::vector<PendingStore> stores = EvaluateMaps(scope, shape_.stages);
                  for (const auto& [store, value] : stores) {
                    if (streaming_.IsWorthPrefetching() && store.needed &&
                        !streaming_.MayStream(store.buffer))
                      ahead.Prefetch(store.buffer, store.offset, 0);
                  }
                  streaming_.Write(scope, stores);
                });
    });
  }

  Terms& terms_;
  PlanBuilder& plan_;
  const Transposition shape_;
  const int lanes_;
  Streaming streaming_;
  const int64_t side_;
  const int64_t pitch_;  // Not a power of two, or a tile's lines would share cache sets.
  const Extent read_tiles_;
  const Extent write_tiles_;
  std::vector<ir::MemoryId> tiles_;
};

}  // namespace

Job Generate(Launcher& launcher, const FusedKernel& maps, const Permutation& permutation,
             const HostTiles& schedule) {
  const auto generator = std::make_shared<TileGenerator>(launcher, maps, permutation, schedule);
  return {.tasks = generator->Tasks(), .emit = std::bind_front(&TileGenerator::Emit, generator)};
}

}  // namespace kiln
