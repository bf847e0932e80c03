#include "kiln/codegen/product/cuda/fragment_writer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <utility>

#include "kiln/base/format.h"
#include "kiln/codegen/generate/sweep_state.h"
#include "kiln/codegen/product/cuda/run_sums.h"

namespace kiln::cuda {
namespace {

constexpr int kSlabColumns = kPanelBytes / 2;
constexpr int kChunkLanes = kChunkBytes / 2;
constexpr int kPairColumns = 2 * kFragmentColumns;
constexpr int kMostHeldRegisters = 192;

std::vector<TermId> StoredValues(const Epilogue& epilogue) {
  std::vector<TermId> values;
  for (const Stage& map : epilogue.maps) {
    for (size_t i = 0; i < map.stores.size(); ++i) {
      if (map.stores[i].needed) values.push_back(map.values[i]);
    }
  }
  return values;
}

}  // namespace

std::optional<EpilogueMatrices> EpilogueMatrices::Of(Terms& terms, PlanBuilder& plan,
                                                     const Result& result) {
  // The code appears once for each of a thread's sums, and a slab's results wait in registers.
  constexpr int kLargestCost = 128;
  constexpr size_t kMostMatrices = 4;
  const auto as_matrix = [&](TermId load) -> std::optional<Factor> {
    const Factor matrix{load, terms[load].dtype, result.rows, result.columns};
    const bool fits =
        IsNarrow(matrix.dtype) && SizeOf(matrix.dtype) == 2 && ChunkOffset(terms, plan, matrix);
    return fits ? std::optional(matrix) : std::nullopt;
  };
  std::vector<TermId> values = StoredValues(result.epilogue);
  EpilogueMatrices matrices;
  for (const Stage& stage : result.epilogue.maps) {
    if (stage.kind != Stage::Kind::kFold) continue;
    matrices.folds.push_back(stage);
    values.push_back(stage.values[0]);
  }
  matrices.cost = terms.Cost(values, AxisBit(result.columns.slot));
  for (const Store& store : NeededStores(result.epilogue)) {
    const auto matrix =
        as_matrix(terms.Load(store.buffer, plan.ElementType(store.buffer), store.offset));
    if (!matrix) return std::nullopt;
    matrices.stores.push_back(*matrix);
  }
  for (const TermId load : terms.Find(values, TermKind::kLoad)) {
    if ((terms.AxesOf(load) & AxisBit(result.rows.slot)) == 0) continue;
    if (const auto matrix = as_matrix(load)) matrices.loads.push_back(*matrix);
  }
  if (result.columns.extent.KnownFactor() % kChunkLanes != 0 || matrices.cost > kLargestCost ||
      !terms.Find(values, TermKind::kCheck).empty() ||
      std::max(matrices.loads.size(), matrices.stores.size()) > kMostMatrices) {
    return std::nullopt;
  }
  return matrices;
}

FragmentWriter::FragmentWriter(KernelBuilder& b, Terms& terms, const Result& result,
                               EpilogueMatrices matrices, const Layout& layout,
                               bool has_grouped_rows)
    : b_(b), terms_(terms), result_(result), matrices_(std::move(matrices)), layout_(layout) {
  for (int strip = 0; strip < layout.strips; ++strip) {
    for (int first = 0; first < layout.columns; first += kSlabColumns) {
      slabs_.push_back({strip, first, std::min(layout.columns - first, kSlabColumns)});
    }
  }
  for (const Factor& store : matrices_.stores) {
    std::optional<TileCopier>& copier = copiers_.emplace_back();
    // A box cannot end where a group does.
    if (has_grouped_rows || layout.columns < kSlabColumns || !AsStrided(terms, store)) continue;
    copier.emplace(b, terms, store, store.Shape(kStripRows, kSlabColumns));
  }
  Rewriter to_pairs = Vectorizer(terms, b.plan(), result, 2);
  for (const Factor& load : matrices_.loads) loads_.push_back(to_pairs(load.value));
  for (const TermId value : StoredValues(result.epilogue)) values_.push_back(to_pairs(value));
  for (const Stage& fold : matrices_.folds) summed_.push_back(to_pairs(fold.values[0]));
}

Corner FragmentWriter::CornerOf(const Place& place, const Slab& slab) {
  Corner corner = place.corner;
  corner.row = corner.row + slab.strip * kGroupRows;
  corner.column = corner.column + slab.first;
  return corner;
}

Tile FragmentWriter::Buffer(const Place& place, const Slab& slab, const Factor& matrix,
                            int number) {
  return {matrix.Shape(kStripRows, slab.columns), place.shared,
          place.staging + number * kSlabBytes};
}

void FragmentWriter::Fetch(const Place& place, const Slab& slab) const {
  if (matrices_.loads.empty()) return;
  const Corner at = CornerOf(place, slab);
  MeetWarp(b_);
  for (int i = 0; i < std::ssize(matrices_.loads); ++i) {
    const Factor& load = matrices_.loads[i];
    TileFiller(terms_, b_.plan(), load, kWarpSize, /*may_overhang=*/true)
        .Fill(b_, Buffer(place, slab, load, i), {at.batch, at.row, at.column}, {});
  }
}

std::vector<std::vector<Value>> FragmentWriter::Evaluate(const Place& place, size_t number,
                                                         const Sums& sums) const {
  const Slab& slab = slabs_[number];
  const Corner at = CornerOf(place, slab);
  Scope matrix(b_, terms_, 2);
  matrix.Bind(kBatchSlot, at.batch);
  std::vector<TermId> roots = values_;
  roots.insert(roots.end(), summed_.begin(), summed_.end());
  FragmentScopes scopes(matrix, result_, sums, at, roots, slab.columns / kFragmentColumns,
                        [&](Scope& scope, int fragment) {
                          scope.BindChunk((place.corner.column + sums.own_column()) / 2,
                                          (slab.first + fragment * kFragmentColumns) / 2,
                                          result_.columns.extent);
                        });
  for (const int down : {0, 8}) scopes.Row(down);
  if (!loads_.empty()) {
    b_.Assembly("cp.async.wait_all;");
    MeetWarp(b_);
  }

  std::map<int, std::vector<Value>> fragments;
  const auto load_fragments = [&](int first) -> const std::vector<Value>& {
    std::vector<Value>& loaded = fragments[first];
    for (int i = std::ssize(loaded); i < std::ssize(loads_); ++i) {
      loaded.push_back(LoadFragments(Buffer(place, slab, matrices_.loads[i], i), first));
    }
    return loaded;
  };
  // The next slab is asked for as soon as registers can hold the rest of this one.
  const int slab_registers = kSlabBytes / kWarpSize / 4;
  const int live_sums = 4 * std::ssize(sums.variables()) * (slabs_.size() - number) / slabs_.size();
  const bool fetches_early = live_sums + slab_registers * std::ssize(loads_) <= kMostHeldRegisters;
  const auto fetch_next = [&] {
    for (int first = 0; first < slab.columns; first += kPairColumns) load_fragments(first);
    if (number + 1 < slabs_.size()) Fetch(place, slabs_[number + 1]);
  };
  if (fetches_early) fetch_next();

  std::vector<std::vector<Value>> results(values_.size());
  for (int first = 0; first < slab.columns; first += kPairColumns) {
    const std::vector<Value>& loaded = load_fragments(first);
    std::vector<std::array<Value, 4>> pairs(values_.size());
    std::vector<std::array<Value, 4>> summands(summed_.size());
    for (int pair = 0; pair < 4; ++pair) {
      const int half = pair % 2;
      const int fragment = first / kFragmentColumns + pair / 2;
      Scope scope = scopes.At(8 * half, fragment);
      for (size_t i = 0; i < loads_.size(); ++i)
        scope.Define(loads_[i], Lanes(loaded[i], 2 * pair, 2));
      const auto define = [&](BufferId name, int start) {
        const Value four =
            sums.at(slab.strip, (start + slab.first) / kFragmentColumns + fragment).Get();
        scope.DefineResult(name, Convert(Lanes(four, 2 * half, 2), result_.dtype));
      };
      if (sums.columns() > layout_.columns) define(result_.epilogue.partner, layout_.columns);
      define(result_.epilogue.result, 0);
      for (size_t i = 0; i < values_.size(); ++i)
        pairs[i][pair] = Bitcast(Splat(scope(values_[i]), 2), kU32);
      for (size_t i = 0; i < summed_.size(); ++i) summands[i][pair] = Splat(scope(summed_[i]), 2);
    }
    Corner run = at;
    run.column = run.column + first;
    for (size_t i = 0; i < summed_.size(); ++i)
      WriteRunSums(b_, terms_, result_, matrices_.folds[i], run, summands[i]);
    for (size_t i = 0; i < values_.size(); ++i) results[i].push_back(ir::Concat(pairs[i]));
  }
  if (!fetches_early) fetch_next();
  return results;
}

void FragmentWriter::AwaitStores(int pending) const {
  if (uses_engine()) {
    b_.Assembly(Format("cp.async.bulk.wait_group.read {};", pending));
  }
  MeetWarp(b_);
}

void FragmentWriter::StoreByThreads(const Corner& corner, const Slab& slab, const Factor& matrix,
                                    const Tile& buffer) const {
  const TermId offset = terms_.ValueOf(*ChunkOffset(terms_, b_.plan(), matrix));
  const int across = std::bit_ceil<unsigned>(slab.columns / kChunkLanes);
  const Value row = b_.LaneOfWarp() / across;
  const Value chunk = b_.LaneOfWarp() % across;
  const Value column = chunk * kChunkLanes;
  Scope columns(b_, terms_, 1);
  columns.Bind(kBatchSlot, corner.batch);
  columns.Bind(kChunkSlot, corner.column / kChunkLanes + chunk, slab.first / kChunkLanes);
  columns.Restrict(corner.column + column < b_.Int(result_.columns.extent, kI32) - slab.first);
  if (across * kChunkLanes > slab.columns) columns.Restrict(column < slab.columns);
  for (int plus = 0; plus < kStripRows; plus += kWarpSize / across) {
    const int down = slab.strip * kGroupRows + plus;
    Scope scope = columns.Nested();
    scope.Bind(result_.rows.slot, corner.row + row, down);
    scope.Restrict(corner.EndOfRows(b_, result_) - (corner.row + row) > down);
    const Value lanes =
        buffer.shared.Load(buffer.Offset(row, column, plus), matrix.dtype, kChunkLanes);
    b_.Store(b_.Bind(terms_[matrix.value].id), scope(offset), lanes,
             {.mask = scope.Mask(), .alignment = kChunkBytes});
  }
}

// Every slab closes a group of the engine's stores, even an empty one, so that they can be counted.
void FragmentWriter::Send(const Place& place, const Slab& slab, size_t store,
                          const Tile& buffer) const {
  const std::optional<TileCopier>& copier = copiers_[store];
  if (copier && slab.columns == kSlabColumns) {
    const Corner at = CornerOf(place, slab);
    b_.Assembly("fence.proxy.async.shared::cta;");
    MeetWarp(b_);
    InOneThread(b_, [&] { copier->Store(buffer, copier->MatrixOf(at.batch), at.row, at.column); });
  } else {
    MeetWarp(b_);
    StoreByThreads(place.corner, slab, matrices_.stores[store], buffer);
  }
  if (uses_engine()) b_.Assembly("cp.async.bulk.commit_group;");
}

void FragmentWriter::Write(const Place& place, const Sums& sums) const {
  const int loads = std::ssize(loads_);
  const int ring = layout_.slabs - loads;
  int sent = 0;
  for (size_t number = 0; number < slabs_.size(); ++number) {
    const Slab& slab = slabs_[number];
    const std::vector<std::vector<Value>> results = Evaluate(place, number, sums);
    for (size_t store = 0; store < results.size(); ++store, ++sent) {
      if (sent == 0 || sent >= ring) AwaitStores(sent == 0 ? 0 : ring - 1);
      const Tile buffer = Buffer(place, slab, matrices_.stores[store], loads + sent % ring);
      for (int i = 0; i < std::ssize(results[store]); ++i)
        StoreFragments(buffer, i * kPairColumns, results[store][i]);
      Send(place, slab, store, buffer);
    }
  }
}

}  // namespace kiln::cuda
