// A block fills tiles of both factors in shared memory, and multiplies them, one step of the sum
// after another.

#include <algorithm>
#include <array>

#include "kiln/codegen/product/cuda/product_kernels.h"
#include "kiln/codegen/product/cuda/product_tasks.h"
#include "kiln/codegen/product/cuda/subtotal.h"

namespace kiln::cuda {

void LaunchTiled(Launcher& launcher, const Multiplication& product, const Tiling& tiling) {
  Terms& terms = launcher.terms;
  PlanBuilder& plan = launcher.plan;
  const ProductTasks tasks(terms, plan, product, tiling);
  const int depth = kPanelBytes / SizeOf(product.left.dtype);
  const TileShape left_shape = product.left.Shape(tiling.rows, depth);
  const TileShape right_shape = product.right.Shape(tiling.columns, depth);
  const int stage_bytes = left_shape.bytes() + right_shape.bytes();
  const int threads = kWarpSize * tiling.warps();

  KernelBuilder b(plan);
  const SharedBytes shared(
      b, std::max(tiling.stages * stage_bytes, tiling.warps() * ResultWriter::kWarpBytes));
  const auto tiles_of = [&](Value stage) {
    const Value start = stage * stage_bytes;
    return std::array<Tile, 2>{
        {{left_shape, shared, start}, {right_shape, shared, start + left_shape.bytes()}}};
  };
  const TileFiller left(terms, plan, product.left, threads);
  const TileFiller right(terms, plan, product.right, threads);
  const ProductTask task = tasks.Locate(b, b.Block());
  const Value warp = b.Thread() >> 5;
  const int warps_across = tiling.columns / tiling.warp_columns;
  const Value own_row = warp / warps_across * tiling.warp_rows;
  const Value own_column = warp % warps_across * tiling.warp_columns;
  const Value thread = tiling.unit == Unit::kScalar ? PairedThread(b) : b.LaneOfWarp();
  const Sums sums(thread, SumType(product.left), tiling.warp_rows, tiling.warp_columns);
  const Sums totals(thread, SumType(product.left), tiling.warp_rows, tiling.warp_columns);
  const int period = tiling.steps_per_subtotal;
  Corner corner = task.corner;
  corner.row = corner.row + own_row;
  corner.column = corner.column + own_column;

  const auto fill = [&](Value step, Value stage, Value exists) -> Remainder {
    const auto [x, y] = tiles_of(stage);
    const Corner& at = task.corner;
    const Value term = task.DepthAt(step, depth);
    const std::array remainders{
        left.Fill(b, x, {at.batch, at.row, term, task.group_begin}, exists),
        right.Fill(b, y, {at.batch, at.column, term, task.group_begin}, exists)};
    return [remainders] {
      for (const Remainder& remainder : remainders) remainder();
    };
  };
  const auto use = [&](Value step, Value stage) {
    const auto [x, y] = tiles_of(stage);
    Multiply(tiling.unit, sums, {x, own_row}, {y, own_column});
    if (period == 0) return;
    b.If(Eq(step % period, period - 1), [&] {
      Subtotal(b, terms, product, sums, corner, kStripRows, task.DepthAt(step, depth))
          .AddTo(totals);
      sums.Clear();
    });
  };
  RunStaged(b, {tiling.stages, Int32(b, 0), task.steps, fill, use});
  if (period > 0) totals.MoveInto(sums);

  ResultWriter(terms, plan, product.result, sums.dtype(), tiling.warp_columns)
      .Write(b, sums, corner, shared, warp * ResultWriter::kWarpBytes);
  plan.AddLaunch(b, tasks.Describe(tasks.count(), {threads}));
}

}  // namespace kiln::cuda
