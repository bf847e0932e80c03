#include "kiln/codegen/product/cuda/run_sums.h"

#include <vector>

#include "kiln/codegen/schedule_kernel.h"

namespace kiln::cuda {

// In each exchange a thread gives away half of the sums that it still has, and takes the others'.
void WriteRunSums(KernelBuilder& b, const Terms& terms, const Result& result, const Stage& fold,
                  const Corner& corner, const std::array<Value, 4>& pairs) {
  static_assert(kSummedRun == kStripRows && kSummedRun == 2 * kFragmentColumns);
  const bool is_across = fold.folded == AxisBit(result.columns.slot);
  std::vector<Value> sums;
  for (const int i : {0, 1}) {
    const Value two = is_across ? pairs[i] + pairs[i + 2] : pairs[2 * i] + pairs[2 * i + 1];
    if (is_across) sums.push_back(Lane(two, 0) + Lane(two, 1));
    if (!is_across) sums.insert(sums.end(), {Lane(two, 0), Lane(two, 1)});
  }
  const Value lane = b.LaneOfWarp();
  Value kept = Int32(b, 0);  // Which of the first sums is left.
  Value is_writer;
  for (int bit = is_across ? 1 : 4; bit < (is_across ? 4 : kWarpSize); bit *= 2) {
    const Value is_upper = Ne(lane & bit, 0);
    const int half = static_cast<int>(sums.size()) / 2;
    if (half == 0) {
      sums[0] = sums[0] + WarpShuffle(sums[0], lane ^ bit);
      is_writer = ~is_upper;
      continue;
    }
    for (int i = 0; i < half; ++i) {
      sums[i] = Select(is_upper, sums[i + half], sums[i]) +
                WarpShuffle(Select(is_upper, sums[i], sums[i + half]), lane ^ bit);
    }
    sums.resize(half);
    kept = kept + Convert(is_upper, kI32) * half;
  }
  const Value row = is_across ? corner.row + (lane >> 2) + kept * 8 : corner.row;
  const Value column =
      is_across ? corner.column
                : corner.column + (kept >> 1) * kFragmentColumns + (lane & 3) * 2 + (kept & 1);
  Scope scope(b, terms, 1);
  scope.Bind(kBatchSlot, corner.batch);
  scope.Bind(result.rows.slot, row);
  scope.Bind(result.columns.slot, column);
  scope.Restrict(is_writer & (row < corner.EndOfRows(b, result)) &
                 (column < b.Int(result.columns.extent, kI32)));
  scope.Write(std::array{PendingStore{fold.totals[0], sums[0]}});
}

std::function<void()> TakeOutRunSums(Launcher& launcher, Result& result) {
  Terms& terms = launcher.terms;
  std::vector<FusedKernel> later;
  for (Stage& fold : result.epilogue.maps) {
    if (fold.kind != Stage::Kind::kFold) continue;
    const Store sums = fold.totals[0];
    const Extent count = launcher.plan.ElementsOf(sums.buffer);
    const TermId value = Narrowest(terms, fold.values[0]);
    const DType dtype = terms[value].dtype;
    const BufferId values = launcher.plan.AddTemporary(dtype, count * kSummedRun);
    launcher.read_buffers.insert(values);
    const auto& [slot, extent] =
        fold.folded == AxisBit(result.rows.slot) ? result.rows : result.columns;
    const Index within = terms.Mod(terms.Axis(slot, extent), kSummedRun);
    fold = {.shape = fold.shape,
            .values = {value},
            .stores = {{values, sums.offset * kSummedRun + within}},
            .origin = fold.origin};
    const Index run = terms.Axis(kRowSlot, count);
    const Index element = run * kSummedRun + terms.Axis(kColumnSlot, kSummedRun);
    const Stage sum{.kind = Stage::Kind::kFold,
                    .shape = {count, kSummedRun},
                    .folded = AxisBit(kColumnSlot),
                    .values = {terms.Cast(terms.Load(values, dtype, element), kF32)},
                    .totals = {{sums.buffer, run}},
                    .origin = fold.origin};
    later.push_back({.row_shape = {count}, .sweeps = {{.length = kSummedRun, .stages = {sum}}}});
  }
  return [&launcher, later] {
    for (const FusedKernel& kernel : later) ScheduleKernel(launcher, kernel);
    launcher.Flush();
  };
}

}  // namespace kiln::cuda
