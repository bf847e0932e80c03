#include "kiln/codegen/product/cuda/results.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <utility>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/sweep_state.h"

namespace kiln::cuda {
namespace {

constexpr int kSlabRowBytes = ResultWriter::kWarpBytes / kStripRows;

std::vector<Stage> Vectorized(std::vector<Stage> maps, Rewriter& vectorize) {
  for (Stage& map : maps) map.Rewrite(vectorize);
  return maps;
}

// Spreads over the banks both the pairs that a fragment writes and the 32 bytes that a thread
// reads.
Value SlabOffset(Value row, Value byte) {
  return row * kSlabRowBytes + (byte ^ ((row & 3) * 32) ^ ((byte >> 7) * kChunkBytes));
}

}  // namespace

Rewriter Vectorizer(Terms& terms, PlanBuilder& plan, const Result& result, int lanes) {
  const auto& [slot, extent] = result.columns;
  return {terms, {.axes = {{slot, Chunked(terms, plan, extent, lanes)}}}};
}

int StoreLanes(Terms& terms, PlanBuilder& plan, const Result& result, int most) {
  int lanes = std::gcd<int64_t>(result.columns.extent.KnownFactor(), most);
  for (const Stage& map : result.epilogue.maps) {
    for (const Store& store : map.stores) {
      for (; store.needed && lanes > 1; lanes /= 2) {
        const auto walk = WalkOfLanes(terms, Vectorizer(terms, plan, result, lanes)(store.offset));
        if (walk && walk->stride == 1 && walk->start.KnownFactor() % lanes == 0 &&
            lanes * SizeOf(plan.ElementType(store.buffer)) <= kChunkBytes) {
          break;
        }
      }
    }
  }
  return lanes;
}

std::vector<Store> NeededStores(const Epilogue& epilogue) {
  std::vector<Store> stores;
  for (const Stage& map : epilogue.maps) {
    std::ranges::copy_if(map.stores, std::back_inserter(stores), &Store::needed);
  }
  return stores;
}

bool IsRounded(const PlanBuilder& plan, const Epilogue& epilogue) {
  return std::ranges::all_of(NeededStores(epilogue), [&](const Store& store) {
    return IsNarrow(plan.ElementType(store.buffer));
  });
}

FragmentScopes::FragmentScopes(const Scope& outer, const Result& result, const Sums& sums,
                               const Corner& corner, std::span<const TermId> roots, int fragments,
                               const std::function<void(Scope&, int)>& bind_columns)
    : outer_(outer),
      slot_(result.rows.slot),
      row_(corner.row + sums.own_row()),
      end_(corner.EndOfRows(outer.builder(), result)),
      loads_(outer.terms().Find(roots, TermKind::kLoad)) {
  for (int fragment = 0; fragment < fragments; ++fragment) {
    bind_columns(columns_.emplace_back(outer.Nested()), fragment);
    columns_.back().Preload(loads_);
  }
}

void FragmentScopes::BindRow(Scope& scope, int down) const {
  scope.Bind(slot_, row_, down);
  scope.Restrict(row_ + down < end_);
}

const Scope& FragmentScopes::Row(int down) {
  const auto [entry, is_new] = rows_.try_emplace(down, outer_.Nested());
  if (is_new) {
    BindRow(entry->second, down);
    entry->second.Preload(loads_);
  }
  return entry->second;
}

Scope FragmentScopes::At(int down, int fragment) {
  const Scope& row = Row(down);
  Scope scope = columns_[fragment].Nested();
  BindRow(scope, down);
  for (const TermId load : loads_) {
    if (const auto value = row.Find(load); value && !scope.Find(load)) scope.Define(load, *value);
  }
  return scope;
}

ResultWriter::ResultWriter(Terms& terms, PlanBuilder& plan, Result result, DType sum_type,
                           int warp_columns)
    : terms_(terms), result_(std::move(result)), warp_columns_(warp_columns) {
  slab_columns_ = std::gcd(warp_columns, kSlabRowBytes / SizeOf(sum_type));
  lanes_ = StoreLanes(terms, plan, result_, std::min(32 / SizeOf(sum_type), slab_columns_ / 2));
  slab_columns_ = std::min(slab_columns_, 32 * lanes_);
  Rewriter vectorize = Vectorizer(terms, plan, result_, lanes_);
  maps_ = Vectorized(result_.epilogue.maps, vectorize);
}

void ResultWriter::WriteSlab(KernelBuilder& b, const Corner& corner,
                             const std::function<void()>& stage,
                             const std::function<Value(Value, Value)>& read) const {
  const std::vector<TermId> roots = RootsOf(maps_);
  const int across = slab_columns_ / lanes_;
  const int down = 32 / across;
  const Value row = b.LaneOfWarp() / across;
  const Value chunk = b.LaneOfWarp() % across;
  Scope columns(b, terms_, lanes_);
  columns.Bind(kBatchSlot, corner.batch);
  columns.Bind(kPartSlot, corner.part);
  columns.BindChunk(corner.column / lanes_ + chunk, 0, result_.columns.extent);
  columns.Preload(roots);
  std::deque<Scope> visits;
  for (int plus = 0; plus < kStripRows; plus += down) {
    Scope& visit = visits.emplace_back(columns.Nested());
    visit.Bind(result_.rows.slot, corner.row + row, plus);
    visit.Restrict(corner.row + row + plus < corner.EndOfRows(b, result_));
    visit.Preload(roots);
  }
  stage();
  MeetWarp(b);
  for (int i = 0; i < std::ssize(visits); ++i) {
    visits[i].DefineResult(result_.epilogue.result,
                           Convert(read(row + i * down, chunk * lanes_), result_.dtype));
  }
  MeetWarp(b);
  for (Scope& visit : visits) visit.Write(EvaluateMaps(visit, maps_));
}

void ResultWriter::Write(KernelBuilder& b, const Sums& sums, const Corner& corner,
                         const SharedBytes& shared, Value staging) const {
  const int size = SizeOf(sums.dtype());
  const int across = warp_columns_ / slab_columns_;
  const int fragments = slab_columns_ / kFragmentColumns;
  const auto stage = [&](int slab) {
    const Value first = staging + SlabOffset(sums.own_row(), sums.own_column() * size);
    for (int i = 0; i < fragments; ++i) {
      const Value four = sums.at(slab / across, slab % across * fragments + i).Get();
      const Value offset = first ^ SlabOffset(Int32(b, 0), Int32(b, i * kFragmentColumns * size));
      for (const int half : {0, 1}) {
        shared.Store(offset + half * 8 * kSlabRowBytes, Lanes(four, 2 * half, 2));
      }
    }
  };
  const auto read = [&](Value row, Value column) {
    const int lanes = std::min(lanes_, kChunkBytes / size);
    std::vector<Value> parts;
    for (int i = 0; i < lanes_; i += lanes) {
      const Value offset = staging + SlabOffset(row, (column + i) * size);
      parts.push_back(shared.Load(offset, sums.dtype(), lanes));
    }
    return Concat(parts);
  };
  const int slabs = sums.strips() * across;
  b.For(0, slabs, 1, [&](Value slab) {
    Corner at = corner;
    at.row = at.row + slab / across * kStripRows;
    at.column = at.column + slab % across * slab_columns_;
    const auto stage_this = [&] {
      for (int i = 0; i < slabs; ++i) b.If(Eq(slab, i), [&] { stage(i); });
    };
    b.If(
        (at.row < corner.EndOfRows(b, result_)) & (at.column < b.Int(result_.columns.extent, kI32)),
        [&] { WriteSlab(b, at, stage_this, read); });
  });
}

Partials::Partials(Terms& terms, PlanBuilder& plan, Result result, DType sum_type,
                   const Extent& parts)
    : terms_(terms), plan_(plan), result_(std::move(result)), partial_(result_), parts_(parts) {
  const Shape shape{parts, result_.batch, result_.rows.extent, result_.columns.extent};
  const Point point{terms.Axis(kPartSlot, parts), terms.Axis(kBatchSlot, shape[1]),
                    terms.Axis(result_.rows.slot, shape[2]),
                    terms.Axis(result_.columns.slot, shape[3])};
  const Store store{plan.AddTemporary(sum_type, ElementCount(shape)),
                    Dot(point, DenseStrides(shape))};
  partial_.dtype = sum_type;
  partial_.epilogue.result = store.buffer;
  partial_.epilogue.maps = {
      {.values = {terms.Result(store.buffer, sum_type, store.offset)}, .stores = {store}}};
}

void Partials::Combine(const Combiner& combine) const {
  constexpr int kThreads = 128;
  constexpr int64_t kFewElements = 1 << 16;
  const Extent& length = result_.columns.extent;
  const bool is_small = Nominal(result_.batch * result_.rows.extent * length) <= kFewElements;
  const int lanes = StoreLanes(terms_, plan_, result_, is_small ? 1 : 4);
  Rewriter vectorize = Vectorizer(terms_, plan_, result_, lanes);
  const Store& store = partial_.epilogue.maps[0].stores[0];
  const TermId part = vectorize(terms_.Load(store.buffer, partial_.dtype, store.offset));
  const Extent chunks = plan_.CeilDiv(length, lanes);
  const Extent count = result_.batch * result_.rows.extent * chunks;

  KernelBuilder b(plan_);
  Scope scope(b, terms_, lanes);
  const DType dtype = scope.CounterType(count);
  const Value position = Convert(b.Block(), dtype) * kThreads + Convert(b.Thread(), dtype);
  b.If(position < b.Int(count, dtype), [&] {
    const Value line = position / Max(b.Int(chunks, dtype), 1);
    const Value rows = Max(b.Int(result_.rows.extent, dtype), 1);
    scope.Bind(kBatchSlot, line / rows);
    scope.Bind(result_.rows.slot, line % rows);
    scope.BindChunk(position - line * b.Int(chunks, dtype));
    scope.DefineResult(result_.epilogue.result, Convert(combine(scope, part), result_.dtype));
    scope.Write(EvaluateMaps(scope, Vectorized(result_.epilogue.maps, vectorize)));
  });
  plan_.AddLaunch(b, {.schedule = "the parts of a product, combined",
                      .tasks = plan_.CeilDiv(count, kThreads),
                      .block = {kThreads},
                      .nodes = result_.epilogue.nodes});
}

Value Partials::Fold(Scope& scope, FoldKind kind, DType dtype,
                     const std::function<Value(Scope&)>& term) const {
  KernelBuilder& b = scope.builder();
  const ir::Variable total = b.Var(FoldIdentity(b, kind, {dtype, scope.lanes()}));
  const auto add = [&](Value part) {
    Scope inner = scope.Nested();
    inner.Bind(kPartSlot, part);
    total.Set(FoldCombine(kind, total.Get(), Splat(term(inner), scope.lanes())));
  };
  b.For(0, b.Int(parts_, kI32), 1, add, /*unroll=*/16);
  return total.Get();
}

}  // namespace kiln::cuda
