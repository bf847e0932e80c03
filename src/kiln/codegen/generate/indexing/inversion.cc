#include "kiln/codegen/generate/indexing/inversion.h"

#include <array>

#include "kiln/codegen/generate/indexing/digit_counts.h"

namespace kiln {
namespace {

using ir::MemoryId;
using ir::Value;
using ir::Variable;

constexpr int kTileBits = 10;
constexpr int kTile = 1 << kTileBits;
constexpr int kSearchThreads = 128;

std::vector<Value> Destinations(KernelBuilder& b, const Scatter& scatter, const Inversion& inverse,
                                Value list, std::span<const Value> updates) {
  std::vector<Value> destinations;
  for (const auto& each :
       EvaluateAlong(b, scatter.terms, {&inverse.destination, 1}, list, updates)) {
    destinations.push_back(Convert(each[0], kI32));
  }
  return destinations;
}

// A counting sort. Going backwards leaves each counter at its slice's start.
void InvertInOneTask(KernelBuilder& b, const Scatter& scatter, const Inversion& inverse,
                     Value list) {
  const MemoryId starts = b.Bind(inverse.starts);
  const MemoryId slots = b.ThreadScratch(kI32, scatter.length);
  const Value length = b.Int(scatter.length);
  const Value first = list * b.Int(scatter.extent + 1);
  const Value last = first + b.Int(scatter.extent + 1);
  const auto step = [&](Value destination, int by) {
    const Value count = b.Load(starts, first + Wide(destination)) + by;
    b.Store(starts, first + Wide(destination), count);
    return count;
  };
  b.For(first, last, 1, [&](Value i) { b.Store(starts, i, Zero(b, kI32)); });
  b.For(0, length, 1, [&](Value update) {
    const Value destination = Destinations(b, scatter, inverse, list, {&update, 1})[0];
    b.Store(slots, update, destination);
    step(destination, 1);
  });
  const Variable end = b.Var(Zero(b, kI32));
  b.For(first, last, 1, [&](Value i) {
    end.Set(end.Get() + b.Load(starts, i));
    b.Store(starts, i, end.Get());
  });
  b.For(0, length, 1, [&](Value done) {
    const Value update = length - 1 - done;
    const Value rank = step(b.Load(slots, update), -1);
    b.Store(b.Bind(inverse.order), list * length + Wide(rank), Convert(update, kI32));
  });
}

Value KeyOf(Value slice, Value spread) {
  const Value turn = Convert(Convert(slice, kU32) / Convert(spread, kU32), kI32);
  return (slice - turn * spread) * kDigits + turn;
}

// Two short launches for a list of moderate length. The first orders each tile of the list by the
// high bits of the keys. In the second, a block owns a range of kDigits keys, and ranks the few
// updates that each tile has for them.
class TileInversion {
 public:
  TileInversion(const Scatter& scatter, const Inversion& inverse)
      : scatter_(scatter),
        inverse_(inverse),
        plan_(scatter.plan),
        tiles_(plan_.CeilDiv(scatter.length, kTile)),
        ranges_(plan_.CeilDiv(scatter.extent + 1, kDigits)),
        // The last digit stays unused, so that it marks where the one before ends.
        shift_(kDigitBits + plan_.CeilLog2(plan_.CeilDiv(ranges_, kDigits - 1))) {}

  // 0 or 1. A range's block visits every tile, and each of its own updates. Past a few rounds of
  // either, a sort is quicker.
  Extent Suits() const {
    const int multiprocessors = plan_.target().gpu().multiprocessors;
    const Extent waves = plan_.CeilDiv(inverse_.lists * ranges_, 2 * multiprocessors);
    const Extent rounds = plan_.CeilDiv(tiles_, plan_.Min(ranges_, kWarps));
    return plan_.LessEqual(waves * rounds, 8) *
           plan_.LessEqual(scatter_.extent, INT32_MAX >> kTileBits);
  }

  const Extent& ranges() const { return ranges_; }

  void AddLaunches(const Extent& lists) {
    entries_ = plan_.AddTemporary(kI32, lists * tiles_ * kTile);
    firsts_ = plan_.AddTemporary(kI32, lists * tiles_ * kDigits);
    scatter_.LaunchBlocks("order tiles of the indices", lists * tiles_, kTile,
                          [&](KernelBuilder& b) { OrderTile(b); });
    scatter_.LaunchBlocks("invert the indices", lists * ranges_, kTile,
                          [&](KernelBuilder& b) { RankRange(b); });
  }

 private:
  static constexpr int kWarps = kTile / kWarpSize;

  // An entry holds a key above the update's place in its tile.
  void OrderTile(KernelBuilder& b) const {
    const DigitCounts counts(b, kTile);
    const Value length = b.Int(scatter_.length, kI32);
    const Value update = b.Block() % b.Int(tiles_, kI32) * kTile + b.Thread();
    const Value destination = Destinations(b, scatter_, inverse_, b.Block() / b.Int(tiles_, kI32),
                                           std::array{Min(update, length - 1)})[0];
    counts.Clear();
    const Value key = KeyOf(destination, b.Int(ranges_, kI32));
    const Value digit = Select(update < length, key >> b.Int(shift_, kI32), kDigits - 1);
    const Value rank = counts.Take(digit);
    const Value first = counts.Accumulate();
    b.Store(b.Bind(firsts_), b.Block() * kDigits + b.Thread(), first,
            {.mask = b.Thread() < kDigits});
    b.Store(b.Bind(entries_), b.Block() * kTile + counts.Get(digit) + rank,
            key << kTileBits | b.Thread());
  }

  void RankRange(KernelBuilder& b) const {
    const DigitCounts counts(b, kTile);
    const Value list = b.Block() / b.Int(ranges_, kI32);
    const Value ranges = b.Int(ranges_, kI32);
    const Value range = b.Block() % ranges;
    const Value lowest = range * kDigits;
    const Value tiles = b.Int(tiles_, kI32);
    const Value share = b.Int(plan_.CeilDiv(tiles_, kWarps), kI32);
    const Variable below = b.Var(Zero(b, kI32));  // Updates that go before the range.
    // A lane with no entry gets a digit past the range.
    const auto for_entries = [&](const std::function<void(Value digit, Value update)>& body) {
      const Value own = WarpInBlock(b) * share;
      b.For(own, Min(own + share, tiles), 1, [&](Value tile) {
        const Value number = list * tiles + tile;
        const Value at = number * kDigits + (lowest >> b.Int(shift_, kI32));
        const Value first = b.Load(b.Bind(firsts_), at);
        const Value last = b.Load(b.Bind(firsts_), at + 1);
        below.Set(below.Get() + Select(Eq(b.LaneOfWarp(), 0), first, 0));
        b.For(first, last, kWarpSize, [&](Value done) {
          const Value place = done + b.LaneOfWarp();
          const Value entry = b.Load(b.Bind(entries_), number * kTile + Min(place, last - 1));
          body(Select(place < last, (entry >> kTileBits) - lowest, kDigits),
               tile * kTile + (entry & (kTile - 1)));
        });
      });
    };
    const auto is_ours = [](Value digit) { return Convert(digit, kU32) < kDigits; };

    counts.Clear();
    for_entries([&](Value digit, Value) {
      below.Set(below.Get() + Convert(digit < 0, kI32));
      b.If(is_ours(digit), [&] { counts.Increment(digit); });
    });
    const Value before = SumEarlier(below.Get(), kTile).total[0];
    const Value start = before + counts.Accumulate();
    const Value is_end = Eq(range + 1, ranges) & Eq(b.Thread(), kDigits);
    b.Store(b.Bind(inverse_.starts), Wide(list) * b.Int(inverse_.keys) + Wide(lowest + b.Thread()),
            Select(is_end, b.Int(scatter_.length, kI32), start),
            {.mask = (b.Thread() < kDigits) | is_end});
    for_entries([&](Value digit, Value update) {
      const Value rank = before + counts.Take(digit & (kDigits - 1), is_ours(digit));
      const Value at = Wide(list) * b.Int(scatter_.length) + Wide(rank);
      b.Store(b.Bind(inverse_.order), at, update, {.mask = is_ours(digit)});
      b.Store(b.Bind(inverse_.sorted), at, digit * ranges + range, {.mask = is_ours(digit)});
    });
  }

  const Scatter& scatter_;
  const Inversion& inverse_;
  PlanBuilder& plan_;
  Extent tiles_;   // In a list.
  Extent ranges_;  // Of kDigits keys.
  Extent shift_;   // Leaves a key's high bits, which are a digit.
  BufferId entries_ = 0;
  BufferId firsts_ = 0;  // For each tile and digit, where its entries begin.
};

// A thread finds where one slice starts, by bisection.
void FindStarts(KernelBuilder& b, const Scatter& scatter, const Inversion& inverse) {
  const Value entry = Wide(b.Block()) * kSearchThreads + Wide(b.Thread());
  const Value entries = b.Int(scatter.extent + 1);
  b.If(entry < entries * b.Int(inverse.lists), [&] {
    const Value list = inverse.ListOf(entry / entries);
    const Value slice = Convert(entry - list * entries, kI32);
    const Variable low = b.Var(Zero(b, kI32));
    const Variable high = b.Var(b.Int(scatter.length, kI32));
    b.Loop([&] {
      b.BreakIf(Eq(low.Get(), high.Get()));
      const Value middle = low.Get() + ((high.Get() - low.Get()) >> 1);
      const Value is_before =
          b.Load(b.Bind(inverse.sorted), list * b.Int(scatter.length) + Wide(middle)) < slice;
      low.Set(Select(is_before, middle + 1, low.Get()));
      high.Set(Select(is_before, high.Get(), middle));
    });
    b.Store(b.Bind(inverse.starts), list * b.Int(inverse.keys) + Wide(slice), low.Get());
  });
}

void InvertBySorting(const Scatter& scatter, const Inversion& inverse, const Extent& lists) {
  PlanBuilder& plan = scatter.plan;
  Sorting sorting{.lines = lists,
                  .length = scatter.length,
                  .passes = plan.CeilDiv(plan.CeilLog2(scatter.extent + 1), kDigitBits)};
  sorting.read = [&](KernelBuilder& b, Value list, std::span<const Value> updates) {
    return Map(Destinations(b, scatter, inverse, list, updates),
               [](Value destination) { return Convert(destination, kU32); });
  };
  sorting.write = [&](KernelBuilder& b, Value list, Value rank, Value key, Value update) {
    const Value at = Wide(list) * b.Int(scatter.length) + Wide(rank);
    b.Store(b.Bind(inverse.order), at, update);
    b.Store(b.Bind(inverse.sorted), at, Convert(key, kI32));
  };
  sorting.is_mostly_long = !scatter.length.IsConstant();
  SortOnCuda(scatter, sorting);
  scatter.LaunchBlocks("find each slice's updates",
                       plan.CeilDiv(lists * (scatter.extent + 1), kSearchThreads), kSearchThreads,
                       [&](KernelBuilder& b) { FindStarts(b, scatter, inverse); });
}

void InvertOnCuda(const Scatter& scatter, Inversion& inverse, const Extent& lists) {
  TileInversion tiles(scatter, inverse);
  inverse.spread = scatter.plan.Max(tiles.ranges() * tiles.Suits(), 1);
  tiles.AddLaunches(lists * tiles.Suits());
  InvertBySorting(scatter, inverse, lists * (1 - tiles.Suits()));
}

}  // namespace

Value Inversion::StartAt(KernelBuilder& b, Value outer, Value slice) const {
  const Value key = spread == 1 ? slice : KeyOf(Convert(slice, kI32), b.Int(spread, kI32));
  return ListOf(outer) * b.Int(keys) + Wide(key);
}

Inversion Invert(const Scatter& scatter, const Extent& wanted) {
  PlanBuilder& plan = scatter.plan;
  Terms& terms = scatter.terms;
  const Extent lists = scatter.VariesAlongOuter(scatter.destination) ? scatter.outer : 1;
  const Extent inverted = lists * wanted;
  const AxisView::Place place{terms.Axis(kRowSlot, lists), terms.Axis(kColumnSlot, scatter.length)};
  const Extent keys = scatter.extent + 1 + (plan.target().is_cuda() ? kDigits : 0);
  Inversion inverse{.lists = lists,
                    .destination = scatter.At(scatter.destination, place),
                    .order = plan.AddTemporary(kI32, inverted * scatter.length),
                    .starts = plan.AddTemporary(kI32, inverted * keys),
                    .sorted = plan.AddTemporary(kI32, inverted * scatter.length),
                    .keys = keys};
  if (plan.target().is_cuda()) {
    InvertOnCuda(scatter, inverse, inverted);
  } else {
    scatter.LaunchTasks(
        "invert the indices", inverted, lists * (scatter.length + scatter.extent) * 16,
        [&](KernelBuilder& b, Value list) { InvertInOneTask(b, scatter, inverse, list); });
  }
  return inverse;
}

}  // namespace kiln
