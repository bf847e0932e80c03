#include <algorithm>
#include <bit>

#include "kiln/base/rounding.h"
#include "kiln/codegen/generate/indexing/digit_counts.h"
#include "kiln/codegen/generate/indexing/sorting.h"

namespace kiln {
namespace {

using ir::MemoryId;
using ir::Value;
using ir::Variable;

constexpr int kLongestCounted = 64;
constexpr int kCountingThreads = 256;
constexpr int kMostItems = 8;  // Keys in a thread's registers.
// Up to this many, each tile adds up the other tiles' counts for itself, which saves a launch.
constexpr int kFewTiles = 64;

// A thread takes an element, and counts those of its line that come before it.
void RankByCounting(KernelBuilder& b, const Sorting& sorting, const Extent& lines_per_block) {
  const MemoryId compared = b.Shared(sorting.key_type, kCountingThreads);
  const Value length = b.Int(sorting.length, kI32);
  const Value own_line = b.Thread() / length;
  const Value position = b.Thread() - own_line * length;
  const Value line = Wide(b.Block()) * b.Int(lines_per_block) + Wide(own_line);
  const Value key = sorting.read(b, Min(line, b.Int(sorting.lines) - 1), {&position, 1})[0];
  const Value own = sorting.Compared(key);
  b.Store(compared, b.Thread(), own);
  b.Barrier();
  b.If((own_line < b.Int(lines_per_block, kI32)) & (line < b.Int(sorting.lines)), [&] {
    const Variable rank = b.Var(Zero(b, kI32));
    const auto count = [&](Value other) {
      const Value theirs = b.Load(compared, own_line * length + other);
      const Value precedes = (theirs < own) | (Eq(theirs, own) & (other < position));
      rank.Set(rank.Get() + Convert(precedes, kI32));
    };
    b.For(0, length, 1, count, /*unroll=*/8);
    sorting.write(b, line, rank.Get(), key, position);
  });
}

struct TileShape {
  int threads;
  int items;
  int size() const { return threads * items; }
};

// The keys that a block sorts, in registers. A warp holds a run of them, and lanes alternate. The
// places past the last key hold the highest key, so they stay last.
class Tile {
 public:
  Tile(KernelBuilder& b, const Sorting& sorting, TileShape shape, Value count)
      : b_(b), sorting_(sorting), shape_(shape), count_(count) {}

  Value Place(int item) const { return WarpStart() + b_.LaneOfWarp() + item * kWarpSize; }
  Value Exists(int item) const { return Place(item) < count_; }
  Value Key(int item) const { return keys_[item].Get(); }
  Value Position(int item) const { return positions_[item].Get(); }

  // Places that exist, to load from.
  std::vector<Value> Sources(Value first) const {
    std::vector<Value> sources(shape_.items);
    for (int i = 0; i < shape_.items; ++i) sources[i] = first + Min(Place(i), count_ - 1);
    return sources;
  }

  void Hold(std::span<const Value> keys, std::span<const Value> positions) {
    for (int i = 0; i < shape_.items; ++i) {
      keys_.push_back(b_.Var(Select(Exists(i), keys[i], ~Zero(b_, sorting_.key_type))));
      positions_.push_back(b_.Var(positions[i]));
    }
  }

  // Orders the keys by one digit. Gives what DigitCounts::Accumulate does.
  Value SortByDigit(Value pass) const {
    const DigitCounts counts(b_, shape_.threads);
    const MemoryId keys = b_.Shared(sorting_.key_type, shape_.size());
    const MemoryId positions = b_.Shared(kI32, shape_.size());
    const auto for_items = [&](const std::function<void(int)>& body) {
      b_.If(WarpStart() < count_, [&] {
        for (int i = 0; i < shape_.items; ++i) body(i);
      });
    };
    std::vector<Variable> ranks(shape_.items);
    for (Variable& rank : ranks) rank = b_.Var(Zero(b_, kI32));
    counts.Clear();
    for_items([&](int i) { ranks[i].Set(counts.Take(sorting_.Digit(Key(i), pass))); });
    const Value firsts = counts.Accumulate();
    for_items([&](int i) {
      const Value place = counts.Get(sorting_.Digit(Key(i), pass)) + ranks[i].Get();
      b_.Store(keys, place, Key(i));
      if (sorting_.needs_positions) b_.Store(positions, place, Position(i));
    });
    b_.Barrier();
    for_items([&](int i) {
      keys_[i].Set(b_.Load(keys, Place(i)));
      if (sorting_.needs_positions) positions_[i].Set(b_.Load(positions, Place(i)));
    });
    return firsts;
  }

 private:
  Value WarpStart() const { return WarpInBlock(b_) * (kWarpSize * shape_.items); }

  KernelBuilder& b_;
  const Sorting& sorting_;
  TileShape shape_;
  Value count_;
  std::vector<Variable> keys_;
  std::vector<Variable> positions_;
};

void SortInBlock(KernelBuilder& b, const Sorting& sorting, TileShape shape) {
  Tile tile(b, sorting, shape, b.Int(sorting.length, kI32));
  const std::vector<Value> positions = tile.Sources(Zero(b, kI32));
  tile.Hold(sorting.read(b, b.Block(), positions), positions);
  b.For(0, b.Int(sorting.passes, kI32), 1, [&](Value pass) { tile.SortByDigit(pass); });
  for (int i = 0; i < shape.items; ++i) {
    b.If(tile.Exists(i),
         [&] { sorting.write(b, b.Block(), tile.Place(i), tile.Key(i), tile.Position(i)); });
  }
}

// A radix sort of lines of several tiles. A pass counts each tile's digits, sums the counts, and
// moves the keys.
class TiledSort {
 public:
  TiledSort(const AxisView& view, const Sorting& sorting, TileShape shape, const Extent& lines)
      : view_(view),
        plan_(view.plan),
        sorting_(sorting),
        shape_(shape),
        lines_(lines),
        tiles_(plan_.CeilDiv(sorting.length, shape.size())),
        has_many_tiles_(plan_.LessEqual(kFewTiles + 1, tiles_)),
        counts_(plan_.AddTemporary(kI32, lines * (tiles_ + 1) * kDigits)) {}

  void AddLaunches() {
    const int64_t most = sorting_.passes.AsConstant().value_or(SizeOf(sorting_.key_type));
    std::optional<Lines> from;
    for (int64_t number = 0; number < most; ++number) {
      const Extent runs = plan_.LessEqual(number + 1, sorting_.passes);
      const Extent goes_on = number + 1 < most ? plan_.LessEqual(number + 2, sorting_.passes) : 0;
      const Extent elements = lines_ * sorting_.length * goes_on;
      const Lines to{plan_.AddTemporary(sorting_.key_type, elements),
                     plan_.AddTemporary(kI32, elements)};
      const Extent pass = plan_.Opaque(number);
      const Extent blocks = lines_ * tiles_;
      view_.LaunchBlocks("radix sort: count digits", blocks * runs, shape_.threads,
                         [&](KernelBuilder& b) { Count(b, b.Int(pass, kI32), from); });
      view_.LaunchBlocks("radix sort: sum counts", lines_ * kDigits * runs * has_many_tiles_,
                         kSummingThreads, [&](KernelBuilder& b) { SumCounts(b); });
      view_.LaunchBlocks("radix sort: move keys", blocks * goes_on, shape_.threads,
                         [&](KernelBuilder& b) { Move(b, b.Int(pass, kI32), from, to); });
      view_.LaunchBlocks("radix sort: last pass", blocks * (runs - goes_on), shape_.threads,
                         [&](KernelBuilder& b) { Move(b, b.Int(pass, kI32), from, {}); });
      from = to;
    }
  }

 private:
  static constexpr int kSummingThreads = 512;

  // Where the lines are between two passes.
  struct Lines {
    BufferId keys;
    BufferId positions;
  };

  Value Line(KernelBuilder& b) const { return b.Block() / b.Int(tiles_, kI32); }
  Value TileNumber(KernelBuilder& b) const { return b.Block() % b.Int(tiles_, kI32); }
  Value Offset(KernelBuilder& b, Value position) const {
    return Wide(Line(b)) * b.Int(sorting_.length) + Wide(position);
  }

  // Whichever way the counts are summed, neighbouring threads read neighbouring ones. The entry
  // after the last tile's is for the line's total.
  Value CountAt(KernelBuilder& b, Value line, Value tile, Value digit) const {
    const Value entries = b.Int(tiles_ + 1, kI32);
    const Value within =
        Select(Ne(b.Int(has_many_tiles_), 0), digit * entries + tile, tile * kDigits + digit);
    return Wide(line) * Wide(entries) * kDigits + Wide(within);
  }

  Tile Load(KernelBuilder& b, const std::optional<Lines>& from, bool with_positions) const {
    const Value first = TileNumber(b) * shape_.size();
    Tile tile(b, sorting_, shape_, Min(b.Int(sorting_.length, kI32) - first, shape_.size()));
    std::vector<Value> positions = tile.Sources(first);
    std::vector<Value> keys;
    if (from) {
      for (Value& position : positions) {
        const Value offset = Offset(b, position);
        keys.push_back(b.Load(b.Bind(from->keys), offset));
        if (with_positions) position = b.Load(b.Bind(from->positions), offset);
      }
    } else {
      keys = sorting_.read(b, Line(b), positions);
    }
    tile.Hold(keys, positions);
    return tile;
  }

  // The padding counts too. It has the last digit in the last tile, so it displaces nothing.
  void Count(KernelBuilder& b, Value pass, const std::optional<Lines>& from) const {
    const MemoryId counts = b.Shared(kI32, kDigits);
    const Value digit = b.Thread();
    const Tile tile = Load(b, from, /*with_positions=*/false);
    b.If(digit < kDigits, [&] { b.Store(counts, digit, Zero(b, kI32)); });
    b.Barrier();
    for (int i = 0; i < shape_.items; ++i) {
      b.AtomicAdd(counts, sorting_.Digit(tile.Key(i), pass), b.Constant(kI32, int64_t{1}));
    }
    b.Barrier();
    b.If(digit < kDigits, [&] {
      b.Store(b.Bind(counts_), CountAt(b, Line(b), TileNumber(b), digit), b.Load(counts, digit));
    });
  }

  // A block replaces one digit's counts by their exclusive prefixes.
  void SumCounts(KernelBuilder& b) const {
    constexpr int kLanes = 4;
    const MemoryId counts = b.Bind(counts_);
    const Value tiles = b.Int(tiles_, kI32);
    const Variable carried = b.Var(Zero(b, kI32));
    b.For(0, tiles + 1, kSummingThreads * kLanes, [&](Value round) {
      const Value first = round + b.Thread() * kLanes;
      const Value at = CountAt(b, b.Block() / kDigits, first, b.Block() % kDigits);
      const Value each = first + b.LaneIndex({kI32, kLanes});
      const Prefixes sums =
          SumEarlier(b.Load(counts, at, kLanes, {.mask = each < tiles}), kSummingThreads);
      b.Store(counts, at, carried.Get() + sums.each[0], {.mask = each <= tiles});
      carried.Set(carried.Get() + sums.total[0]);
      b.Barrier();
    });
  }

  // For thread d, the rank in the line of the tile's first key with digit d.
  Value FirstRanks(KernelBuilder& b) const {
    const Value tiles = b.Int(tiles_, kI32);
    const Variable before = b.Var(Zero(b, kI32));
    const Variable total = b.Var(Zero(b, kI32));
    const auto entry = [&](Value tile) {
      return b.Load(b.Bind(counts_), CountAt(b, Line(b), tile, b.Thread()));
    };
    const auto look_up = [&] {
      before.Set(entry(TileNumber(b)));
      total.Set(entry(tiles));
    };
    const auto add = [&](Value tile) {
      const Value count = entry(tile);
      before.Set(before.Get() + Select(tile < TileNumber(b), count, 0));
      total.Set(total.Get() + count);
    };
    b.If(b.Thread() < kDigits, [&] {
      b.If(Ne(b.Int(has_many_tiles_), 0), look_up, [&] { b.For(0, tiles, 1, add, /*unroll=*/16); });
    });
    return SumEarlier(total.Get(), shape_.threads).each[0] + before.Get();
  }

  // Sorting the tile first makes runs of neighbouring threads write to neighbouring places.
  void Move(KernelBuilder& b, Value pass, const std::optional<Lines>& from,
            const std::optional<Lines>& to) const {
    const MemoryId shifts = b.Shared(kI32, kDigits);
    const Tile tile = Load(b, from, sorting_.needs_positions);
    const Value in_line = FirstRanks(b);
    const Value in_tile = tile.SortByDigit(pass);
    b.If(b.Thread() < kDigits, [&] { b.Store(shifts, b.Thread(), in_line - in_tile); });
    b.Barrier();
    for (int i = 0; i < shape_.items; ++i) {
      const Value rank = tile.Place(i) + b.Load(shifts, sorting_.Digit(tile.Key(i), pass));
      b.If(tile.Exists(i), [&] {
        if (!to) return sorting_.write(b, Line(b), rank, tile.Key(i), tile.Position(i));
        b.Store(b.Bind(to->keys), Offset(b, rank), tile.Key(i));
        if (sorting_.needs_positions) {
          b.Store(b.Bind(to->positions), Offset(b, rank), tile.Position(i));
        }
      });
    }
  }

  const AxisView& view_;
  PlanBuilder& plan_;
  const Sorting& sorting_;
  TileShape shape_;
  Extent lines_;
  Extent tiles_;
  Extent has_many_tiles_;
  BufferId counts_;
};

TileShape LargestTile(const Target& target, DType key_type) {
  constexpr int kThreads = 512;
  // A key, a position, and a little more than a share of the counts.
  const int bytes = kThreads * kMostItems * (SizeOf(key_type) + 9);
  return {bytes <= target.gpu().shared_bytes_per_block ? kThreads : kThreads / 2, kMostItems};
}

TileShape TileHolding(int64_t length) {
  const int threads = std::max<int>(std::bit_ceil<uint64_t>(length) / kMostItems, kWarpSize);
  return {threads, static_cast<int>(CeilDiv(length, threads))};
}

}  // namespace

void SortOnCuda(const AxisView& view, const Sorting& sorting) {
  PlanBuilder& plan = view.plan;
  const Extent& length = sorting.length;
  const TileShape largest = LargestTile(plan.target(), sorting.key_type);
  if (sorting.is_mostly_long) return TiledSort(view, sorting, largest, sorting.lines).AddLaunches();

  const Extent lines_per_block = plan.FloorDiv(kCountingThreads, length);
  view.LaunchBlocks(
      "sort by counting",
      plan.CeilDiv(sorting.lines, lines_per_block) * IsWithin(plan, length, 0, kLongestCounted),
      kCountingThreads, [&](KernelBuilder& b) { RankByCounting(b, sorting, lines_per_block); });

  int64_t covered = kLongestCounted;
  for (const int longest : {largest.size() / 8, largest.size()}) {
    const TileShape shape = TileHolding(IsBelow(length, longest) ? length.constant() : longest);
    view.LaunchBlocks("radix sort, a block a line",
                      sorting.lines * IsWithin(plan, length, covered, longest), shape.threads,
                      [&](KernelBuilder& b) { SortInBlock(b, sorting, shape); });
    covered = longest;
  }

  // Few keys are spread over more blocks.
  constexpr TileShape kSmallTile{kDigits, 4};
  const bool is_small = IsBelow(sorting.lines * length, kFewTiles * kSmallTile.size() + 1);
  TiledSort(view, sorting, is_small ? kSmallTile : largest,
            sorting.lines * IsWithin(plan, length, covered, kLongestLine))
      .AddLaunches();
}

}  // namespace kiln
