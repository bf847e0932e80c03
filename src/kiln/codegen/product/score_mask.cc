#include "kiln/codegen/product/score_mask.h"

#include <algorithm>

#include "kiln/codegen/product/mask_finder.h"
#include "kiln/codegen/product/position_conditions.h"
#include "kiln/codegen/schedule_kernel.h"

namespace kiln {
namespace {

using ir::Value;

// Evaluates a condition from SufficientFor() over a tile, by interval arithmetic.
class Intervals {
 public:
  Intervals(Scope& scope, Span queries, const Extent& query_count, Span keys,
            const Extent& key_count)
      : scope_(scope),
        b_(scope.builder()),
        terms_(scope.terms()),
        dtype_(queries.begin.dtype()),
        queries_(Within(queries, query_count)),
        keys_(Within(keys, key_count)),
        key_count_(b_.Int(key_count, dtype_)) {}

  Value HoldsThroughout(TermId condition) {
    if (IsUniform(terms_, condition)) return scope_(condition);
    const Term& term = terms_[condition];
    if (term.kind == TermKind::kHolds) return Bound(term.index, /*highest=*/false) >= 0;
    const Value a = HoldsThroughout(term.operands[0]);
    const Value b = HoldsThroughout(term.operands[1]);
    return term.op == Op::kBitAnd ? a & b : a | b;
  }

  // The keys outside which the condition holds for all the queries. If there are none, the span
  // may be inverted.
  Span KeysWithout(TermId condition) {
    const Term& term = terms_[condition];
    const Value zero = b_.Int(0, dtype_);
    if (!IsUniform(terms_, condition) && term.kind == TermKind::kApply) {
      const Span a = KeysWithout(term.operands[0]);
      const Span b = KeysWithout(term.operands[1]);
      if (term.op == Op::kBitAnd) return {Min(a.begin, b.begin), Max(a.end, b.end)};
      return {Max(a.begin, b.begin), Min(a.end, b.end)};
    }
    Index rest = term.index;
    const auto key = std::ranges::find_if(rest.addends, [&](const Index::Addend& addend) {
      const Term& atom = terms_[addend.atom];
      return atom.kind == TermKind::kAxis && atom.id == kNSlot && addend.weight.IsConstant();
    });
    if (key == rest.addends.end()) {
      const Value holds = HoldsThroughout(condition);
      return {Select(holds, key_count_, zero), Select(holds, zero, key_count_)};
    }
    const int64_t weight = key->weight.constant();
    rest.addends.erase(key);
    const Value lowest = Bound(rest, /*highest=*/false);
    const auto count = [&](Value distance) {
      const Value keys = (Max(distance, 0) + (std::abs(weight) - 1)) / std::abs(weight);
      return Convert(Min(keys, Convert(key_count_, keys.dtype())), dtype_);
    };
    return weight > 0 ? Span{zero, count(-lowest)} : Span{count(lowest + 1), key_count_};
  }

 private:
  struct Ends {
    Value lowest;
    Value highest;
  };

  Ends Within(Span span, const Extent& extent) const {
    const Value last = Min(span.end, b_.Int(extent, span.end.dtype())) - 1;
    return {Min(span.begin, last), last};
  }

  Value Bound(const Index& index, bool highest) {
    const std::optional<Range> range = terms_.RangeOf(index);
    const DType dtype = range && scope_.CounterType(range->lowest) == kI32
                            ? scope_.CounterType(range->highest)
                            : kI64;
    Value sum = b_.Int(index.constant, dtype);
    for (const auto& [atom, weight] : index.addends) {
      const Value end = AtomBound(atom, highest == weight.IsNonNegative());
      sum = sum + Convert(end, dtype) * b_.Int(weight, dtype);
    }
    return sum;
  }

  Value AtomBound(TermId id, bool highest) {
    if (IsUniform(terms_, id)) return scope_(id);
    const Term& atom = terms_[id];
    if (atom.kind == TermKind::kQuotient) {
      return Convert(Bound(atom.index, highest), kI64) / Max(b_.Int(atom.extent), 1);
    }
    const Ends& ends = atom.id == kMSlot ? queries_ : keys_;
    return highest ? ends.highest : ends.lowest;
  }

  Scope& scope_;
  KernelBuilder& b_;
  const Terms& terms_;
  DType dtype_;
  Ends queries_;
  Ends keys_;
  Value key_count_;
};

// A table's entry has these bits.
constexpr int64_t kSomeLive = 1;
constexpr int64_t kSomeHidden = 2;

// How many neighbouring matrices share a mask, as the heads of one sequence do.
Extent SharersOf(Terms& terms, TermId mask, const Extent& batch) {
  if ((terms.AxesOf(mask) & AxisBit(kBatchSlot)) == 0) return batch;
  for (const TermId id : terms.Find({&mask, 1}, TermKind::kQuotient)) {
    const Extent& group = terms[id].extent;
    const std::optional<Extent> groups = DivideExactly(batch, group);
    if (terms.AxesOf(id) != AxisBit(kBatchSlot) || !groups) continue;
    const Index matrix = terms.Axis(kBatchSlot, *groups) * group + terms.Axis(kPartSlot, group);
    const TermId split = Rewriter(terms, {.axes = {{kBatchSlot, matrix}}})(mask);
    if ((terms.AxesOf(split) & AxisBit(kPartSlot)) == 0) return group;
  }
  return 1;
}

// Whether the term sees positions only through blocks that are made of whole tiles.
bool IsSameInTile(Terms& terms, TermId term, const ScoreMask::Tile& tile) {
  bool is_same = true;
  terms.Walk({&term, 1}, [&](TermId id) {
    const Term& part = terms[id];
    if (IsUniform(terms, id)) return false;
    is_same = is_same && part.kind != TermKind::kAxis;
    if (part.kind != TermKind::kQuotient || part.index.addends.size() != 1) return true;
    const Term& atom = terms[part.index.addends[0].atom];
    return atom.kind != TermKind::kAxis || part.index != Index::Atom(part.index.addends[0].atom) ||
           part.extent.KnownFactor() % (atom.id == kMSlot ? tile.queries : tile.keys) != 0;
  });
  return is_same;
}

// A condition that is the same all over a tile, and implies that `predicate` has this value.
TermId SufficientInTile(Terms& terms, TermId predicate, bool value, const ScoreMask::Tile& tile,
                        int depth = 8) {
  if (IsSameInTile(terms, predicate, tile)) return value ? predicate : terms.Not(predicate);
  const Term term = terms[predicate];
  if (depth == 0 || term.kind != TermKind::kApply || terms[term.operands[0]].dtype != kBool) {
    return Terms::kFalse;
  }
  const auto part = [&](int i, bool wanted) {
    return SufficientInTile(terms, term.operands[i], wanted, tile, depth - 1);
  };
  if (term.op == Op::kBitNot) return part(0, !value);
  if (term.op != Op::kBitAnd && term.op != Op::kBitOr) return Terms::kFalse;
  const TermId a = part(0, value);
  const TermId b = part(1, value);
  return (term.op == Op::kBitAnd) == value ? terms.And(a, b) : terms.Or(a, b);
}

}  // namespace

ScoreMask::ScoreMask(Launcher& launcher, const Attention& attention, const Tile& tile)
    : shape_(attention.scores), tile_(tile), unmasked_(attention.score) {
  // A fault must be found even under the mask.
  const std::array roots{attention.score, attention.weight};
  if (!launcher.terms.Find(roots, TermKind::kCheck).empty()) return;
  const auto [hidden, rest] = FindMask(launcher.terms, attention.score);
  unmasked_ = rest;
  Hide(launcher, hidden);
}

ScoreMask::ScoreMask(Launcher& launcher, const Chain& chain, const Tile& tile)
    : shape_(chain.firsts[0]), tile_(tile) {
  TermId hidden = Terms::kTrue;
  for (const Chain::Second& second : chain.seconds) {
    hidden = launcher.terms.And(hidden, FindZeros(launcher.terms, second.weight));
  }
  Hide(launcher, hidden);
}

void ScoreMask::Hide(Launcher& launcher, TermId hidden) {
  Terms& terms = launcher.terms;
  live_ = terms.Not(hidden);
  surely_live_ = SufficientFor(terms, hidden, false);
  surely_masked_ = SufficientFor(terms, hidden, true);
  // With few tiles to skip, or few queries in them, the table's launch costs more than it saves.
  const PlanBuilder& plan = launcher.plan;
  if (!IsPositional(terms, hidden) && !plan.IsUsuallyBelow(shape_.n, int64_t{3} * tile_.keys) &&
      !plan.IsUsuallyBelow(shape_.m, tile_.queries)) {
    FillTable(launcher);
  }
}

// For a mask whose own table of blocks says which are empty and which are full.
std::optional<TermId> ScoreMask::EntryFromBlocks(Terms& terms, const Point& corner) const {
  const TermId is_empty = SufficientInTile(terms, live_, false, tile_);
  const TermId is_full = SufficientInTile(terms, live_, true, tile_);
  if (is_empty == Terms::kFalse || is_full == Terms::kFalse) return std::nullopt;
  const auto bits = [&](int64_t value) { return terms.Constant(kI32, value); };
  return Rewriter(terms,
                  {.axes = {{kBatchSlot, corner[0]}, {kMSlot, corner[1]}, {kNSlot, corner[2]}}})(
      terms.Select(is_empty, bits(kSomeHidden),
                   terms.Select(is_full, bits(kSomeLive), bits(kSomeLive | kSomeHidden))));
}

// What one of a tile's scores adds to its entry.
TermId ScoreMask::EntryOfScore(Terms& terms, const Point& corner, const Index& number) const {
  // Neighbouring elements follow the mask's own order in memory.
  const std::vector<TermId> loads = terms.Find({&live_, 1}, TermKind::kLoad);
  const bool is_turned = std::ranges::any_of(loads, [&](TermId load) {
    return StrideAlong(terms, terms[load].index, kMSlot) == 1 &&
           (terms.AxesOf(load) & AxisBit(kNSlot)) != 0;
  });
  const Point within = terms.Digits(
      number, is_turned ? Shape{tile_.keys, tile_.queries} : Shape{tile_.queries, tile_.keys});
  const Index query = corner[1] + within[is_turned ? 1 : 0];
  const Index key = corner[2] + within[is_turned ? 0 : 1];
  const TermId exists = terms.And(terms.Less(query, shape_.m), terms.Less(key, shape_.n));
  const TermId is_live = Rewriter(
      terms,
      {.axes = {{kBatchSlot, corner[0]}, {kMSlot, query}, {kNSlot, key}}, .guard = exists})(live_);
  const auto bits = [&](int64_t value) { return terms.Constant(kI32, value); };
  return terms.Select(exists, terms.Select(is_live, bits(kSomeLive), bits(kSomeHidden)), bits(0));
}

void ScoreMask::FillTable(Launcher& launcher) {
  Terms& terms = launcher.terms;
  PlanBuilder& plan = launcher.plan;
  const Extent sharers = SharersOf(terms, live_, shape_.batch);
  const Shape tiles = {DivideExactly(shape_.batch, sharers).value_or(1),
                       plan.CeilDiv(shape_.m, tile_.queries), plan.CeilDiv(shape_.n, tile_.keys)};
  const BufferId table = plan.AddTemporary(kI32, ElementCount(tiles));
  const Index entry = terms.Axis(kRowSlot, ElementCount(tiles));
  Point corner = terms.Digits(entry, tiles);
  corner = {corner[0] * sharers, corner[1] * tile_.queries, corner[2] * tile_.keys};
  FusedKernel kernel;
  std::ranges::remove_copy(tiles, std::back_inserter(kernel.row_shape), Extent(1));
  if (const std::optional<TermId> known = EntryFromBlocks(terms, corner)) {
    kernel.row_stages = {
        {.shape = {ElementCount(tiles), 1}, .values = {*known}, .stores = {{table, entry}}}};
  } else {
    const Extent area = int64_t{tile_.queries} * tile_.keys;
    const Stage fold{.kind = Stage::Kind::kFold,
                     .shape = {ElementCount(tiles), area},
                     .folded = AxisBit(kColumnSlot),
                     .values = {EntryOfScore(terms, corner, terms.Axis(kColumnSlot, area))},
                     .totals = {{table, entry}},
                     .monoid = Monoid::kOr};
    kernel.sweeps = {{.length = area, .stages = {fold}}};
  }
  launcher.read_buffers.insert(table);
  ScheduleKernel(launcher, kernel);
  launcher.Flush();
  const Point place = {terms.FloorDiv(terms.Axis(kBatchSlot, shape_.batch), sharers),
                       terms.Axis(kMSlot, tiles[1]), terms.Axis(kNSlot, tiles[2])};
  entry_ = terms.Load(table, kI32, Dot(place, DenseStrides(tiles)));
  // Each entry that a kernel passes over is a load that it waits for.
  constexpr int64_t kFewestTilesToBound = 16;
  if (plan.target().is_cuda() && !plan.IsUsuallyBelow(tiles[2], kFewestTilesToBound)) {
    FindEnds(launcher, table, tiles, place);
  }
}

void ScoreMask::FindEnds(Launcher& launcher, BufferId table, const Shape& tiles,
                         const Point& place) {
  Terms& terms = launcher.terms;
  const Extent rows = tiles[0] * tiles[1];
  const Index row = terms.Axis(kRowSlot, rows);
  const Index tile = terms.Axis(kColumnSlot, tiles[2]);
  const auto number = [&](const Index& x) { return terms.Cast(terms.ValueOf(x), kI32); };
  const TermId is_empty = terms.Apply(
      Op::kEqual, {terms.Apply(Op::kBitAnd, {terms.Load(table, kI32, row * tiles[2] + tile),
                                             number(Extent(kSomeLive))}),
                   number(Extent(0))});
  FusedKernel kernel{.sweeps = {{.length = tiles[2]}}};
  if (rows != 1) kernel.row_shape = {rows};
  for (const auto& [end, otherwise] :
       {std::pair(tile * -1, Index(tiles[2] * -1)), {tile + 1, Extent(0)}}) {
    const BufferId ends = launcher.plan.AddTemporary(kI32, rows);
    launcher.read_buffers.insert(ends);
    kernel.sweeps[0].stages.push_back(
        {.kind = Stage::Kind::kFold,
         .shape = {rows, tiles[2]},
         .folded = AxisBit(kColumnSlot),
         .values = {terms.Select(is_empty, number(otherwise), number(end))},
         .totals = {{ends, row}},
         .monoid = Monoid::kMax});
    ends_.push_back(terms.Load(ends, kI32, place[0] * tiles[1] + place[1]));
  }
  ScheduleKernel(launcher, kernel);
  launcher.Flush();
}

Value ScoreMask::Has(Scope& scope, Span queries, Span keys, int64_t bit) const {
  KernelBuilder& b = scope.builder();
  const auto tile_of = [&](Value position, const Extent& extent, int size) {
    return Max(Min(position, b.Int(extent - 1, position.dtype())), 0) / size;
  };
  Scope at = scope.Nested();
  at.Bind(kMSlot, tile_of(queries.begin, shape_.m, tile_.queries));
  at.Bind(kNSlot, tile_of(keys.begin, shape_.n, tile_.keys));
  at.Restrict(b.Int(shape_.n) > 0);
  return Ne(at(*entry_) & bit, 0);
}

Span ScoreMask::Keys(Scope& scope, Span queries) const {
  KernelBuilder& b = scope.builder();
  const Span all{b.Int(0, queries.begin.dtype()), b.Int(shape_.n, queries.begin.dtype())};
  Span keys = Intervals(scope, queries, shape_.m, all, shape_.n).KeysWithout(surely_masked_);
  if (!ends_.empty()) {
    Scope at = scope.Nested();
    at.Bind(kMSlot, queries.begin / tile_.queries);
    at.Restrict(b.Int(shape_.n) > 0);
    const auto end = [&](int i) { return Convert(at(ends_[i]), all.end.dtype()) * tile_.keys; };
    keys = {Max(keys.begin, -end(0)), Max(Min(keys.end, end(1)), 0)};
  }
  return {Min(keys.begin, keys.end), keys.end};
}

Value ScoreMask::IsWhole(Scope& scope, Span queries, Span keys) const {
  if (entry_) return ~Has(scope, queries, keys, kSomeHidden);
  return Intervals(scope, queries, shape_.m, keys, shape_.n).HoldsThroughout(surely_live_);
}

Value ScoreMask::IsEmpty(Scope& scope, Span queries, Span keys) const {
  if (entry_) return ~Has(scope, queries, keys, kSomeLive);
  return Intervals(scope, queries, shape_.m, keys, shape_.n).HoldsThroughout(surely_masked_);
}

}  // namespace kiln
