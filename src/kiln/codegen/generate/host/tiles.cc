// A task turns a tile of each crossing load in its own scratch, and then streams through the tile
// as any map does.

#include <algorithm>
#include <bit>
#include <memory>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/host/generators.h"
#include "kiln/codegen/generate/host/loops.h"
#include "kiln/codegen/generate/sweep_state.h"

namespace kiln {
namespace {

using ir::Value;

// A permutation over {kRowSlot: the other axes, kReadSlot, kWriteSlot}.
struct Transposition {
  static constexpr int kReadSlot = 1;
  static constexpr int kWriteSlot = 2;

  Transposition(Terms& terms, PlanBuilder& plan, const Permutation& permutation, int lanes)
      : read_length(permutation.shape[permutation.read_order[0]]),
        write_length(permutation.shape.back()),
        stages(permutation.stages) {
    Shape others = permutation.shape;
    others[permutation.read_order[0]] = others.back() = 1;
    batches = ElementCount(others);
    const auto with = [&](const Index& read, const Index& write) {
      Point point = terms.Digits(terms.Axis(kRowSlot, batches), others);
      point[permutation.read_order[0]] = read;
      point.back() = write;
      return Rewriter(terms, Substitution::Of(point));
    };
    Rewriter reading =
        with(Chunked(terms, plan, read_length, lanes), terms.Axis(kWriteSlot, write_length));
    Rewriter writing =
        with(terms.Axis(kReadSlot, read_length), Chunked(terms, plan, write_length, lanes));
    for (Stage& stage : stages) stage.Rewrite(writing);
    for (const TermId load : permutation.crossing) {
      reads.push_back(reading(load));
      uses.push_back(writing(load));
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
        write_tiles_(plan_.CeilDiv(shape_.write_length, side_)) {}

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
      ForChunks(tile, shape_.read_length, Chunks(begin.read), Chunks(end.read),
                [&](Scope& scope, Value chunk) {
                  Tuple square;
                  for (int i = 0; i < lanes_; ++i) {
                    Scope line = scope.Nested();
                    if (is_ragged) {
                      line.Bind(Transposition::kWriteSlot, Min(write + i, end.write - 1));
                    } else {
                      line.Bind(Transposition::kWriteSlot, write, i);
                    }
                    square.push_back(Splat(line(read), lanes_));
                    Scope ahead = scope.Nested();
                    ahead.Bind(Transposition::kWriteSlot, write, i + lanes_);
                    if (prefetches && !scope.Mask())
                      ahead.Prefetch(terms_[read].id, terms_[read].index, 0);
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
                  streaming_.Write(scope, EvaluateMaps(scope, shape_.stages));
                });
    });
  }

  Terms& terms_;
  PlanBuilder& plan_;
  const Transposition shape_;
  const int lanes_;
  const Streaming streaming_;
  const int64_t side_;
  const int64_t pitch_;  // Not a power of two, or a tile's lines would share cache sets.
  const Extent read_tiles_;
  const Extent write_tiles_;
  std::vector<ir::MemoryId> tiles_;
};

}  // namespace

// Interleaves halves log2(lanes) times. As a loop, that takes LLVM a quarter of the time.
Tuple Turn(Tuple square) {
  const int count = square.size();
  ir::Builder& b = square[0].builder();
  std::vector<ir::Variable> rows;
  for (const Value row : square) rows.push_back(b.Var(row));
  const auto read_rows = [&] { std::ranges::transform(rows, square.begin(), &ir::Variable::Get); };
  b.For(0, std::countr_zero(square.size()), 1, [&](Value /*round*/) {
    read_rows();
    for (int i = 0; i < count; ++i) {
      std::vector<int> lanes(count);
      for (int lane = 0; lane < count; ++lane)
        lanes[lane] = (i % 2 * count + lane) / 2 + lane % 2 * count;
      rows[i].Set(Shuffle(std::array{square[i / 2], square[i / 2 + count / 2]}, lanes));
    }
  });
  read_rows();
  return square;
}

Job Generate(Launcher& launcher, const FusedKernel& maps, const Permutation& permutation,
             const HostTiles& schedule) {
  const auto generator = std::make_shared<TileGenerator>(launcher, maps, permutation, schedule);
  return {.tasks = generator->Tasks(), .emit = std::bind_front(&TileGenerator::Emit, generator)};
}

}  // namespace kiln
