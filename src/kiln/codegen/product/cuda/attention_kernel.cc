// A block keeps a tile of queries, and folds one tile of keys and values after another into their
// softmax and its weighted sum. Tiles that the mask rules out are never read.

#include "kiln/codegen/product/cuda/attention_kernel.h"

#include <algorithm>
#include <array>
#include <limits>

#include "kiln/base/format.h"
#include "kiln/codegen/product/cuda/online_softmax.h"
#include "kiln/codegen/product/cuda/results.h"
#include "kiln/codegen/product/cuda/tile_walk.h"

namespace kiln::cuda {
namespace {

// Each part's largest score and total weight, for each query.
struct PartStatistics {
  BufferId largest = 0;
  BufferId total = 0;
  Index offset;
};

class AttentionKernel {
 public:
  AttentionKernel(Launcher& launcher, const Attention& attention, const AttentionTiling& tiling,
                  const Result& result, std::optional<PartStatistics> statistics)
      : terms_(launcher.terms),
        plan_(launcher.plan),
        b_(plan_),
        attention_(attention),
        tiling_(tiling),
        statistics_(std::move(statistics)),
        dtype_(attention.scores.dtype),
        queries_(tiling.query_tile.outer),
        keys_(tiling.key_tile.outer),
        scores_(launcher, attention, {queries_, keys_}),
        walk_(b_, terms_, attention.scores, scores_.mask, tiling.parts),
        writer_(terms_, plan_, result, dtype_, tiling.value_tile.outer),
        shared_(b_, tiling.SharedSize()) {}

  void Launch() {
    PlanBuilder::Launch launch{
        .schedule =
            Format("attention, {} in tiles of {} queries by {} keys{}",
                   NameOf(UnitOf(tiling_.keys)), queries_, keys_, statistics_ ? ", in parts" : ""),
        .nodes = attention_.epilogue.nodes};
    if (tiling_.has_engine) {
      const Roles roles{tiling_.warps(), /*writers=*/2};
      EmitWithCopyEngine(roles);
      launch.tasks = TaskQueue::Blocks(plan_, walk_.tasks());
      launch.block = roles.Block();
    } else {
      EmitStaged();
      launch.tasks = walk_.tasks();
      launch.block = {32 * tiling_.warps()};
    }
    plan_.AddLaunch(b_, launch);
  }

 private:
  using Task = TileWalk::Task;

  Unit UnitOf(const Factor& factor) const {
    return UnitFor(plan_.target(), factor, tiling_.has_engine);
  }

  // The weights as the left operand of the second product, one piece after another. A piece of a
  // positive weight is positive, or an infinite value would give NaN.
  std::vector<Value> Weights(const Sums& weights) const {
    std::vector<Value> fragments(tiling_.weight_pieces * weights.fragments());
    for (int i = 0; i < weights.fragments(); ++i) {
      const Value whole = weights.at(0, i).Get();
      Value rest = whole;
      for (int piece = 0; piece < tiling_.weight_pieces; ++piece) {
        Value part = Convert(rest, attention_.weight_type);
        if (tiling_.weight_pieces > 1) {
          part = Bitcast(Bitcast(rest, kU32) & 0xffff0000U, kF32);
          rest = rest - part;
          if (piece > 0) part = Max(part, whole * 0x1p-26);
        }
        fragments[piece * weights.fragments() + i] = Convert(part, tiling_.values.dtype);
      }
    }
    return fragments;
  }

  void AddValues(const Sums& sums, std::span<const Value> weights, const Tile& values) const {
    const size_t count = keys_ / kFragmentColumns;
    for (size_t first = 0; first < weights.size(); first += count) {
      AddWeighted(UnitOf(tiling_.values), sums, weights.subspan(first, count), values);
    }
  }

  void Finish(const Task& task, Value warp, const OnlineSoftmax& softmax, const Sums& sums,
              Value staging) {
    const Value first_query = task.first_query + warp * kStripRows;
    const Value total = softmax.Total();
    for (const int half : {0, 1}) {
      const Value query = first_query + (b_.LaneOfWarp() >> 2) + 8 * half;
      Scope scope = walk_.ScopeOf(task.batch);
      scope.Bind(kPartSlot, task.part);
      scope.Bind(kMSlot, query);
      scope.Restrict(Eq(b_.LaneOfWarp() & 3, 0) & (query < b_.Int(attention_.scores.m, kI32)));
      const Value largest = Lane(softmax.largest(), half);
      if (!statistics_) {
        WriteStatistics(scope, attention_.statistics, attention_.scores.n, largest,
                        Lane(total, half));
        continue;
      }
      scope.Write(
          std::array{PendingStore{{statistics_->largest, statistics_->offset}, largest},
                     PendingStore{{statistics_->total, statistics_->offset}, Lane(total, half)}});
    }
    if (!attention_.statistics.empty()) MeetWarp(b_);
    if (!statistics_)
      ScaleRows(sums, Select(b_.Int(attention_.scores.n, kI32) > 0, 1.0 / total, 0.0));
    writer_.Write(b_, sums, {task.batch, task.part, first_query, Int32(b_, 0)}, shared_,
                  staging + warp * ResultWriter::kWarpBytes);
  }

  void EmitStaged() {
    const int threads = 32 * tiling_.warps();
    const TileFiller queries(terms_, plan_, tiling_.queries, threads);
    const TileFiller keys(terms_, plan_, tiling_.keys, threads);
    const TileFiller values(terms_, plan_, tiling_.values, threads);
    const Task task = walk_.TaskOfBlock();
    const Value warp = b_.Thread() >> 5;
    const Value zero = Int32(b_, 0);
    const Tile query_tile(tiling_.query_tile, shared_, zero);
    queries.Fill(b_, query_tile, {task.batch, task.first_query, zero}, {})();

    const OnlineSoftmax softmax(b_, scores_, task.batch, task.first_query + warp * kStripRows);
    const Sums sums(b_.LaneOfWarp(), dtype_, kStripRows, tiling_.value_tile.outer);
    const auto tiles_of = [&](Value stage) {
      const int key_bytes = tiling_.key_tile.bytes();
      const Value start = stage * (key_bytes + tiling_.value_tile.bytes()) + query_tile.bytes();
      return std::array{Tile(tiling_.key_tile, shared_, start),
                        Tile(tiling_.value_tile, shared_, start + key_bytes)};
    };
    const auto fill = [&](Value tile, Value stage, Value exists) {
      const auto [key_tile, value_tile] = tiles_of(stage);
      const Value is_wanted = exists & ~walk_.IsEmpty(task, tile);
      // Computed tiles are finished at once, since the sums leave no registers to hold them.
      keys.Fill(b_, key_tile, {task.batch, tile * keys_, zero}, is_wanted)();
      values.Fill(b_, value_tile, {task.batch, zero, tile * keys_}, is_wanted)();
      return [] {};
    };
    const auto use = [&](Value tile, Value stage) {
      b_.If(~walk_.IsEmpty(task, tile), [&] {
        const auto [key_tile, value_tile] = tiles_of(stage);
        const Sums products(b_.LaneOfWarp(), dtype_, kStripRows, keys_);
        Multiply(UnitOf(tiling_.keys), products, {query_tile, warp * kStripRows}, {key_tile, zero});
        ScaleRows(sums, softmax.Update(products, tile * keys_));
        AddValues(sums, Weights(products), value_tile);
      });
    };
    RunStaged(b_, {tiling_.stages, task.begin, task.end, fill, use});
    Finish(task, warp, softmax, sums, zero);
  }

  struct Rings {
    Ring queries;
    Ring keys;
    Ring values;
  };

  // A tile's scores are started together with the weighted sums of the tile before.
  void FoldTiles(const Task& task, Value first, Value warp, const Rings& rings, const Turns& turns,
                 const Tile& query_tile, const OnlineSoftmax& softmax, const Sums& sums) {
    const Sums products(b_.LaneOfWarp(), dtype_, kStripRows, keys_);
    const auto start_scores = [&] {
      const Tile key_tile(tiling_.key_tile, shared_, rings.keys.AwaitNext());
      turns.Await();
      Multiply(Unit::kWarpGroup, products, {query_tile, warp * kStripRows},
               {key_tile, Int32(b_, 0)}, /*replaces=*/true);
    };
    start_scores();
    turns.Pass();
    AwaitProducts(b_, 0, products.variables());
    rings.keys.Release();
    softmax.Update(products, first * keys_);
    std::vector<ir::Variable> weights;
    for (const Value four : Weights(products)) weights.push_back(b_.Var(four));

    const auto start_sums = [&] {
      std::vector<Value> fragments(weights.size());
      std::ranges::transform(weights, fragments.begin(), &ir::Variable::Get);
      AddValues(sums, fragments, {tiling_.value_tile, shared_, rings.values.AwaitNext()});
    };
    walk_.ForTilesAfter(task, first, [&](Value tile) {
      start_scores();
      start_sums();
      turns.Pass();
      AwaitProducts(b_, tiling_.weight_pieces, products.variables());
      rings.keys.Release();
      const Value factors = softmax.Update(products, tile * keys_);
      AwaitProducts(b_, 0, sums.variables());
      rings.values.Release();
      ScaleRows(sums, factors);
      const std::vector<Value> next = Weights(products);
      for (size_t i = 0; i < next.size(); ++i) weights[i].Set(next[i]);
    });
    rings.queries.Release();
    start_sums();
    AwaitProducts(b_, 0, sums.variables());
    rings.values.Release();
  }

  void EmitWithCopyEngine(const Roles& roles) {
    const TaskQueue queue = walk_.Queue(shared_, roles);
    RingPlacer placer(b_, shared_, shared_.size() - TaskQueue::kSharedBytes, tiling_.warps());
    const Rings rings{placer.Add(tiling_.query_tile.bytes(), tiling_.query_stages),
                      placer.Add(tiling_.key_tile.bytes(), tiling_.stages),
                      placer.Add(tiling_.value_tile.bytes(), tiling_.stages)};
    const TileCopier queries(b_, terms_, tiling_.queries, tiling_.query_tile);
    const TileCopier keys(b_, terms_, tiling_.keys, tiling_.key_tile);
    const TileCopier values(b_, terms_, tiling_.values, tiling_.value_tile);
    const Value zero = Int32(b_, 0);
    const auto copy = [&](const Ring& to, const TileCopier& copier, const Task& task, Value outer,
                          Value depth) {
      const Ring::Claim claim = to.ClaimNext(copier.bytes());
      copier.Copy({copier.shape(), shared_, claim.start}, copier.MatrixOf(task.batch), outer, depth,
                  claim.barrier);
    };
    const auto copy_keys = [&](const Task& task) {
      copy(rings.queries, queries, task, task.first_query, zero);
      walk_.ForTilesAfter(task, task.begin - 1,
                          [&](Value tile) { copy(rings.keys, keys, task, tile * keys_, zero); });
    };
    const auto copy_values = [&](const Task& task) {
      walk_.ForTilesAfter(task, task.begin - 1, [&](Value tile) {
        copy(rings.values, values, task, zero, tile * keys_);
      });
    };
    using enum TaskQueue::Role;
    const auto write = [&](int writer) {
      writer == 0 ? walk_.ForEachTask(queue, kFirstWriter, copy_keys)
                  : walk_.ForEachTask(queue, kOtherWriter, copy_values);
    };
    roles.Run(b_, write, [&](Value warp) {
      const Turns turns(b_, warp, tiling_.warps());
      walk_.ForEachTask(queue, kReader, [&](const Task& task) {
        const OnlineSoftmax softmax(b_, scores_, task.batch, task.first_query + warp * kStripRows);
        const Sums sums(b_.LaneOfWarp(), dtype_, kStripRows, tiling_.value_tile.outer);
        const Value first = walk_.SkipEmpty(task, task.begin);
        const Tile query_tile(tiling_.query_tile, shared_, rings.queries.AwaitNext());
        b_.If(
            first < task.end,
            [&] { FoldTiles(task, first, warp, rings, turns, query_tile, softmax, sums); },
            [&] { rings.queries.Release(); });
        Finish(task, warp, softmax, sums, Int32(b_, placer.end()));
      });
    });
  }

  Terms& terms_;
  PlanBuilder& plan_;
  KernelBuilder b_;
  const Attention& attention_;
  const AttentionTiling& tiling_;
  const std::optional<PartStatistics> statistics_;
  const DType dtype_;
  const int queries_;  // Of a tile.
  const int keys_;
  const PairedScores scores_;
  const TileWalk walk_;
  const ResultWriter writer_;
  const SharedBytes shared_;
};

void LaunchInParts(Launcher& launcher, const Attention& attention, const AttentionTiling& tiling,
                   const Result& result) {
  Terms& terms = launcher.terms;
  PlanBuilder& plan = launcher.plan;
  const DType dtype = result.dtype;
  const Shape shape{result.batch, result.rows.extent, tiling.parts};
  const Point point{terms.Axis(kBatchSlot, shape[0]), terms.Axis(kMSlot, shape[1]),
                    terms.Axis(kPartSlot, shape[2])};
  const PartStatistics statistics{plan.AddTemporary(dtype, ElementCount(shape)),
                                  plan.AddTemporary(dtype, ElementCount(shape)),
                                  Dot(point, DenseStrides(shape))};
  const Partials partials(terms, plan, result, dtype, tiling.parts);
  AttentionKernel(launcher, attention, tiling, partials.partial(), statistics).Launch();

  const TermId largest = terms.Load(statistics.largest, dtype, statistics.offset);
  const TermId total = terms.Load(statistics.total, dtype, statistics.offset);
  partials.Combine([&](Scope& scope, TermId part) {
    const Value highest =
        partials.Fold(scope, FoldKind::kMax, dtype, [&](Scope& each) { return each(largest); });
    const Value shift = ShiftOf(highest);
    const auto weighted_sum = [&](TermId term) {
      return partials.Fold(scope, FoldKind::kAdd, dtype, [&](Scope& each) {
        return ir::ExpOfNonPositive(each(largest) - shift) * each(term);
      });
    };
    const Value sum = weighted_sum(part);
    const Value weight = weighted_sum(total);
    // Each thread of a row stores the same values, which its own epilogue may then load.
    WriteStatistics(scope, attention.statistics, attention.scores.n, Lane(highest, 0),
                    Lane(weight, 0));
    return Select(scope.builder().Int(attention.scores.n, kI32) > 0, sum / weight, 0.0);
  });
}

}  // namespace

int AttentionTiling::SharedSize() const {
  const int tiles =
      query_stages * query_tile.bytes() + stages * (key_tile.bytes() + value_tile.bytes());
  const int staging = warps() * ResultWriter::kWarpBytes;
  if (!has_engine) return std::max(tiles, staging);
  return tiles + staging + (query_stages + 2 * stages) * Ring::kBarrierBytes +
         TaskQueue::kSharedBytes;
}

void LaunchAttention(Launcher& launcher, const Attention& attention,
                     const AttentionTiling& tiling) {
  const Result result{attention.scores.batch, tiling.queries.outer, tiling.values.outer,
                      attention.scores.dtype, attention.epilogue};
  if (tiling.parts != 1) return LaunchInParts(launcher, attention, tiling, result);
  AttentionKernel(launcher, attention, tiling, result, std::nullopt).Launch();
}

}  // namespace kiln::cuda
