// A task gives one vector of results for each row. Every result is a dot product with lanes along
// k, so b is read, and dequantized, where it lies.

#include "kiln/base/format.h"
#include "kiln/codegen/generate/host/loops.h"
#include "kiln/codegen/product/host/operands.h"
#include "kiln/codegen/product/host/result_writer.h"
#include "kiln/codegen/product/host/schedules.h"

namespace kiln {
namespace {

using ir::Value;

// A tile's block of b stays in the first-level cache while all rows pass over it.
constexpr int64_t kBlockBytes = 1024;
constexpr int64_t kShortestPart = 4096;

// Lane i of the result is the sum of the lanes of vectors[i]. There are as many as lanes.
Value SumLanesOfEach(std::vector<Value> vectors) {
  while (vectors.size() > 1) {
    const int lanes = vectors[0].lanes();
    std::array<std::vector<int>, 2> picks;
    for (int lane = 0; lane < 2 * lanes; ++lane) picks[lane % 2].push_back(lane);
    std::vector<Value> sums;
    for (size_t i = 0; i < vectors.size(); i += 2) {
      const std::span pair(&vectors[i], 2);
      sums.push_back(Shuffle(pair, picks[0]) + Shuffle(pair, picks[1]));
    }
    vectors = std::move(sums);
  }
  return vectors[0];
}

class DotProducts {
 public:
  DotProducts(Launcher& launcher, const Product& product, const Extent& runs, int phases,
              int tile_rows)
      : launcher_(launcher),
        plan_(launcher.plan),
        product_(product),
        runs_(runs),
        length_(*DivideExactly(product.k, phases)),
        lanes_(plan_.target().vector_bytes() / SizeOf(product.dtype)),
        columns_(LanesFor(plan_.target(), product.dtype, product.n)),
        tile_{
            tile_rows,
            std::min(columns_, plan_.target().cpu().has_many_registers() || tile_rows <= 2 ? 4 : 2),
            lanes_},
        blocks_(plan_.CeilDiv(product.n, columns_)),
        parts_(DepthParts::Of(plan_, length_, product.batch * blocks_, plan_.target().cpu().cores,
                              kShortestPart)),
        b_(plan_) {
    Terms& terms = launcher.terms;
    // Each phase of a is stored by itself, so that its lanes are contiguous too.
    const Index position = terms.Axis(kKSlot, length_) * phases + terms.Axis(kPhaseSlot, phases);
    TermId a = Rewriter(terms, {.axes = {{kKSlot, position}}})(product.a);
    if (!IsStridedLoad(terms, a, kKSlot) || StrideAlong(terms, terms[a].index, kKSlot) != 1) {
      a = StoreOperand(launcher, a,
                       std::to_array<SlotExtent>({{kBatchSlot, product.batch},
                                                  {kMSlot, product.m * runs},
                                                  {kPhaseSlot, phases},
                                                  {kKSlot, length_}}));
    }
    for (int phase = 0; phase < phases; ++phase) {
      const TermId of_phase = Rewriter(terms, {.axes = {{kPhaseSlot, phase}}})(a);
      left_.push_back(WithLanes(launcher, of_phase, {kKSlot, length_}, lanes_));
      right_.push_back(WithLanes(launcher, product.b, {kKSlot, product.k}, lanes_, phases, phase));
    }
  }

  void Schedule() {
    const Extent rows = product_.m * runs_;
    const ResultWriter writer(launcher_, product_.epilogue, product_.batch, rows,
                              {kNSlot, product_.n}, columns_, parts_.count);
    sums_ =
        b_.ThreadScratch(product_.dtype, plan_.CeilDiv(rows, tile_.rows) * tile_.rows * Pitch());
    b_.For(b_.FirstTask(), b_.LastTask(), 1, [&](Value task) {
      const Value block = task % b_.Int(blocks_);
      const Value part = task / b_.Int(blocks_) % b_.Int(parts_.count);
      const Value batch = task / b_.Int(blocks_ * parts_.count);
      Scope along_k(b_, launcher_.terms, lanes_);
      along_k.Bind(kBatchSlot, batch);
      SumBlock(along_k, block * columns_, parts_.Range(b_, part, length_));

      Scope along_n(b_, launcher_.terms, columns_);
      along_n.Bind(kBatchSlot, batch);
      writer.Write(
          along_n, {b_.Int(0), b_.Int(product_.m)}, {block, block + 1},
          [&](Value row, Value /*chunk*/) { return Totals(row); }, part);
    });
    writer.Launch(b_, Format("dot products, tiles of {}x{}", tile_.rows, tile_.vectors),
                  product_.batch * parts_.count * blocks_, product_.k, runs_);
  }

 private:
  static constexpr int kPhaseSlot = kWidthSlot;

  int64_t Pitch() const { return int64_t{columns_} * lanes_; }

  void SumBlock(const Scope& scope, Value first_column, Span depth) {
    const Span chunks{depth.begin / lanes_, (depth.end + (lanes_ - 1)) / lanes_};
    const Prefetcher prefetch(launcher_, right_[0]);
    const int64_t at_once = kBlockBytes / plan_.target().vector_bytes();
    b_.For(b_.Int(0), columns_, tile_.vectors, [&](Value column) {
      ForBlocks(b_, chunks, at_once, [&](Span block) {
        // What comes next: more of the same columns, or else the beginning of the next ones.
        const Value is_last = Eq(block.end, chunks.end);
        const Value next_column = first_column + column + Select(is_last, b_.Int(tile_.vectors), 0);
        const Value ahead = Select(is_last, chunks.begin, block.end) - block.begin;
        b_.For(b_.Int(0), b_.Int(product_.m), tile_.rows, [&](Value row) {
          const RegisterTile tile(b_, product_.dtype, tile_);
          ForChunks(scope, length_, block.begin, block.end, [&](Scope& step, Value chunk) {
            AddChunk(step, tile, row, first_column + column);
            for (int j = 0; j < tile_.vectors; ++j) {
              Scope next = scope.Nested();
              next.Bind(kNSlot, next_column, j);
              next.BindChunk(chunk + ahead);
              prefetch(next);
            }
          });
          tile.Flush(sums_, row * Pitch() + column * lanes_, Pitch(),
                     Eq(block.begin, chunks.begin));
        });
      });
    });
  }

  void AddChunk(const Scope& step, const RegisterTile& tile, Value row, Value column) const {
    // Whatever is computed from the lanes past the end must not reach the sums.
    const auto inside = [&](Value x) { return step.Mask() ? Select(step.Mask(), x, 0) : x; };
    std::vector<Scope> columns;
    columns.reserve(tile_.vectors);
    for (int j = 0; j < tile_.vectors; ++j) {
      columns.push_back(AtRow(step, {kNSlot, product_.n}, column, j, columns_));
    }
    for (size_t phase = 0; phase < left_.size(); ++phase) {
      std::vector<Value> right;
      right.reserve(columns.size());
      for (Scope& each : columns) right.push_back(inside(each(right_[phase])));
      const auto left = [&](int i) {
        return inside(AtRow(step, {kMSlot, product_.m}, row, i, tile_.rows)(left_[phase]));
      };
      tile.Add(left, right);
    }
  }

  // A row's results, from the vectors of their partial sums.
  Value Totals(Value row) {
    std::vector<Value> vectors;
    for (int j = 0; j < columns_; ++j) {
      Value sum = b_.Load(sums_, row * Pitch() + j * lanes_, lanes_);
      for (int half = lanes_ / 2; half >= columns_; half /= 2) {
        sum = Lanes(sum, 0, half) + Lanes(sum, half, half);
      }
      vectors.push_back(sum);
    }
    return SumLanesOfEach(std::move(vectors));
  }

  Launcher& launcher_;
  PlanBuilder& plan_;
  const Product& product_;
  const Extent runs_;
  const Extent length_;  // Of one phase of k.
  const int lanes_;
  const int columns_;     // Of a task.
  const TileShape tile_;  // Its vectors are those of different columns.
  const Extent blocks_;
  const DepthParts parts_;
  KernelBuilder b_;
  std::vector<TermId> left_;  // By phase.
  std::vector<TermId> right_;
  ir::MemoryId sums_;
};

}  // namespace

void MultiplyAsDots(Launcher& launcher, const Product& product, const Extent& runs, int phases,
                    int tile_rows) {
  DotProducts(launcher, product, runs, phases, tile_rows).Schedule();
}

}  // namespace kiln
