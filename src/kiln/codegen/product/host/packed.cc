// A task multiplies a block of rows by a block of columns. It packs that block of b, which then
// stays in the second-level cache, and reads a where it lies, one element at a time.

#include <algorithm>

#include "kiln/base/format.h"
#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/product/groups.h"
#include "kiln/codegen/product/host/operands.h"
#include "kiln/codegen/product/host/result_writer.h"
#include "kiln/codegen/product/host/schedules.h"

namespace kiln {
namespace {

using ir::Value;

// A sum in a register starts anew this often, which keeps its error within the bound.
constexpr int64_t kLongestChain = 256;
// The rows of a that all blocks of columns pass over before any other, and so find in the cache.
constexpr int64_t kBandRows = 1024;
constexpr int64_t kShortestBlockRows = 48;
constexpr int64_t kWidestBlock = 512;
constexpr int64_t kEnoughTasks = 128;
// With more, reading b takes too little of the time to be worth hiding.
constexpr int64_t kMostRowsToPrefetch = 600;

constexpr int64_t kMostRowsForSmallBlocks = 200;
constexpr int64_t kSmallBlockBytes = 128 << 10;

// Half of the second-level cache. Below a MiB, many cores have only 256 KiB.
int64_t PackedBytes(const Target& target) {
  const int64_t cache = target.cpu().l2_bytes;
  return cache >= 1 << 20 ? cache / 2 : kSmallBlockBytes;
}

class PackedProduct {
 public:
  PackedProduct(Launcher& launcher, const Product& product, const Extent& runs)
      : launcher_(launcher),
        plan_(launcher.plan),
        product_(product),
        runs_(runs),
        tile_(ChooseTile(plan_.target(), product.dtype, product.m, product.n)),
        a_(ReadableLeftOperand(launcher, product, runs)),
        packer_(launcher, product.b, {kNSlot, product.n}, {kKSlot, product.k}, tile_),
        prefetch_a_(launcher, a_),
        prefetch_b_(launcher, product.b),
        strips_(plan_.CeilDiv(product.m, tile_.rows)),
        panels_(plan_.CeilDiv(product.n, tile_.columns())),
        bands_(plan_.CeilDiv(product.m, kBandRows)),
        matrices_(product.groups ? NumberedGroups(*product.groups, product.batch) : product.batch),
        b_(plan_) {
    const Extent most_row_blocks = plan_.CeilDiv(product.m, kShortestBlockRows);
    // Each part stores a whole result, which a small machine would pay for in vain.
    const int enough = plan_.target().cpu().cores / 4;
    parts_ = product.groups
                 ? DepthParts{1, product.k}
                 : DepthParts::Of(plan_, product.k, product.batch * panels_ * most_row_blocks,
                                  enough, 1024);
    ChooseBlocks();
    const Extent others = parts_.count * matrices_ * bands_ * column_blocks_;
    row_blocks_ = plan_.Max(plan_.Min(plan_.CeilDiv(kEnoughTasks, plan_.Max(others, 1)),
                                      plan_.FloorDiv(most_row_blocks, plan_.Max(bands_, 1))),
                            1);
    tasks_ = others * row_blocks_;
  }

  void Schedule() {
    const ResultWriter writer(launcher_, product_.epilogue, IsGrouped(kMSlot) ? 1 : product_.batch,
                              product_.m * runs_, {kNSlot, product_.n}, tile_.lanes, parts_.count);
    // Sums wait in memory for the next block of k, if there is one.
    const Extent keeps_sums = plan_.LessEqual(depth_ + 1, parts_.length);
    const Extent kept_strips = plan_.CeilDiv(strips_, plan_.Max(bands_, 1)) * keeps_sums + 1;
    packed_ = b_.ThreadScratch(product_.dtype, depth_ * Width());
    sums_ = b_.ThreadScratch(product_.dtype, kept_strips * tile_.rows * Width());
    strip_pitch_ = keeps_sums * tile_.rows * Width();

    // Neighbouring blocks of rows share their packing, if one thread has them.
    const ir::Variable next = b_.Var(b_.FirstTask());
    b_.Loop([&] {
      const Value task = next.Get();
      b_.BreakIf(task >= b_.LastTask());
      const Value block = task % b_.Int(row_blocks_);
      const Value count = Min(b_.Int(row_blocks_) - block, b_.LastTask() - task);
      const Value number = task / b_.Int(row_blocks_);
      const Place here = PlaceOf(number);
      const Span strips = StripsOf(here, {block, block + count});
      b_.If(strips.begin < strips.end,
            [&] { Multiply(writer, here, PlaceOf(number + 1), strips); });
      next.Set(task + count);
    });
    writer.Launch(b_,
                  Format("packed product, tiles of {}x{}{}", tile_.rows, tile_.columns(),
                         product_.groups ? ", in groups" : ""),
                  tasks_, product_.k, runs_);
  }

 private:
  bool IsGrouped(int slot) const { return product_.groups && product_.groups->slot == slot; }
  int64_t Width() const { return block_panels_ * tile_.columns(); }

  // Whether a step of a tile is long enough to hide the arithmetic of a prefetch.
  bool HasIdlePorts() const { return plan_.target().cpu().has_many_registers(); }

  // Wide blocks read a less often. Narrow ones give each thread more rows for what it packs.
  void ChooseBlocks() {
    constexpr double kEnoughColumnBlocks = 16;
    // With few rows, the block that is being fetched should fit beside the packed one.
    const int64_t bytes = IsBelow(product_.m, kMostRowsForSmallBlocks)
                              ? kSmallBlockBytes
                              : PackedBytes(plan_.target());
    const int64_t elements = bytes / SizeOf(product_.dtype);
    const int64_t deepest = std::max(elements / 128, kLongestChain);
    const int64_t depth =
        std::clamp(parts_.length.AsConstant().value_or(deepest), int64_t{1}, deepest);
    depth_ = plan_.CeilDiv(depth, packer_.step()) * packer_.step();
    const double columns = Nominal(product_.batch * product_.n) / kEnoughColumnBlocks;
    const int64_t widest = std::min(elements / depth, kWidestBlock);
    const auto width =
        static_cast<int>(std::min(std::max(columns, 64.0), static_cast<double>(widest)));
    block_panels_ = EvenTileRows(panels_, std::max(width / tile_.columns(), 1));
    column_blocks_ = plan_.CeilDiv(panels_, block_panels_);
  }

  struct Place {
    Span panels;
    Value band;
    Value batch;
    Value part;
    Span depth;
    Span rows;
  };

  Place PlaceOf(Value number) {
    const auto take = [&](const Extent& count) {
      return std::exchange(number, number / b_.Int(count)) % b_.Int(count);
    };
    const Value panel = take(column_blocks_) * block_panels_;
    Place place{.panels = {panel, Min(panel + block_panels_, b_.Int(panels_))},
                .band = take(bands_),
                .batch = take(matrices_),
                .part = number};
    place.depth = parts_.Range(b_, place.part, product_.k);
    place.rows = {b_.Int(0), b_.Int(product_.m)};
    if (!product_.groups) return place;
    const bool of_rows = IsGrouped(kMSlot);
    const GroupAt group = FindGroup(b_, launcher_.terms, *product_.groups,
                                    of_rows ? product_.m : product_.k, place.batch);
    place.batch = group.batch;
    (of_rows ? place.rows : place.depth) = {group.begin, group.end};
    place.depth.end = Select(group.has_terms, place.depth.end, 0);
    return place;
  }

  // Every group of rows has the bands that all the rows would need. Those that it fills share its
  // strips evenly, and the others are empty.
  Span StripsOf(const Place& place, Span row_blocks) {
    Value strips = b_.Int(strips_);
    Value bands = b_.Int(bands_);
    if (IsGrouped(kMSlot)) {
      strips = (place.rows.end - place.rows.begin + (tile_.rows - 1)) / tile_.rows;
      bands = Max((strips * bands + b_.Int(strips_ - 1)) / b_.Int(strips_), 1);
    }
    const Value blocks = b_.Int(row_blocks_);
    const auto strip_of = [&](Value block) {
      return Min((place.band * blocks + block) * strips / (bands * blocks), strips);
    };
    return {strip_of(row_blocks.begin), strip_of(row_blocks.end)};
  }

  // While the last few strips pass over a panel, each asks for some columns of the panel that will
  // be packed in its place, one line a step. That hides the time of reading b from memory.
  std::function<void(Value k)> Lookahead(const Place& here, const Place& next, Span block,
                                         Value strips_left, Value panel) {
    const bool is_worth_it =
        product_.m.IsConstant() ? IsBelow(product_.m, kMostRowsToPrefetch) : HasIdlePorts();
    if (!is_worth_it) return [](Value) {};
    const int line = kLineBytes / SizeOf(product_.dtype);
    const Value moves_on = Eq(block.end, here.depth.end);
    const Value batch = Select(moves_on, next.batch, here.batch);
    const Value first_panel = Select(moves_on, next.panels.begin, here.panels.begin);
    const Value first_k = Select(moves_on, next.depth.begin, block.end);
    const Value is_due = strips_left * line < tile_.columns();
    const Value column =
        (first_panel + panel) * tile_.columns() + Select(is_due, strips_left, 0) * line;
    const Value pace = Select(is_due, b_.Int(-1), 0);
    return [=, this](Value k) {
      const Value step = (k - block.begin) & pace;
      Scope scope(b_, launcher_.terms, 1);
      scope.Bind(kBatchSlot, batch);
      scope.Bind(kNSlot, column + (step & (line - 1)));
      scope.Bind(kKSlot, first_k + step);
      prefetch_b_(scope);
    };
  }

  void Multiply(const ResultWriter& writer, const Place& here, const Place& next, Span strips) {
    const Span panels = here.panels;
    const Span depth = here.depth;
    // A group may begin within a step of the packer.
    const Value packed_from =
        IsGrouped(kKSlot) ? depth.begin / packer_.step() * packer_.step() : depth.begin;
    Scope scope(b_, launcher_.terms, tile_.lanes);
    scope.Bind(kBatchSlot, here.batch);

    ForBlocks(b_, {packed_from, depth.end}, depth_, [&](Span block) {
      packer_.Pack(scope, packed_, depth_, panels, block);
      b_.For(strips.begin, strips.end, 1, [&](Value strip) {
        const Value row = here.rows.begin + strip * tile_.rows;
        const Value sums = (strip - strips.begin) * b_.Int(strip_pitch_);
        b_.For(b_.Int(0), panels.end - panels.begin, 1, [&](Value panel) {
          b_.If(Eq(block.end, depth.end), [&] {
            writer.Prefetch(scope, row, tile_.rows, (panels.begin + panel) * tile_.vectors,
                            tile_.vectors);
          });
          const auto lookahead = Lookahead(here, next, block, strips.end - 1 - strip, panel);
          ForBlocks(b_, {Max(block.begin, depth.begin), block.end}, kLongestChain, [&](Span chain) {
            const Value origin = (panel * b_.Int(depth_) - block.begin) * tile_.columns();
            SumTile(scope, row, chain, origin, lookahead)
                .Flush(sums_, sums + panel * tile_.columns(), Width(),
                       Eq(chain.begin, depth.begin));
          });
        });
        b_.If(Eq(block.end, depth.end), [&] {
          const Span chunks{panels.begin * tile_.vectors, panels.end * tile_.vectors};
          const auto sum = [&](Value at, Value chunk) {
            const Value offset = (at - row) * Width() + (chunk - chunks.begin) * tile_.lanes;
            return b_.Load(sums_, sums + offset, tile_.lanes);
          };
          writer.Write(scope, {row, Min(row + tile_.rows, here.rows.end)}, chunks, sum, here.part);
        });
      });
    });
  }

  // `origin` is where the panel would hold k = 0.
  RegisterTile SumTile(const Scope& batch, Value row, Span chain, Value origin,
                       const std::function<void(Value)>& lookahead) {
    const RegisterTile tile(b_, product_.dtype, tile_);
    b_.For(chain.begin, chain.end, 1, [&](Value k) {
      Scope step = batch.Nested();
      step.Bind(kKSlot, k);
      lookahead(k);
      // Long rows stream by themselves, and the next strip's could evict this one's.
      if (HasIdlePorts() && IsBelow(product_.k * SizeOf(product_.dtype), kPageBytes)) {
        Scope next_strip = step.Nested();
        next_strip.Bind(kMSlot, row + (k & (kMostTileRows - 1)), tile_.rows);
        prefetch_a_(next_strip);
      }
      std::vector<Value> right;
      right.reserve(tile_.vectors);
      for (int j = 0; j < tile_.vectors; ++j) {
        right.push_back(
            b_.Load(packed_, origin + k * tile_.columns() + j * tile_.lanes, tile_.lanes));
      }
      tile.Add(
          [&](int i) {
            return AtRow(step, {kMSlot, product_.m}, row, i, tile_.rows, IsGrouped(kMSlot))(a_);
          },
          right);
    });
    return tile;
  }

  Launcher& launcher_;
  PlanBuilder& plan_;
  const Product& product_;
  const Extent runs_;
  const TileShape tile_;
  const TermId a_;
  const Packer packer_;
  const Prefetcher prefetch_a_;
  const Prefetcher prefetch_b_;
  const Extent strips_;
  const Extent panels_;
  const Extent bands_;
  const Extent matrices_;
  KernelBuilder b_;
  DepthParts parts_;
  Extent depth_;  // Of a packed block.
  int64_t block_panels_ = 1;
  Extent column_blocks_;
  Extent row_blocks_;  // In a band.
  Extent tasks_;
  ir::MemoryId packed_;
  ir::MemoryId sums_;
  Extent strip_pitch_;
};

}  // namespace

void MultiplyPacked(Launcher& launcher, const Product& product, const Extent& runs) {
  PackedProduct(launcher, product, runs).Schedule();
}

}  // namespace kiln
