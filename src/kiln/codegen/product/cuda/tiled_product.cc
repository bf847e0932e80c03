// A block multiplies tiles of both factors in shared memory, one step of the sum after another.

#include <algorithm>
#include <array>
#include <optional>

#include "kiln/base/format.h"
#include "kiln/codegen/product/cuda/copy_engine.h"
#include "kiln/codegen/product/cuda/product_kernels.h"

namespace kiln::cuda {
namespace {

// Tasks go down a band of this many rows before they move right, so that the tiles which run
// together share their operands in the cache.
constexpr int kBandRows = 2048;

class TiledProduct {
 public:
  TiledProduct(Launcher& launcher, const Factor& left, const Factor& right, const Result& result,
               const Tiling& tiling)
      : terms_(launcher.terms),
        plan_(launcher.plan),
        b_(plan_),
        left_(left),
        right_(right),
        result_(result),
        tiling_(tiling),
        depth_(kPanelBytes / SizeOf(left.dtype)),
        left_shape_(left.Shape(tiling.rows, depth_)),
        right_shape_(right.Shape(tiling.columns, depth_)),
        row_tiles_(plan_.CeilDiv(result.rows.extent, tiling.rows * tiling.cluster)),
        column_tiles_(plan_.CeilDiv(result.columns.extent, tiling.columns)),
        tasks_(result.batch * row_tiles_ * column_tiles_ * tiling.parts),
        writer_(terms_, plan_, result, SumType(left), tiling.warp_columns) {}

  void Launch() {
    PlanBuilder::Launch launch{
        .schedule = Format("product, {} on {} in tiles of {} by {}{}", NameOf(tiling_.unit),
                           NameOf(left_.dtype), tiling_.rows, tiling_.columns,
                           tiling_.parts > 1 ? Format(", in {} parts", tiling_.parts) : ""),
        .nodes = result_.epilogue.nodes};
    if (tiling_.unit == Unit::kWarpGroup) {
      const Roles roles{tiling_.warps(), tiling_.cluster};
      EmitWithCopyEngine(roles);
      launch.tasks = roles.Blocks(plan_, tasks_);
      launch.block = roles.Block();
    } else {
      EmitStaged();
      launch.tasks = tasks_;
      launch.block = {32 * tiling_.warps()};
    }
    plan_.AddLaunch(b_, launch);
  }

 private:
  struct Task {
    Corner corner;
    Value first_step;
    Value end_step;
  };

  int stage_bytes() const { return left_shape_.bytes() + right_shape_.bytes(); }

  Task Locate(Value task) {
    const auto count = [&](const Extent& extent) { return Max(b_.Int(extent, kI32), 1); };
    const int band_tiles = kBandRows / (tiling_.rows * tiling_.cluster);
    const Value tile = task % count(row_tiles_ * column_tiles_);
    const Value matrix = task / count(row_tiles_ * column_tiles_);
    const Value band = tile / count(column_tiles_) / band_tiles;
    const Value in_band = tile - band * band_tiles * count(column_tiles_);
    const Value height = row_tiles_.KnownFactor() % band_tiles == 0
                             ? Int32(b_, band_tiles)
                             : Min(count(row_tiles_) - band * band_tiles, band_tiles);
    const Value row_tile =
        (band * band_tiles + in_band % height) * tiling_.cluster + b_.Block() % tiling_.cluster;

    const Extent steps = plan_.CeilDiv(left_.depth.extent, depth_);
    const Value length = b_.Int(plan_.CeilDiv(steps, tiling_.parts), kI32);
    const Value part = matrix % tiling_.parts;
    return {
        {matrix / tiling_.parts, part, row_tile * tiling_.rows, in_band / height * tiling_.columns},
        part * length,
        Min((part + 1) * length, b_.Int(steps, kI32))};
  }

  Sums NewSums() {
    const Value thread = tiling_.unit == Unit::kScalar ? PairedThread(b_) : b_.LaneOfWarp();
    return {thread, SumType(left_), tiling_.warp_rows, tiling_.warp_columns};
  }

  std::array<Tile, 2> TilesAt(const SharedBytes& shared, Value start) const {
    return {{{left_shape_, shared, start}, {right_shape_, shared, start + left_shape_.bytes()}}};
  }

  void EmitStaged() {
    const int threads = 32 * tiling_.warps();
    const SharedBytes shared(
        b_, std::max(tiling_.stages * stage_bytes(), tiling_.warps() * ResultWriter::kWarpBytes));
    const TileFiller left(terms_, plan_, left_, threads);
    const TileFiller right(terms_, plan_, right_, threads);
    const Task task = Locate(b_.Block());
    const Value warp = b_.Thread() >> 5;
    const int warps_across = tiling_.columns / tiling_.warp_columns;
    const Value own_row = warp / warps_across * tiling_.warp_rows;
    const Value own_column = warp % warps_across * tiling_.warp_columns;
    const Sums sums = NewSums();
    const Sums totals = NewSums();
    const int period = tiling_.steps_per_subtotal;

    const auto fill = [&](Value step, Value stage, Value exists) -> Remainder {
      const auto [a, b] = TilesAt(shared, stage * stage_bytes());
      const Corner& at = task.corner;
      const std::array remainders{left.Fill(b_, a, {at.batch, at.row, step * depth_}, exists),
                                  right.Fill(b_, b, {at.batch, at.column, step * depth_}, exists)};
      return [remainders] {
        for (const Remainder& remainder : remainders) remainder();
      };
    };
    const auto use = [&](Value step, Value stage) {
      const auto [a, b] = TilesAt(shared, stage * stage_bytes());
      Multiply(tiling_.unit, sums, {a, own_row}, {b, own_column});
      if (period > 0) b_.If(Eq(step % period, period - 1), [&] { sums.MoveInto(totals); });
    };
    RunStaged(b_, {tiling_.stages, task.first_step, task.end_step, fill, use});
    if (period > 0) totals.MoveInto(sums);

    Corner corner = task.corner;
    corner.row = corner.row + own_row;
    corner.column = corner.column + own_column;
    writer_.Write(b_, sums, corner, shared, warp * ResultWriter::kWarpBytes);
  }

  // Each step's multiplication is under way before the stage of the one before is given up.
  void SumSteps(const Ring& ring, const SharedBytes& shared, const Sums& sums, Value own_row,
                Value first, Value end) {
    b_.For(first, end, 1, [&](Value step) {
      const auto [a, b] = TilesAt(shared, ring.AwaitNext());
      Multiply(Unit::kWarpGroup, sums, {a, own_row}, {b, Int32(b_, 0)});
      AwaitProducts(b_, 1);
      ring.Release(1, step > first);
    });
    AwaitProducts(b_, 0, sums.variables());
    ring.Release(0, first < end);
  }

  void EmitWithCopyEngine(const Roles& roles) {
    const int staging = tiling_.stages * stage_bytes();
    const int barriers = staging + tiling_.warps() * ResultWriter::kWarpBytes;
    const SharedBytes shared(b_, barriers + tiling_.stages * Ring::kBarrierBytes);
    const Ring ring(b_, shared, {0, stage_bytes(), tiling_.stages, barriers}, tiling_.warps(),
                    tiling_.cluster);
    const TileCopier left(b_, terms_, left_, left_shape_);
    const TileCopier right(b_, terms_, right_, right_shape_, tiling_.cluster);

    const auto copy = [&](Value number) {
      const Task task = Locate(number);
      const Value left_matrix = left.MatrixOf(task.corner.batch);
      const Value right_matrix = right.MatrixOf(task.corner.batch);
      b_.For(task.first_step, task.end_step, 1, [&](Value step) {
        const Ring::Claim claim = ring.ClaimNext(left.bytes() + right.bytes());
        const auto [a, b] = TilesAt(shared, claim.start);
        left.Copy(a, left_matrix, task.corner.row, step * depth_, claim.barrier);
        right.Copy(b, right_matrix, task.corner.column, step * depth_, claim.barrier);
      });
    };
    const auto multiply = [&](Value warp, Value number) {
      Task task = Locate(number);
      const Value own_row = warp * kStripRows;
      task.corner.row = task.corner.row + own_row;

      const Sums totals = NewSums();
      if (const int period = tiling_.steps_per_subtotal; period > 0) {
        b_.For(task.first_step, task.end_step, period, [&](Value first) {
          const Sums sums = NewSums();
          SumSteps(ring, shared, sums, own_row, first, Min(first + period, task.end_step));
          sums.MoveInto(totals);
        });
      } else {
        SumSteps(ring, shared, totals, own_row, task.first_step, task.end_step);
      }
      writer_.Write(b_, totals, task.corner, shared, warp * ResultWriter::kWarpBytes + staging);
    };
    const std::function<void()> writer = [&] { roles.ForEachTask(b_, tasks_, copy); };
    roles.Run(b_, {&writer, 1}, [&](Value warp) {
      roles.ForEachTask(b_, tasks_, [&](Value number) { multiply(warp, number); });
    });
  }

  Terms& terms_;
  PlanBuilder& plan_;
  KernelBuilder b_;
  const Factor& left_;
  const Factor& right_;
  const Result& result_;
  const Tiling& tiling_;
  const int depth_;
  const TileShape left_shape_;
  const TileShape right_shape_;
  const Extent row_tiles_;  // Of whole clusters.
  const Extent column_tiles_;
  const Extent tasks_;
  const ResultWriter writer_;
};

}  // namespace

void LaunchTiled(Launcher& launcher, const Factor& left, const Factor& right, const Result& result,
                 const Tiling& tiling) {
  if (tiling.parts == 1) return TiledProduct(launcher, left, right, result, tiling).Launch();
  const Partials partials(launcher.terms, launcher.plan, result, SumType(left), tiling.parts);
  TiledProduct(launcher, left, right, partials.partial(), tiling).Launch();
  partials.Combine([&](Scope& scope, TermId part) {
    return partials.Fold(scope, FoldKind::kAdd, SumType(left),
                         [&](Scope& each) { return each(part); });
  });
}

}  // namespace kiln::cuda
