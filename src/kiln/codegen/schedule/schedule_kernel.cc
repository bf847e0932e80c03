#include "kiln/codegen/schedule/schedule_kernel.h"

#include <algorithm>

#include "kiln/codegen/schedule/cuda/schedules.h"
#include "kiln/codegen/schedule/host/schedules.h"
#include "kiln/codegen/schedule/maps.h"

namespace kiln {
namespace {

void ScheduleForTarget(Launcher& launcher, const FusedKernel& kernel) {
  if (launcher.plan.target().is_cuda()) {
    ScheduleForCuda(launcher, kernel);
  } else {
    ScheduleForHost(launcher, kernel);
  }
}

// A scan of split rows takes three kernels: each part's total, a scan of those totals, and the
// parts themselves, each starting from the total before it.
void ScheduleSplitScan(Launcher& launcher, FusedKernel kernel) {
  Terms& terms = launcher.terms;
  PlanBuilder& plan = launcher.plan;
  const Extent rows = kernel.rows();
  const Extent parts = kernel.layout.parts;
  const auto position = [&](int part_slot) {
    const Index row = terms.Axis(kRowSlot, rows);
    const Index part = terms.Axis(part_slot, parts);
    return kernel.layout.across_rows ? part * rows + row : row * parts + part;
  };

  FusedKernel totals{.row_shape = kernel.row_shape, .layout = kernel.layout};
  FusedKernel carries{.row_shape = kernel.row_shape,
                      .layout = {.across_rows = kernel.layout.across_rows}};
  for (Sweep& sweep : kernel.sweeps) {
    for (Stage& scan : sweep.stages) {
      if (!scan.IsOrdered()) continue;
      Stage total = scan;
      if (scan.monoid != Monoid::kAffine) total.kind = Stage::Kind::kFold;
      total.stores.clear();
      total.initial.clear();
      Stage carry = scan;
      carry.exclusive = true;
      scan.initial.clear();
      for (size_t i = 0; i < scan.values.size(); ++i) {
        const DType dtype = terms[scan.values[i]].dtype;
        const BufferId part_totals = plan.AddTemporary(dtype, rows * parts);
        const BufferId part_carries = plan.AddTemporary(dtype, rows * parts);
        total.totals[i] = {part_totals, position(kPartSlot)};
        carry.values[i] = terms.Load(part_totals, dtype, position(kColumnSlot));
        carry.stores[i] = {part_carries, position(kColumnSlot)};
        scan.initial.push_back(terms.Load(part_carries, dtype, position(kPartSlot)));
        scan.totals[i].needed = false;
      }
      totals.sweeps.push_back({sweep.length, sweep.reverse, {total}});
      carries.sweeps.push_back({parts, sweep.reverse, {carry}});
    }
  }
  for (const FusedKernel* each : {&totals, &carries, &kernel}) ScheduleForTarget(launcher, *each);
}

}  // namespace

void ScheduleKernel(Launcher& launcher, const FusedKernel& kernel) {
  const std::vector<const Stage*> stages = kernel.Stages();
  if (stages.empty()) return;
  if (kernel.custom) {
    kernel.custom->algorithm->Schedule(launcher, kernel);
  } else if (kernel.sweeps.empty()) {
    ScheduleForTarget(launcher, MergeHalves(launcher.terms, kernel));
  } else if (kernel.layout.is_split && std::ranges::any_of(stages, &Stage::IsOrdered)) {
    ScheduleSplitScan(launcher, kernel);
  } else {
    ScheduleForTarget(launcher, kernel);
  }
}

}  // namespace kiln
