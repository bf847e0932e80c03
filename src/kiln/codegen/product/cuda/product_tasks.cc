#include "kiln/codegen/product/cuda/product_tasks.h"

#include <array>

#include "kiln/base/format.h"
#include "kiln/codegen/product/groups.h"

namespace kiln::cuda {
namespace {

// Tasks go down a band of this many rows before they move right, so that the tiles which run
// together share their operands in the cache.
constexpr int kBandRows = 2048;

// The i32 lanes of an entry in the list of row tiles.
enum Field : uint8_t { kBatch, kFirstRow, kEndRow, kHasTerms, kFields };

}  // namespace

ProductTasks::ProductTasks(Terms& terms, PlanBuilder& plan, const Multiplication& product,
                           const Tiling& tiling)
    : terms_(terms),
      plan_(plan),
      product_(product),
      tiling_(tiling),
      height_(tiling.rows * tiling.cluster),
      row_tiles_(plan.CeilDiv(product.result.rows.extent, height_)),
      column_tiles_(plan.CeilDiv(product.result.columns.extent, tiling.columns)) {
  Extent matrices = product.result.batch;
  if (product.IsGrouped(kMSlot)) {
    ListRowTiles();
    matrices = 1;
  }
  count_ = matrices * row_tiles_ * column_tiles_ * tiling.parts;
}

// A block counts each group's tiles, and those before it, and then a thread for each group lists
// them. Bad offsets may give too many, which are left out.
void ProductTasks::ListRowTiles() {
  constexpr int kThreads = 256;
  const Groups& groups = *product_.groups;
  const Extent& rows = product_.result.rows.extent;
  const Extent runs = *DivideExactly(product_.result.batch, groups.count);
  const Extent capacity = plan_.Min(row_tiles_ + groups.count, rows);
  row_tiles_ = runs * capacity;
  row_list_ = plan_.AddTemporary(kI32, row_tiles_ * int{kFields});

  KernelBuilder b(plan_);
  const ir::MemoryId warp_totals = b.Shared(kU32, kThreads / kWarpSize);
  const Value per_run = b.Int(NumberedGroups(groups, groups.count), kI32);
  const Value room = b.Int(capacity, kU32);
  const auto write = [&](Value tile, const std::array<Value, kFields>& entry) {
    const Value place = Convert(b.Block(), kI64) * b.Int(capacity) + Convert(tile, kI64);
    b.Store(b.Bind(row_list_), place * int{kFields}, ir::Concat(entry), {.alignment = kChunkBytes});
  };
  const ir::Variable listed = b.Var(b.Bits({kU32}, 0));
  b.For(0, per_run, kThreads, [&](Value first) {
    const Value own = first + b.Thread();
    const GroupAt group =
        FindGroup(b, terms_, groups, rows, b.Block() * per_run + Min(own, per_run - 1));
    const Value tiles = Convert(
        Select(own < per_run, (group.end - group.begin + (height_ - 1)) / height_, 0), kU32);
    Value through = tiles;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const Value earlier = WarpShuffle(through, Max(b.LaneOfWarp() - distance, 0));
      through = through + Select(b.LaneOfWarp() >= distance, earlier, 0);
    }
    b.Store(warp_totals, b.Thread() / kWarpSize, through,
            {.mask = Eq(b.LaneOfWarp(), kWarpSize - 1)});
    b.Barrier();
    Value start = listed.Get() + through - tiles;
    for (int warp = 0; warp < kThreads / kWarpSize; ++warp) {
      const Value total = b.Load(warp_totals, warp);
      start = start + Select(b.Thread() / kWarpSize > warp, total, 0);
      listed.Set(listed.Get() + total);
    }
    b.Barrier();
    b.For(start, Min(start + tiles, room), 1, [&](Value tile) {
      write(tile, {group.batch, group.begin + Convert(tile - start, kI32) * height_, group.end,
                   Convert(group.has_terms, kI32)});
    });
  });
  const Value zero = Int32(b, 0);
  b.For(Min(listed.Get(), room) + Convert(b.Thread(), kU32), room, kThreads,
        [&](Value tile) { write(tile, {zero, zero, zero, zero}); });
  plan_.AddLaunch(b, {.schedule = "the tiles of a product's groups",
                      .tasks = runs * plan_.Min(rows, 1),
                      .block = {kThreads},
                      .nodes = product_.result.epilogue.nodes});
}

ProductTask ProductTasks::Locate(KernelBuilder& b, Value number, bool checks) const {
  const auto count = [&](const Extent& extent) { return Max(b.Int(extent, kI32), 1); };
  const int band_tiles = kBandRows / height_;
  const Value tile = number % count(row_tiles_ * column_tiles_);
  const Value matrix = number / count(row_tiles_ * column_tiles_);
  const Value band = tile / count(column_tiles_) / band_tiles;
  const Value in_band = tile - band * band_tiles * count(column_tiles_);
  const Value height = row_tiles_.KnownFactor() % band_tiles == 0
                           ? Int32(b, band_tiles)
                           : Min(count(row_tiles_) - band * band_tiles, band_tiles);
  const Value row_tile = band * band_tiles + in_band % height;
  const Value own_row = b.Block() % tiling_.cluster * tiling_.rows;

  const int depth = kPanelBytes / SizeOf(product_.left.dtype);
  const Extent& terms = product_.left.depth.extent;
  const Extent steps = plan_.CeilDiv(terms, depth);
  const Value length = b.Int(plan_.CeilDiv(steps, tiling_.parts), kI32);
  const Value part = matrix % tiling_.parts;
  ProductTask task{.corner = {matrix / tiling_.parts, part, row_tile * height_ + own_row,
                              in_band / height * tiling_.columns},
                   .steps = Max(Min(b.Int(steps, kI32) - part * length, length), 0),
                   .first_term = part * length * depth};
  if (product_.IsGrouped(kMSlot)) {
    const Value entry = b.Load(b.Bind(row_list_), Convert(row_tile, kI64) * int{kFields}, kFields,
                               {.alignment = kChunkBytes});
    task.corner.batch = Lane(entry, kBatch);
    task.corner.row = Lane(entry, kFirstRow) + own_row;
    task.corner.group_end = Lane(entry, kEndRow);
    task.steps = task.steps * Lane(entry, kHasTerms);
  } else if (product_.groups) {
    const GroupAt group = FindGroup(b, terms_, *product_.groups, terms, task.corner.batch, checks);
    task.steps = (group.end - group.begin + (depth - 1)) / depth;
    task.first_term = group.end - task.steps * depth;
    task.group_begin = group.begin;
  }
  return task;
}

PlanBuilder::Launch ProductTasks::Describe(const Extent& blocks,
                                           const ir::BlockShape& block) const {
  std::string schedule = Format("product, {} on {} in tiles of {} by {}", NameOf(tiling_.unit),
                                NameOf(product_.left.dtype), tiling_.rows, tiling_.columns);
  if (product_.partner) schedule += ", paired";
  if (product_.groups) schedule += ", in groups";
  if (std::ranges::count(product_.result.epilogue.maps, Stage::Kind::kFold, &Stage::kind) > 0)
    schedule += ", with sums";
  if (tiling_.takes_turns) schedule += ", in turns";
  if (tiling_.unit == Unit::kWarpGroup && tiling_.slabs == 0) schedule += ", through shared memory";
  if (tiling_.parts > 1) schedule += Format(", in {} parts", tiling_.parts);
  return {.schedule = schedule,
          .tasks = blocks,
          .block = block,
          .nodes = product_.result.epilogue.nodes};
}

}  // namespace kiln::cuda
