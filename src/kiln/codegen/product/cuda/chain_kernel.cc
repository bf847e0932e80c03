// For each tile along n, a warp works out its strip of the first products, makes weights of them in
// its registers, and adds the second products to its sums.

#include "kiln/codegen/product/cuda/chain_kernel.h"

#include <algorithm>
#include <array>
#include <deque>
#include <utility>

#include "kiln/base/format.h"
#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/product/cuda/results.h"
#include "kiln/codegen/product/cuda/soft_cap.h"
#include "kiln/codegen/product/cuda/tile_walk.h"
#include "kiln/codegen/product/mask_finder.h"

namespace kiln::cuda {
namespace {

using Operands = std::span<const ChainTiling::Operand>;
using Task = TileWalk::Task;

// Of the first few, or of all.
int BytesOf(Operands operands, size_t count = SIZE_MAX) {
  int bytes = 0;
  for (const auto& operand : operands.first(std::min(count, operands.size()))) {
    bytes += operand.tile.bytes();
  }
  return bytes;
}

std::vector<ir::Variable> VariablesOf(std::span<const Sums> all) {
  std::vector<ir::Variable> variables;
  for (const Sums& sums : all) std::ranges::copy(sums.variables(), std::back_inserter(variables));
  return variables;
}

// Rounding to 16 bits hides the error of the hardware's own exponential.
TermId WeightIn(Terms& terms, TermId weight, DType dtype) {
  if (!IsNarrow(dtype)) return terms.Cast(weight, dtype);
  weight = WithoutDivisions(terms, weight);
  Substitution rough;
  for (const TermId id : terms.Find({&weight, 1}, TermKind::kApply)) {
    if (!IsExponential(terms[id]) || terms[id].dtype != kF32) continue;
    rough.terms[id] = terms.Make({TermKind::kSoftExp, kF32, {}, 0, terms[id].operands});
  }
  return terms.Cast(Rewriter(terms, std::move(rough))(weight), dtype);
}

class ChainKernel {
 public:
  ChainKernel(Launcher& launcher, const Chain& chain, const ChainTiling& tiling)
      : terms_(launcher.terms),
        plan_(launcher.plan),
        b_(plan_),
        chain_(chain),
        shape_(chain.firsts[0]),
        tiling_(tiling),
        columns_(tiling.columns()),
        is_ragged_(shape_.n.KnownFactor() % columns_ != 0),
        mask_(launcher, chain, {tiling.rows(), columns_}),
        walk_(b_, terms_, shape_, mask_),
        shared_(b_, tiling.SharedSize()) {
    Rewriter in_pairs(terms_, {.axes = {{kNSlot, Chunked(terms_, plan_, shape_.n, 2)}}});
    for (size_t i = 0; i < chain.seconds.size(); ++i) {
      const TileShape& values = tiling.values[i].tile;
      const TermId weight = WeightIn(terms_, chain.seconds[i].weight, values.dtype);
      weights_.push_back(in_pairs(weight));
      unmasked_.push_back(in_pairs(Assuming(terms_, mask_.live(), weight)));
      const Result result{shape_.batch,
                          {kMSlot, shape_.m},
                          {kWidthSlot, chain.width},
                          shape_.dtype,
                          chain.seconds[i].epilogue};
      writers_.emplace_back(terms_, plan_, result, shape_.dtype, values.outer);
    }
    std::vector<TermId> all = weights_;
    all.insert(all.end(), unmasked_.begin(), unmasked_.end());
    for (const Product& first : chain.firsts)
      caps_.push_back(FindCap(terms_, all, first.epilogue.result));
    for (const TermId load : terms_.Find(unmasked_, TermKind::kLoad)) {
      const bool is_plain = terms_.Find({&load, 1}, TermKind::kResult).empty();
      if (is_plain && (terms_.AxesOf(load) & ~AxisBit(kBatchSlot)) ==
                          (AxisBit(kChunkSlot) | AxisBit(kLaneSlot))) {
        column_loads_.push_back(load);
      }
    }
  }

  void Launch() {
    PlanBuilder::Launch launch{
        .schedule = Format("chained products, {} then {}, {} in tiles of {} by {}",
                           chain_.firsts.size(), chain_.seconds.size(),
                           NameOf(UnitOf(tiling_.keys[0])), tiling_.rows(), columns_),
        .nodes = chain_.seconds[0].epilogue.nodes};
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
  // What a warp holds throughout a task.
  struct Strip {
    const Task& task;
    Value warp;
    Value first_row;
    Value kept;              // Where the kept tiles start.
    std::deque<Scope> rows;  // The thread's two.
    std::vector<Sums> sums;
  };
  using Columns = std::vector<std::map<TermId, Value>>;  // By fragment, what has been loaded.

  Unit UnitOf(const ChainTiling::View& view) const {
    return UnitFor(plan_.target(), {.dtype = view.tile.dtype}, tiling_.has_engine);
  }

  Tile TileOf(const ChainTiling::View& view, Value stage) const {
    return {view.tile, shared_, stage + BytesOf(tiling_.streams, view.stream)};
  }

  Tile KeptTile(size_t first, Value start) const {
    return {tiling_.kept[first].tile, shared_, start + BytesOf(tiling_.kept, first)};
  }

  TileOrigin OriginOf(const Factor& stream, const Task& task, Value tile) {
    const bool is_values = stream.depth.slot == kNSlot;
    const Value zero = Int32(b_, 0);
    return {task.batch, is_values ? zero : tile * columns_, is_values ? tile * columns_ : zero};
  }

  Scope PairScope(Value batch) {
    Scope scope(b_, terms_, 2);
    scope.Bind(kBatchSlot, batch);
    return scope;
  }

  Strip Begin(const Task& task, Value warp) {
    Strip strip{task, warp, task.first_query + warp * kStripRows};
    const Value row = strip.first_row + (b_.LaneOfWarp() >> 2);
    for (const int plus : {0, 8}) {
      Scope& scope = strip.rows.emplace_back(PairScope(task.batch));
      scope.Bind(kMSlot, row, plus);
      if (shape_.m.KnownFactor() % tiling_.rows() != 0)
        scope.Restrict(row + plus < b_.Int(shape_.m, kI32));
      scope.Hoist(weights_);
    }
    for (const ChainTiling::View& view : tiling_.values) {
      strip.sums.emplace_back(b_.LaneOfWarp(), shape_.dtype, kStripRows, view.tile.outer);
    }
    return strip;
  }

  Value PairOf(Value tile) { return tile * (columns_ / 2) + (b_.LaneOfWarp() & 3); }

  void BindPair(Scope& scope, Value tile, int fragment, bool is_whole) {
    scope.BindChunk(PairOf(tile), int64_t{4} * fragment,
                    is_ragged_ && !is_whole ? std::optional(shape_.n) : std::nullopt);
  }

  // Both of a thread's rows use what varies only along n.
  void LoadColumns(const Strip& strip, Value tile, std::span<const TermId> loads, bool is_whole,
                   Columns& columns) {
    for (int i = 0; i < std::ssize(columns); ++i) {
      Scope scope = PairScope(strip.task.batch);
      BindPair(scope, tile, i, is_whole);
      for (const TermId load : loads) {
        if (!columns[i].contains(load)) columns[i][load] = scope(load);
      }
    }
  }

  // Replaces a first product by its cap.
  void Cap(const Strip& strip, Value tile, const Sums& product, size_t first) {
    for (int i = 0; i < product.fragments(); ++i) {
      std::array<Value, 2> halves;
      for (const int half : {0, 1}) {
        Scope scope = strip.rows[half].Nested();
        BindPair(scope, tile, i, /*is_whole=*/false);
        scope.DefineResult(chain_.firsts[first].epilogue.result,
                           Lanes(product.at(0, i).Get(), 2 * half, 2));
        halves[half] = scope(terms_[caps_[first].value()].operands[0]);
      }
      product.at(0, i).Set(ir::Concat(halves));
    }
    ApplyTanh(product);
  }

  // Sets each second product's fragments.
  void Weigh(const Strip& strip, Value tile, std::span<const Sums> products, Columns columns,
             bool is_whole, std::span<const std::vector<ir::Variable>> fragments) {
    const std::vector<TermId>& weights = is_whole ? unmasked_ : weights_;
    LoadColumns(strip, tile, column_loads_, is_whole, columns);
    for (int i = 0; i < std::ssize(columns); ++i) {
      std::vector<std::array<Value, 2>> halves(weights.size());
      const Value left = b_.Int(shape_.n, kI32) - (PairOf(tile) + 4 * i) * 2;
      for (const int half : {0, 1}) {
        Scope scope = strip.rows[half].Nested();
        BindPair(scope, tile, i, is_whole);
        for (const auto& [load, value] : columns[i]) scope.Define(load, value);
        for (size_t j = 0; j < products.size(); ++j) {
          const Value pair = Lanes(products[j].at(0, i).Get(), 2 * half, 2);
          caps_[j] ? scope.Define(*caps_[j], pair)
                   : scope.DefineResult(chain_.firsts[j].epilogue.result, pair);
        }
        for (size_t j = 0; j < weights.size(); ++j) {
          const Value weight = Splat(scope(weights[j]), 2);
          halves[j][half] = is_ragged_ && !is_whole ? Select(b_.LaneIndex({kI32, 2}) < left, weight,
                                                             b_.Bits(weight.type(), 0))
                                                    : weight;
        }
      }
      for (size_t j = 0; j < weights.size(); ++j) fragments[j][i].Set(ir::Concat(halves[j]));
    }
  }

  void AddTile(const Strip& strip, Value tile, Value stage) {
    std::vector<Sums> products;
    products.reserve(tiling_.keys.size());
    for (size_t i = 0; i < tiling_.keys.size(); ++i) {
      products.emplace_back(b_.LaneOfWarp(), shape_.dtype, kStripRows, columns_);
    }
    for (size_t i = 0; i < products.size(); ++i) {
      Multiply(UnitOf(tiling_.keys[i]), products[i],
               {KeptTile(i, strip.kept), strip.warp * kStripRows},
               {TileOf(tiling_.keys[i], stage), Int32(b_, 0)}, /*replaces=*/true);
    }
    // As far as registers allow, these loads arrive while the products run.
    Columns columns(columns_ / kFragmentColumns);
    const size_t early = std::max(tiling_.spare_registers, 0) / (columns_ / 4);
    LoadColumns(strip, tile, std::span(column_loads_).first(std::min(early, column_loads_.size())),
                /*is_whole=*/false, columns);
    Scope scope = walk_.ScopeOf(strip.task.batch);
    const Span keys{tile * columns_, (tile + 1) * columns_};
    const Value is_whole =
        Both(mask_.IsWhole(scope, {strip.first_row, strip.first_row + kStripRows}, keys),
             is_ragged_ ? keys.end <= b_.Int(shape_.n, kI32) : Value());
    if (tiling_.has_engine) AwaitProducts(b_, 0, VariablesOf(products));
    for (size_t i = 0; i < products.size(); ++i) {
      if (caps_[i]) Cap(strip, tile, products[i], i);
    }

    std::vector<std::vector<ir::Variable>> fragments;
    for (const ChainTiling::View& view : tiling_.values) {
      std::ranges::generate(fragments.emplace_back(columns.size()),
                            [&] { return b_.Var(b_.Bits({view.tile.dtype, 4}, 0)); });
    }
    b_.If(
        is_whole, [&] { Weigh(strip, tile, products, columns, true, fragments); },
        [&] { Weigh(strip, tile, products, columns, false, fragments); });
    for (size_t i = 0; i < fragments.size(); ++i) {
      std::vector<Value> weights(columns.size());
      std::ranges::transform(fragments[i], weights.begin(), &ir::Variable::Get);
      AddWeighted(UnitOf(tiling_.values[i]), strip.sums[i], weights,
                  TileOf(tiling_.values[i], stage));
    }
    if (tiling_.has_engine) AwaitProducts(b_, 0, VariablesOf(strip.sums));
  }

  void Finish(const Strip& strip, int staging) {
    const Corner corner{strip.task.batch, strip.task.part, strip.first_row, Int32(b_, 0)};
    for (size_t i = 0; i < writers_.size(); ++i) {
      writers_[i].Write(b_, strip.sums[i], corner, shared_,
                        strip.warp * ResultWriter::kWarpBytes + staging);
    }
  }

  void EmitStaged() {
    const int threads = 32 * tiling_.warps();
    const Task task = walk_.TaskOfBlock();
    Strip strip = Begin(task, b_.Thread() >> 5);
    strip.kept = Int32(b_, 0);
    for (size_t i = 0; i < tiling_.kept.size(); ++i) {
      TileFiller(terms_, plan_, tiling_.kept[i].factor, threads)
          .Fill(b_, KeptTile(i, strip.kept), {task.batch, task.first_query, strip.kept}, {})();
    }
    const auto start_of = [&](Value stage) {
      return stage * BytesOf(tiling_.streams) + BytesOf(tiling_.kept);
    };
    const auto fill = [&](Value tile, Value stage, Value exists) {
      const Value is_wanted = exists & ~walk_.IsEmpty(task, tile);
      for (size_t i = 0; i < tiling_.streams.size(); ++i) {
        const auto& [factor, shape] = tiling_.streams[i];
        TileFiller(terms_, plan_, factor, threads)
            .Fill(b_, TileOf({i, shape}, start_of(stage)), OriginOf(factor, task, tile),
                  is_wanted)();
      }
      return [] {};
    };
    const auto use = [&](Value tile, Value stage) {
      b_.If(~walk_.IsEmpty(task, tile), [&] { AddTile(strip, tile, start_of(stage)); });
    };
    RunStaged(b_, {tiling_.stages, task.begin, task.end, fill, use});
    Finish(strip, 0);
  }

  // Fills the ring's next stage with a tile of each operand.
  void Copy(const Ring& ring, const std::deque<TileCopier>& copiers,
            const std::function<TileOrigin(size_t)>& origin_of) {
    int bytes = 0;
    for (const TileCopier& copier : copiers) bytes += copier.bytes();
    auto [start, barrier] = ring.ClaimNext(bytes);
    for (size_t i = 0; i < copiers.size(); ++i) {
      const TileOrigin at = origin_of(i);
      copiers[i].Copy({copiers[i].shape(), shared_, start}, copiers[i].MatrixOf(at.batch), at.outer,
                      at.depth, barrier);
      start = start + copiers[i].shape().bytes();
    }
  }

  // The two warp groups drift apart, so that one multiplies while the other weighs.
  void EmitWithCopyEngine(const Roles& roles) {
    const TaskQueue queue = walk_.Queue(shared_, roles);
    RingPlacer placer(b_, shared_, shared_.size() - TaskQueue::kSharedBytes, tiling_.warps());
    const Ring kept = placer.Add(BytesOf(tiling_.kept), tiling_.kept_stages);
    const Ring streams = placer.Add(BytesOf(tiling_.streams), tiling_.stages);
    const auto copiers_of = [&](Operands operands) {
      std::deque<TileCopier> copiers;
      for (const auto& [factor, tile] : operands) copiers.emplace_back(b_, terms_, factor, tile);
      return copiers;
    };
    const std::array copiers{copiers_of(tiling_.kept), copiers_of(tiling_.streams)};
    const auto copy_kept = [&](const Task& task) {
      Copy(kept, copiers[0],
           [&](size_t) { return TileOrigin{task.batch, task.first_query, Int32(b_, 0)}; });
    };
    const auto copy_streams = [&](const Task& task) {
      walk_.ForTilesAfter(task, task.begin - 1, [&](Value tile) {
        Copy(streams, copiers[1],
             [&](size_t i) { return OriginOf(tiling_.streams[i].factor, task, tile); });
      });
    };
    using enum TaskQueue::Role;
    const auto write = [&](int writer) {
      writer == 0 ? walk_.ForEachTask(queue, kFirstWriter, copy_streams)
                  : walk_.ForEachTask(queue, kOtherWriter, copy_kept);
    };
    roles.Run(b_, write, [&](Value warp) {
      walk_.ForEachTask(queue, kReader, [&](const Task& task) {
        Strip strip = Begin(task, warp);
        strip.kept = kept.AwaitNext();
        walk_.ForTilesAfter(task, task.begin - 1, [&](Value tile) {
          AddTile(strip, tile, streams.AwaitNext());
          streams.Release();
        });
        kept.Release();
        Finish(strip, placer.end());
      });
    });
  }

  Terms& terms_;
  PlanBuilder& plan_;
  KernelBuilder b_;
  const Chain& chain_;
  const Product& shape_;
  const ChainTiling& tiling_;
  const int columns_;  // Of a tile.
  const bool is_ragged_;
  const ScoreMask mask_;
  const TileWalk walk_;
  const SharedBytes shared_;
  std::vector<TermId> weights_;  // With lanes for a thread's two columns of a fragment.
  std::vector<TermId> unmasked_;
  std::vector<TermId> column_loads_;
  std::vector<std::optional<TermId>> caps_;  // By first product.
  std::deque<ResultWriter> writers_;
};

}  // namespace

int ChainTiling::SharedSize() const {
  const int tiles = kept_stages * BytesOf(kept) + stages * BytesOf(streams);
  const int staging = warps() * ResultWriter::kWarpBytes;
  if (!has_engine) return std::max(tiles, staging);
  return tiles + staging + (kept_stages + stages) * Ring::kBarrierBytes + TaskQueue::kSharedBytes;
}

void LaunchChain(Launcher& launcher, const Chain& chain, const ChainTiling& tiling) {
  ChainKernel(launcher, chain, tiling).Launch();
}

}  // namespace kiln::cuda
