// A task takes one tile of queries through the keys, a block at a time, with a running softmax.
// Everything is held transposed, with lanes along the queries. So the softmax never combines lanes,
// and keys and values are read where they lie, one element at a time.

#include <algorithm>
#include <limits>

#include "kiln/base/format.h"
#include "kiln/codegen/generate/host/turning.h"
#include "kiln/codegen/ir/math/functions.h"
#include "kiln/codegen/memory_order.h"
#include "kiln/codegen/product/host/operands.h"
#include "kiln/codegen/product/host/result_writer.h"

namespace kiln {
namespace {

using ir::Value;

// Fewer would leave most lanes idle, and their scores take little memory anyway.
constexpr int64_t kFewestQueries = 4;
// A multiple of any number of lanes.
constexpr int64_t kBlockKeys = 96;
constexpr size_t kMostTurnedLoads = 4;

class HostAttention {
 public:
  // The launch does nothing unless `runs` is 1. `vectors` fixes the queries of a task.
  HostAttention(Launcher& launcher, const Attention& attention, const Extent& runs,
                std::optional<int> vectors)
      : launcher_(launcher),
        terms_(launcher.terms),
        plan_(launcher.plan),
        attention_(attention),
        runs_(runs),
        dtype_(attention.scores.dtype),
        queries_{kMSlot, attention.scores.m},
        keys_{kNSlot, attention.scores.n},
        depth_{kKSlot, attention.scores.k},
        width_{kWidthSlot, attention.width},
        key_tile_(ChooseTile(plan_.target(), dtype_, kBlockKeys, queries_.extent, vectors)),
        value_tile_(
            ChooseTile(plan_.target(), dtype_, width_.extent, queries_.extent, key_tile_.vectors)),
        lanes_(key_tile_.lanes),
        columns_(key_tile_.columns()),
        prefetch_key_(launcher, attention.scores.b),
        prefetch_value_(launcher, attention.values),
        score_(WithLanes(launcher, attention.score, queries_, lanes_)),
        mask_(terms_, attention),
        unmasked_(WithLanes(launcher, mask_.unmasked(), queries_, lanes_)),
        query_packer_(launcher, attention.scores.a, queries_, depth_, key_tile_),
        padded_depth_(plan_.CeilDiv(depth_.extent, query_packer_.step()) * query_packer_.step()),
        padded_width_(plan_.CeilDiv(width_.extent + value_tile_.rows - 1, lanes_) * lanes_),
        b_(plan_),
        packed_queries_(b_.ThreadScratch(dtype_, padded_depth_ * columns_)),
        scores_(b_.ThreadScratch(dtype_, (kBlockKeys + key_tile_.rows) * columns_)),
        sums_(b_.ThreadScratch(dtype_, padded_width_ * columns_)),
        results_(b_.ThreadScratch(dtype_, padded_width_ * lanes_)),
        highest_(b_.Local(dtype_, columns_)),
        total_(b_.Local(dtype_, columns_)),
        decay_(b_.Local(dtype_, columns_)) {
    FindTurnedLoads();
  }

  void Schedule() {
    const Extent& batch = attention_.scores.batch;
    const ResultWriter writer(launcher_, attention_.epilogue, batch, queries_.extent, width_,
                              lanes_);
    const Extent tiles = plan_.CeilDiv(queries_.extent, columns_);
    b_.For(b_.FirstTask(), b_.LastTask(), 1, [&](Value task) {
      Scope scope(b_, terms_, lanes_);
      scope.Bind(kBatchSlot, task / b_.Int(tiles));
      // Taking tiles from both ends in turn evens out the work under a causal mask.
      const Value turn = task % b_.Int(tiles);
      const Value tile = Select(Eq(turn & 1, 0), b_.Int(tiles - 1) - (turn >> 1), turn >> 1);
      Attend(scope, tile);
      WriteResults(writer, scope, tile);
    });
    writer.Launch(b_, Format("attention, {} queries by {} keys", columns_, kBlockKeys),
                  batch * tiles * plan_.Min(width_.extent, 1), keys_.extent * 2, runs_);
  }

 private:
  // A load of the score, such as a bias, that is contiguous along the keys.
  struct TurnedLoad {
    TermId use;
    Packer packer;
    ir::MemoryId memory;
  };

  void FindTurnedLoads() {
    for (const TermId load : terms_.Find({&attention_.score, 1}, TermKind::kLoad)) {
      if (turned_.size() == kMostTurnedLoads || (terms_.AxesOf(load) & AxisBit(kMSlot)) == 0 ||
          !terms_.Find({&load, 1}, TermKind::kResult).empty()) {
        continue;
      }
      Packer packer(launcher_, load, queries_, keys_, key_tile_);
      if (packer.step() != lanes_) continue;
      turned_.push_back({WithLanes(launcher_, load, queries_, lanes_), std::move(packer),
                         b_.ThreadScratch(terms_[load].dtype, kBlockKeys * columns_)});
    }
  }

  Value Filled(double value) { return b_.Constant({dtype_, lanes_}, value); }

  // Not -inf, which would make NaN of the scores that are masked so far.
  Value Lowest() {
    return Filled(dtype_ == kF32 ? std::numeric_limits<float>::lowest()
                                 : std::numeric_limits<double>::lowest());
  }

  void Attend(Scope& scope, Value tile) {
    const Span panel{tile, tile + 1};
    query_packer_.Pack(scope, packed_queries_, padded_depth_, panel,
                       {b_.Int(0), b_.Int(depth_.extent)});
    b_.For(b_.Int(0), columns_, lanes_, [&](Value at) {
      b_.Store(highest_, at, Lowest());
      b_.Store(total_, at, Filled(0));
    });
    b_.For(b_.Int(0), b_.Int(padded_width_ * columns_), lanes_,
           [&](Value at) { b_.Store(sums_, at, Filled(0)); });

    const Span queries{tile * columns_, panel.end * columns_};
    const Span keys = mask_.Keys(scope, queries);
    const Value first_key = turned_.empty() ? keys.begin : keys.begin / lanes_ * lanes_;
    b_.For(first_key, keys.end, kBlockKeys, [&](Value begin) {
      const Span block{begin, Min(begin + kBlockKeys, keys.end)};
      Scope inner = scope.Nested();
      b_.If(~mask_.IsEmpty(inner, queries, block), [&] {
        MultiplyByKeys(inner, block);
        for (const TurnedLoad& load : turned_) {
          load.packer.Pack(inner, load.memory, kBlockKeys, panel, block);
        }
        b_.For(b_.Int(0), key_tile_.vectors, 1,
               [&](Value vector) { Exponentiate(inner, tile, vector, block); });
        MultiplyByValues(inner, block);
      });
    });
  }

  std::vector<Value> LoadLine(ir::MemoryId memory, Value line) {
    std::vector<Value> vectors;
    vectors.reserve(key_tile_.vectors);
    for (int j = 0; j < key_tile_.vectors; ++j) {
      vectors.push_back(b_.Load(memory, line * columns_ + j * lanes_, lanes_));
    }
    return vectors;
  }

  void MultiplyByKeys(const Scope& scope, Span block) {
    b_.For(block.begin, block.end, key_tile_.rows, [&](Value key) {
      const RegisterTile tile(b_, dtype_, key_tile_);
      b_.For(b_.Int(0), b_.Int(depth_.extent), 1, [&](Value k) {
        const auto element = [&](int i) {
          Scope at = scope.Nested();
          at.Bind(kKSlot, k);
          at.Bind(kNSlot, Min(key + i, block.end - 1));
          return at(attention_.scores.b);
        };
        // One line of the next block a step.
        Scope ahead = scope.Nested();
        ahead.Bind(kKSlot, k);
        ahead.Bind(kNSlot, key + (k & (kMostTileRows - 1)), kBlockKeys);
        prefetch_key_(ahead);
        tile.Add(element, LoadLine(packed_queries_, k));
      });
      tile.Flush(scores_, (key - block.begin) * columns_, columns_, b_.Bits({kBool}, 1));
    });
  }

  Value Score(Scope& at, TermId score, Value place) {
    at.DefineResult(attention_.scores.epilogue.result, b_.Load(scores_, place, lanes_));
    for (const TurnedLoad& load : turned_) at.Define(load.use, b_.Load(load.memory, place, lanes_));
    // Under a soft cap most scores are small, and a polynomial will do.
    for (const TermId id : terms_.Find({&score, 1}, TermKind::kApply)) {
      const Term& term = terms_[id];
      if (term.op != Op::kTanh || term.dtype != kF32 ||
          terms_.Find({&id, 1}, TermKind::kResult).empty()) {
        continue;
      }
      const Value x = at(term.operands[0]);
      const ir::Variable tanh = b_.Var(ir::TanhNearZero(x));
      b_.If(AnyLane(ir::Unary(ir::Opcode::kAbs, x) >= ir::kTanhNearZero),
            [&] { tanh.Set(ir::Elementwise(Op::kTanh, x)); });
      at.Define(id, tanh.Get());
    }
    return Splat(at(score), lanes_);
  }

  // Makes weights of one vector of queries' products, and updates their running softmax.
  void Exponentiate(const Scope& scope, Value tile, Value vector, Span block) {
    Scope chunk =
        AtChunk(scope, queries_.extent, tile * key_tile_.vectors + vector, 0, key_tile_.vectors);
    chunk.Hoist({&score_, 1}, /*with_loads=*/turned_.empty());
    const Value column = vector * lanes_;
    const auto place = [&](Value key) { return (key - block.begin) * columns_ + column; };
    const Value before = b_.Load(highest_, column, lanes_);
    const ir::Variable running = b_.Var(before);
    const auto store_scores = [&](TermId term) {
      b_.For(block.begin, block.end, 1, [&](Value key) {
        Scope at = chunk.Nested();
        at.Bind(kNSlot, key);
        const Value score = Score(at, term, place(key));
        b_.Store(scores_, place(key), score);
        // This passes over a NaN, which reaches the total anyway.
        running.Set(Max(score, running.Get()));
      });
    };
    const Value first = (tile * key_tile_.vectors + vector) * lanes_;
    b_.If(
        unmasked_ == score_ ? Value() : mask_.IsWhole(chunk, {first, first + lanes_}, block),
        [&] { store_scores(unmasked_); }, [&] { store_scores(score_); });
    const Value highest = running.Get();
    const ir::Variable total = b_.Var(Filled(0));
    b_.For(block.begin, block.end, 1, [&](Value key) {
      const Value weight = ir::ExpOfNonPositive(b_.Load(scores_, place(key), lanes_) - highest);
      total.Set(total.Get() + weight);
      b_.Store(scores_, place(key), Convert(Convert(weight, attention_.weight_type), dtype_));
    });
    const Value decay = ir::ExpOfNonPositive(before - highest);
    b_.Store(highest_, column, highest);
    b_.Store(total_, column, MulAdd(b_.Load(total_, column, lanes_), decay, total.Get()));
    b_.Store(decay_, column, decay);
  }

  void MultiplyByValues(const Scope& scope, Span block) {
    const int rows = value_tile_.rows;
    b_.For(b_.Int(0), b_.Int(width_.extent), rows, [&](Value first) {
      const RegisterTile tile(b_, dtype_, value_tile_);
      b_.For(block.begin, block.end, 1, [&](Value key) {
        Scope step = scope.Nested();
        step.Bind(kNSlot, key);
        Scope ahead = scope.Nested();
        ahead.Bind(kNSlot, key, kBlockKeys);
        ahead.Bind(kWidthSlot, first);
        prefetch_value_(ahead);
        tile.Add([&](int i) { return AtRow(step, width_, first, i, rows)(attention_.values); },
                 LoadLine(scores_, key - block.begin));
      });
      for (int j = 0; j < value_tile_.vectors; ++j) {
        const Value decay = b_.Load(decay_, j * lanes_, lanes_);
        for (int i = 0; i < rows; ++i) {
          const Value at = first * columns_ + (i * columns_ + j * lanes_);
          b_.Store(sums_, at, MulAdd(b_.Load(sums_, at, lanes_), decay, tile.Sum(i, j)));
        }
      }
    });
  }

  void WriteResults(const ResultWriter& writer, const Scope& scope, Value tile) {
    const Value pitch = b_.Int(padded_width_);
    b_.For(b_.Int(0), columns_, lanes_, [&](Value column) {
      // With no keys at all the result is 0. With none that is live, it is NaN.
      const Value total = b_.Load(total_, column, lanes_);
      const Value scale = 1.0 / Select(b_.Int(keys_.extent) > 0, total, 1.0);
      b_.For(b_.Int(0), b_.Int(width_.extent), lanes_, [&](Value first) {
        std::vector<Value> square;
        square.reserve(lanes_);
        for (int i = 0; i < lanes_; ++i) {
          square.push_back(b_.Load(sums_, first * columns_ + column + i * columns_, lanes_) *
                           scale);
        }
        square = Turn(std::move(square));
        for (int i = 0; i < lanes_; ++i) b_.Store(results_, first + pitch * i, square[i]);
      });
      const Value first_row = tile * columns_ + column;
      writer.Write(scope, {first_row, first_row + lanes_}, {b_.Int(0), pitch / lanes_},
                   [&](Value row, Value chunk) {
                     return b_.Load(results_, (row - first_row) * pitch + chunk * lanes_, lanes_);
                   });
    });
  }

  Launcher& launcher_;
  Terms& terms_;
  PlanBuilder& plan_;
  const Attention& attention_;
  const Extent runs_;
  const DType dtype_;
  const SlotExtent queries_;
  const SlotExtent keys_;
  const SlotExtent depth_;
  const SlotExtent width_;
  const TileShape key_tile_;
  const TileShape value_tile_;
  const int lanes_;
  const int columns_;  // The queries of a task.
  const Prefetcher prefetch_key_;
  const Prefetcher prefetch_value_;
  const TermId score_;
  const ScoreMask mask_;
  const TermId unmasked_;
  const Packer query_packer_;
  const Extent padded_depth_;
  const Extent padded_width_;
  KernelBuilder b_;
  const ir::MemoryId packed_queries_;
  const ir::MemoryId scores_;
  const ir::MemoryId sums_;
  const ir::MemoryId results_;  // Of one vector of queries, row by row.
  const ir::MemoryId highest_;
  const ir::MemoryId total_;
  const ir::MemoryId decay_;  // What the latest block's highest score does to earlier weights.
  std::vector<TurnedLoad> turned_;
};

}  // namespace

bool HostTakes(const Terms& /*terms*/, const Attention& attention) {
  return !IsBelow(attention.scores.m, kFewestQueries);
}

void ScheduleOnHost(Launcher& launcher, const Attention& original) {
  Attention attention = original;
  const Product& scores = attention.scores;
  const auto readable = [&](TermId term, const SlotExtent& last, int summed_slot) {
    if (IsStridedLoad(launcher.terms, term, summed_slot)) return term;
    return StoreOperand(
        launcher, term,
        std::to_array<SlotExtent>({{kBatchSlot, scores.batch}, {kNSlot, scores.n}, last}));
  };
  attention.scores.b = readable(scores.b, {kKSlot, scores.k}, kKSlot);
  attention.values = readable(attention.values, {kWidthSlot, attention.width}, kNSlot);
  // Symbolic queries may well be few, as in decoding.
  Extent has_few = 0;
  if (!scores.m.IsConstant()) {
    has_few =
        launcher.plan.LessEqual(scores.m, LanesFor(launcher.plan.target(), scores.dtype, scores.m));
  }
  if (has_few != 0) HostAttention(launcher, attention, has_few, 1).Schedule();
  HostAttention(launcher, attention, 1 - has_few, std::nullopt).Schedule();
}

}  // namespace kiln
