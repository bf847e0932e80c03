// Scatters of whole slices. Each slice of the result is written once, from its base and updates.

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "kiln/codegen/generate/host/loops.h"
#include "kiln/codegen/generate/indexing/digit_counts.h"
#include "kiln/codegen/generate/indexing/inversion.h"

namespace kiln {
namespace {

using ir::MemoryId;
using ir::Value;
using ir::Variable;

// On a GPU, a list of destinations up to this long is not inverted: each warp searches it.
constexpr int kLongestSearchedList = 256;
constexpr int kBlockWarps = 4;
// The rare long sum must not take the registers that would keep more short ones in flight.
constexpr int kResidentBlocks = 7;
constexpr int kGroupBits = 4;
constexpr int kGroupRuns = 1 << kGroupBits;

// The terms of a scatter with lanes along `inner`, and how much of a slice is in registers at once.
struct Tiling {
  Tiling(const Scatter& scatter, int lanes, int vectors)
      : lanes(lanes),
        base(scatter.At(scatter.base, scatter.AcrossLines(scatter.extent, lanes))),
        update(scatter.At(scatter.update, scatter.AcrossLines(scatter.length, lanes))),
        results(scatter.ResultsAt(scatter.AcrossLines(scatter.extent, lanes))) {
    constexpr int kLargestUnrolledCost = 60;
    // What is the same along the last axis is worked out once for all the vectors.
    const bool is_cheap =
        scatter.terms.Cost(scatter.kernel.Roots(), AxisBit(scatter.stage().shape.size() - 2)) <=
        kLargestUnrolledCost;
    this->vectors = is_cheap ? vectors : 1;
  }

  int lanes;
  int vectors;
  int batch = 4;  // Updates whose loads are in flight together.
  TermId base;
  TermId update;
  Results results;
};

// Some vectors of one slice, as they take their updates.
class SliceTile {
 public:
  // Gives one value for each vector, for each of some positions in a list of things to combine.
  using Reader = std::function<std::vector<Tuple>(std::span<const Value>)>;

  // Starts from the base of `slice`, or with none from the identity.
  SliceTile(const Scatter& scatter, const Tiling& tiling, std::vector<Scope> columns, Value slice)
      : scatter_(scatter),
        tiling_(tiling),
        b_(columns[0].builder()),
        columns_(std::move(columns)),
        slice_(slice) {
    const Tuple initial =
        slice ? Read(tiling.base, {&slice, 1})[0] : Tuple(columns_.size(), Identity());
    for (const Value value : initial) totals_.push_back(b_.Var(value));
  }

  // The term in each vector, at each position along the axis.
  std::vector<Tuple> Read(TermId term, std::span<const Value> positions) const {
    std::vector<Tuple> rows;
    for (const Value position : positions) {
      Tuple& row = rows.emplace_back();
      for (const Scope& column : columns_) {
        row.push_back(Splat(At(column, position)(term), tiling_.lanes));
      }
    }
    return rows;
  }

  // Takes `count` updates, which `update_at` finds.
  void Apply(Value count, const std::function<Value(Value)>& update_at) const {
    Combine(count, [&](std::span<const Value> steps) {
      return Read(tiling_.update, Map({steps.begin(), steps.end()}, update_at));
    });
  }

  void Combine(Value count, const Reader& read) const {
    const auto one = [&](Value step) { Add(totals_, read({&step, 1})[0]); };
    if (scatter_.kind == ScatterKind::kAssign) {
      return b_.If(count > 0, [&] { one(count - 1); });
    }
    // Subtotals of about sqrt(count) batches keep a long sum's error within that of a short one.
    const Value whole = count & -tiling_.batch;
    const Value run = tiling_.batch << (Unary(ir::Opcode::kClz, count) / -2 + 16);
    b_.For(0, whole, run, [&](Value first) {
      std::vector<Variable> subtotals(totals_.size());
      for (Variable& subtotal : subtotals) subtotal = b_.Var(Identity());
      b_.For(first, Min(first + run, whole), tiling_.batch,
             [&](Value step) { Add(subtotals, ReadBatch(step, read)); });
      Add(totals_, ValuesOf(subtotals));
    });
    b_.For(whole, count, 1, one);
  }

  void Prefetch(Value update) const {
    for (const TermId id : scatter_.terms.Find({&tiling_.update, 1}, TermKind::kLoad)) {
      const Term& load = scatter_.terms[id];
      for (const Scope& column : columns_) At(column, update).Prefetch(load.id, load.index, 0);
    }
  }

  void Finish(const std::function<void(Scope&, std::span<const PendingStore>)>& write) const {
    for (size_t i = 0; i < columns_.size(); ++i) {
      Scope scope = At(columns_[i], slice_);
      write(scope, tiling_.results.Evaluate(scope, std::array{totals_[i].Get()}));
    }
  }

  // CUDA: the block's first warp takes the totals of the others. All of them must reach this.
  void CombineWarps(int warps) const {
    const int lanes = tiling_.lanes;
    const int vectors = std::ssize(totals_);
    const MemoryId shared = b_.Shared(scatter_.dtype, int64_t{warps} * vectors * kWarpSize * lanes);
    const ir::Access access{.alignment = lanes * SizeOf(scatter_.dtype)};
    const auto at = [&](Value warp, int vector) {
      return ((warp * vectors + vector) * kWarpSize + b_.LaneOfWarp()) * lanes;
    };
    for (int i = 0; i < vectors; ++i) {
      b_.Store(shared, at(WarpInBlock(b_), i), totals_[i].Get(), access);
    }
    b_.Barrier();
    b_.If(Eq(WarpInBlock(b_), 0), [&] {
      b_.For(1, warps, 1, [&](Value warp) {
        Tuple theirs(vectors);
        for (int i = 0; i < vectors; ++i) theirs[i] = b_.Load(shared, at(warp, i), lanes, access);
        Add(totals_, theirs);
      });
    });
  }

  void StoreAt(const Store& store, Value position) const {
    for (size_t i = 0; i < columns_.size(); ++i) {
      At(columns_[i], position).Write(std::array{PendingStore{store, totals_[i].Get()}});
    }
  }

 private:
  static Scope At(const Scope& column, Value position) {
    Scope scope = column.Nested();
    scope.Bind(kColumnSlot, position);
    return scope;
  }

  static Tuple ValuesOf(std::span<const Variable> variables) {
    Tuple values;
    for (const Variable& variable : variables) values.push_back(variable.Get());
    return values;
  }

  Value Identity() const { return scatter_.Identity(b_, {scatter_.dtype, tiling_.lanes}); }

  void Add(std::span<const Variable> totals, const Tuple& values) const {
    for (size_t i = 0; i < totals.size(); ++i) {
      totals[i].Set(scatter_.Combine(totals[i].Get(), values[i]));
    }
  }

  Tuple ReadBatch(Value first, const Reader& read) const {
    std::vector<Value> steps(tiling_.batch);
    for (int i = 0; i < tiling_.batch; ++i) steps[i] = first + i;
    const std::vector<Tuple> rows = read(steps);
    Tuple sum = rows[0];
    for (const Tuple& row : std::span(rows).subspan(1)) {
      for (size_t i = 0; i < sum.size(); ++i) sum[i] = scatter_.Combine(sum[i], row[i]);
    }
    return sum;
  }

  const Scatter& scatter_;
  const Tiling& tiling_;
  KernelBuilder& b_;
  std::vector<Scope> columns_;
  Value slice_;
  std::vector<Variable> totals_;
};

// A slice's entries in the inversion.
struct Entries {
  Entries(KernelBuilder& b, const Scatter& scatter, const Inversion& inverse, Value outer,
          Value slice)
      : order(b.Bind(inverse.order)), list_start(inverse.ListOf(outer) * b.Int(scatter.length)) {
    const Value at = inverse.StartAt(b, outer, slice);
    first = b.Load(b.Bind(inverse.starts), at);
    last = b.Load(b.Bind(inverse.starts), at + 1);
  }

  Value UpdateAt(Value entry) const {
    return entry.builder().Load(order, list_start + Wide(entry));
  }

  MemoryId order;
  Value list_start;
  Value first;
  Value last;
};

// A task takes a stretch of one slice.
void ScatterOnHost(const Scatter& scatter, const Extent& slices) {
  constexpr int kVectors = 4;
  constexpr int64_t kTaskChunks = 128;
  constexpr int kEntriesAhead = 3;
  PlanBuilder& plan = scatter.plan;
  const int lanes = plan.target().vector_bytes() / std::max(SizeOf(scatter.dtype), 4);
  const Tiling tiling(scatter, lanes,
                      IsBelow(scatter.inner, int64_t{kVectors} * lanes) ? 1 : kVectors);
  const Inversion inverse = Invert(scatter, plan.LessEqual(1, slices));
  const Streaming streaming(scatter.launcher, scatter.kernel);
  const Extent chunks = plan.CeilDiv(scatter.inner, lanes);
  const Extent parts = plan.CeilDiv(chunks, kTaskChunks);
  const Extent tiled =
      tiling.vectors == 1 ? 0 : plan.FloorDiv(scatter.inner, lanes * kVectors) * kVectors;

  const auto body = [&](KernelBuilder& b, Value task) {
    const Value row = task / b.Int(parts);
    const Value outer = scatter.outer == 1 ? Zero(b, kI64) : row / b.Int(scatter.extent);
    const Value slice = row - outer * b.Int(scatter.extent);
    const Entries entries(b, scatter, inverse, outer, slice);
    const auto write_tile = [&](std::vector<Scope> columns) {
      const SliceTile tile(scatter, tiling, std::move(columns), slice);
      tile.Apply(entries.last - entries.first, [&](Value step) {
        const Value entry = entries.first + step;
        if (streaming.IsWorthPrefetching()) {
          tile.Prefetch(
              entries.UpdateAt(Min(entry + kEntriesAhead, b.Int(scatter.length - 1, kI32))));
        }
        return entries.UpdateAt(entry);
      });
      tile.Finish([&](Scope& scope, auto stores) { streaming.Write(scope, stores); });
    };
    Scope scope(b, scatter.terms, lanes);
    scope.Bind(kRowSlot, outer);
    const Value first = task % b.Int(parts) * kTaskChunks;
    const Value last = Min(first + kTaskChunks, b.Int(chunks));
    if (tiled != 0) {
      b.For(first, Min(last, b.Int(tiled)), kVectors, [&](Value chunk) {
        std::vector<Scope> columns(kVectors, scope.Nested());
        for (int i = 0; i < kVectors; ++i) columns[i].BindChunk(chunk, i);
        write_tile(std::move(columns));
      });
    }
    if (tiled == chunks) return;
    ForChunks(scope, scatter.inner, Max(first, b.Int(tiled)), last,
              [&](Scope& column, Value) { write_tile({column.Nested()}); });
  };
  const Extent work = scatter.lines() * (scatter.extent + scatter.length) * SizeOf(scatter.dtype);
  scatter.LaunchTasks("scatter of slices", slices * parts, work, body,
                      [&](KernelBuilder& b) { streaming.Finish(b); });
}

Tiling CudaTiling(const Scatter& scatter) {
  int lanes = 16 / std::max(SizeOf(scatter.dtype), 4);
  int vectors = 4;
  while (vectors > 1 && IsBelow(scatter.inner, kWarpSize * lanes * vectors)) vectors /= 2;
  // A thin slice is spread over the warp. So is an odd one, which has no aligned vectors.
  while (lanes > 1 && (IsBelow(scatter.inner, kWarpSize * lanes / 2 + 1) ||
                       (scatter.inner.IsConstant() && scatter.inner.constant() % lanes != 0))) {
    lanes /= 2;
  }
  Tiling tiling(scatter, lanes, vectors);
  // An update that takes some computing also takes registers.
  constexpr int kPlainCost = 12;
  const int most = scatter.terms.Cost({&tiling.update, 1}) > kPlainCost ? 4 : 16;
  tiling.batch = std::min(most / tiling.vectors, 8);
  return tiling;
}

// For a slice too thin or odd for that. A thread takes several vectors if they are narrow, since
// each waits for a chain of three loads.
Tiling FlatTiling(const Scatter& scatter) {
  const int widest = 16 / std::max(SizeOf(scatter.dtype), 4);
  const int lanes = static_cast<int>(std::gcd<int64_t>(scatter.inner.KnownFactor(), widest));
  const int64_t chunks = scatter.plan.Usual(scatter.inner).value_or(INT32_MAX) / lanes;
  return {scatter, lanes, static_cast<int>(std::clamp<int64_t>(chunks / 4, 1, widest / lanes))};
}

// The vectors that a thread has of one slice, or of one run of updates.
struct Share {
  Value outer;
  Value position;
  std::vector<Scope> columns;
};

// Gives each slice just the threads that it needs, so that a warp runs on from one into the next.
void LaunchThreads(const Scatter& scatter, const char* name, const Tiling& tiling,
                   const Extent& wanted,
                   const std::function<void(KernelBuilder&, const Share&)>& body) {
  constexpr int kThreads = 256;
  const int step = tiling.lanes * tiling.vectors;
  const Extent team = scatter.plan.CeilDiv(scatter.inner, step);
  const Extent threads = scatter.outer * scatter.extent * team;
  const auto emit = [&](KernelBuilder& b) {
    const Scope any(b, scatter.terms, tiling.lanes);
    const DType dtype = any.CounterType(threads);
    const Value number = Convert(b.Block(), dtype) * kThreads + Convert(b.Thread(), dtype);
    b.If(number < b.Int(threads, dtype), [&] {
      const Value row = b.Divide(number, team);
      const Value outer = scatter.outer == 1 ? Zero(b, dtype) : b.Divide(row, scatter.extent);
      Share share{outer, Convert(row - outer * b.Int(scatter.extent, dtype), kI32)};
      for (int i = 0; i < tiling.vectors; ++i) {
        Scope& column = share.columns.emplace_back(any);
        column.Bind(kRowSlot, outer);
        const bool is_whole = (scatter.inner - team * (tiling.lanes * (i + 1))).IsNonNegative() ||
                              scatter.inner.KnownFactor() % step == 0;
        column.BindChunk(number + (i - row) * b.Int(team, dtype), 0,
                         is_whole ? std::nullopt : std::optional(scatter.inner));
      }
      body(b, share);
    });
  };
  scatter.LaunchBlocks(name, scatter.plan.CeilDiv(threads, kThreads) * wanted, kThreads, emit);
}

// The numbers [first, last), as whole aligned blocks of 2^bits and the loose ones around them.
struct Blocks {
  Blocks(Value first, Value last, Value bits)
      : first(first),
        bits(bits),
        first_whole((first + (1 << bits) - 1) >> bits),
        wholes(Max((last >> bits) - first_whole, 0)),
        loose(last - first - (wholes << bits)) {}

  Value Loose(Value step) const {
    const Value number = first + step;
    return Select(number < first_whole << bits, number, number + (wholes << bits));
  }

  Value first;
  Value bits;
  Value first_whole;
  Value wholes;
  Value loose;
};

// A warp takes a tile of one slice. So that a slice with most of the updates does not leave the GPU
// waiting for a few warps, an earlier launch combines each whole run of the sorted updates that has
// one destination, and each whole group of such runs. A group's total takes its first run's place.
class CudaSlices {
 public:
  CudaSlices(const Scatter& scatter, const Extent& slices)
      : scatter_(scatter),
        plan_(scatter.plan),
        tiling_(CudaTiling(scatter)),
        tiles_(plan_.CeilDiv(scatter.inner, kWarpSize * tiling_.lanes * tiling_.vectors)),
        is_long_(plan_.LessEqual(kLongestSearchedList + 1, scatter.length)),
        inverse_(Invert(scatter, is_long_ * plan_.LessEqual(1, slices))),
        // Longer lists have longer runs, which balances the two launches.
        run_(32 + 96 * plan_.LessEqual(1 << 18, scatter.length) +
             384 * plan_.LessEqual(1 << 22, scatter.length)),
        runs_(scatter.kind == ScatterKind::kAssign
                  ? 0
                  : plan_.FloorDiv(scatter.length, run_) * is_long_ * plan_.LessEqual(1, slices)),
        partials_(plan_.AddTemporary(scatter.dtype, scatter.lines() * runs_)) {}

  void AddLaunches() const {
    Launch("scatter of slices, by search", scatter_.extent, 1 - is_long_, &CudaSlices::Search);
    Launch("combine runs of updates", plan_.CeilDiv(runs_, kGroupRuns), 1,
           &CudaSlices::CombineGroup, /*shares_tile=*/true);
    if (tiling_.vectors > 1) {
      return Launch("scatter of slices", scatter_.extent, is_long_, &CudaSlices::GatherTile);
    }
    const Tiling flat = FlatTiling(scatter_);
    LaunchThreads(scatter_, "scatter of thin slices", flat, is_long_,
                  [&](KernelBuilder& b, const Share& share) { Gather(b, flat, share); });
  }

 private:
  Index PartialAt(const Tiling& tiling) const {
    const AxisView::Place place = scatter_.AcrossLines(runs_, tiling.lanes);
    return (place.outer * runs_ + place.position) * scatter_.inner + place.inner;
  }

  // Each tile of `count` positions gets a warp, or a block whose warps share it.
  void Launch(const char* name, const Extent& count, const Extent& wanted,
              void (CudaSlices::*body)(KernelBuilder&, const Share&) const,
              bool shares_tile = false) const {
    const Extent warps = scatter_.outer * count * tiles_;
    const auto emit = [&](KernelBuilder& b) {
      const Scope any(b, scatter_.terms, tiling_.lanes);
      const DType dtype = any.CounterType(warps);
      Value number = Convert(b.Block(), dtype);
      if (!shares_tile) number = number * kBlockWarps + Convert(WarpInBlock(b), dtype);
      b.If(number < b.Int(warps, dtype), [&] {
        const Value row = b.Divide(number, tiles_);
        const Value outer = scatter_.outer == 1 ? Zero(b, dtype) : row / b.Int(count, dtype);
        const Value chunk = (number - row * b.Int(tiles_, dtype)) * (kWarpSize * tiling_.vectors) +
                            Convert(b.LaneOfWarp(), dtype);
        const bool is_ragged =
            scatter_.inner.KnownFactor() % (kWarpSize * tiling_.lanes * tiling_.vectors) != 0;
        Share warp{outer, Convert(row - outer * b.Int(count, dtype), kI32)};
        for (int i = 0; i < tiling_.vectors; ++i) {
          Scope& column = warp.columns.emplace_back(any);
          column.Bind(kRowSlot, outer);
          column.BindChunk(chunk, int64_t{i} * kWarpSize,
                           is_ragged ? std::optional(scatter_.inner) : std::nullopt);
        }
        (this->*body)(b, warp);
      });
    };
    scatter_.LaunchBlocks(name, plan_.CeilDiv(warps, shares_tile ? 1 : kBlockWarps) * wanted,
                          (shares_tile ? kGroupRuns : kBlockWarps) * kWarpSize, emit,
                          shares_tile || tiling_.vectors == 1 ? 0 : kResidentBlocks);
  }

  static void Write(Scope& scope, std::span<const PendingStore> stores) { scope.Write(stores); }

  // The warp lists its slice's updates for itself, so one launch does everything.
  void Search(KernelBuilder& b, const Share& warp) const {
    constexpr int kBatch = 4;
    const MemoryId found = b.Shared(kI32, int64_t{kBlockWarps} * kLongestSearchedList);
    const Value own = WarpInBlock(b) * kLongestSearchedList;
    const Value length = b.Int(scatter_.length, kI32);
    const Variable count = b.Var(Zero(b, kI32));
    b.For(0, length, kWarpSize * kBatch, [&](Value first) {
      const auto update = [&](int i) { return first + b.LaneOfWarp() + i * kWarpSize; };
      std::vector<Value> updates(kBatch);
      for (int i = 0; i < kBatch; ++i) updates[i] = Min(update(i), length - 1);
      const std::vector<Tuple> destinations =
          EvaluateAlong(b, scatter_.terms, {&inverse_.destination, 1}, warp.outer, updates);
      for (int i = 0; i < kBatch; ++i) {
        const Value is_ours = (update(i) < length) & Eq(destinations[i][0], Wide(warp.position));
        const Value ours = Ballot(is_ours);
        b.Store(found, own + count.Get() + CountLanesBefore(ours), update(i), {.mask = is_ours});
        count.Set(count.Get() + CountLanes(ours));
      }
    });
    b.Assembly("bar.warp.sync -1;");
    const SliceTile tile(scatter_, tiling_, warp.columns, warp.position);
    tile.Apply(count.Get(), [&](Value step) { return b.Load(found, own + step); });
    tile.Finish(Write);
  }

  void CombineGroup(KernelBuilder& b, const Share& warp) const {
    const Value run = b.Int(run_, kI32);
    const Value runs = b.Int(runs_, kI32);
    const auto start_of = [&](Value number) {
      return inverse_.ListOf(warp.outer) * b.Int(scatter_.length) + Wide(Min(number, runs) * run);
    };
    const auto has_one_destination = [&](Value first, int count) {
      const MemoryId sorted = b.Bind(inverse_.sorted);
      const Value destination = b.Load(sorted, start_of(Min(first, runs - 1)));
      return Eq(destination, b.Load(sorted, start_of(first + count) - 1)) &
             (first + count <= runs) & (destination < b.Int(scatter_.extent, kI32));
    };
    const Value own = warp.position * kGroupRuns + WarpInBlock(b);
    const Value is_whole_group = has_one_destination(warp.position * kGroupRuns, kGroupRuns);
    b.If(has_one_destination(own, 1), [&] {
      const SliceTile tile(scatter_, tiling_, warp.columns, {});
      const Value first = start_of(own);
      tile.Apply(run,
                 [&](Value step) { return b.Load(b.Bind(inverse_.order), first + Wide(step)); });
      b.If(is_whole_group, [&] { tile.CombineWarps(kGroupRuns); });
      b.If(~is_whole_group | Eq(WarpInBlock(b), 0),
           [&] { tile.StoreAt({partials_, PartialAt(tiling_)}, own); });
    });
  }

  void GatherTile(KernelBuilder& b, const Share& warp) const { Gather(b, tiling_, warp); }

  void Gather(KernelBuilder& b, const Tiling& tiling, const Share& share) const {
    const Entries entries(b, scatter_, inverse_, share.outer, share.position);
    const SliceTile tile(scatter_, tiling, share.columns, share.position);
    if (runs_ == 0) {
      tile.Apply(entries.last - entries.first,
                 [&](Value step) { return entries.UpdateAt(entries.first + step); });
      return tile.Finish(Write);
    }
    const Blocks runs(entries.first, entries.last, b.Int(plan_.CeilLog2(run_), kI32));
    tile.Apply(runs.loose, [&](Value step) { return entries.UpdateAt(runs.Loose(step)); });
    b.If(runs.wholes > 0, [&] {
      const Blocks groups(runs.first_whole, runs.first_whole + runs.wholes,
                          b.Int(kGroupBits, kI32));
      const auto run_at = [&](Value step) {
        return Select(step < groups.loose, groups.Loose(step),
                      (groups.first_whole + step - groups.loose) << kGroupBits);
      };
      const TermId partial = scatter_.terms.Load(partials_, scatter_.dtype, PartialAt(tiling));
      tile.Combine(groups.loose + groups.wholes, [&](std::span<const Value> steps) {
        return tile.Read(partial, Map({steps.begin(), steps.end()}, run_at));
      });
    });
    tile.Finish(Write);
  }

  const Scatter& scatter_;
  PlanBuilder& plan_;
  Tiling tiling_;
  Extent tiles_;  // In a slice.
  Extent is_long_;
  Inversion inverse_;
  Extent run_;   // Updates in a run.
  Extent runs_;  // In a list.
  BufferId partials_;
};

}  // namespace

void ScatterLinesOnCuda(const Scatter& scatter) {
  scatter.RequireShort(scatter.extent);
  const Inversion inverse =
      Invert(scatter, scatter.plan.LessEqual(1, scatter.lines() * scatter.extent));
  const Tiling tiling(scatter, 1, 1);
  LaunchThreads(scatter, "scatter of lines", tiling, 1, [&](KernelBuilder& b, const Share& share) {
    const Entries entries(b, scatter, inverse, share.outer, share.position);
    const SliceTile tile(scatter, tiling, share.columns, share.position);
    tile.Apply(entries.last - entries.first,
               [&](Value step) { return entries.UpdateAt(entries.first + step); });
    tile.Finish([](Scope& scope, auto stores) { scope.Write(stores); });
  });
}

void ScatterSlices(const Scatter& scatter) {
  scatter.RequireShort(scatter.extent);
  const Extent slices = scatter.outer * scatter.extent;
  if (scatter.plan.target().is_cuda()) {
    CudaSlices(scatter, slices).AddLaunches();
  } else {
    ScatterOnHost(scatter, slices);
  }
}

}  // namespace kiln
