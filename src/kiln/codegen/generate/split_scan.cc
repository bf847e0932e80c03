#include "kiln/codegen/generate/split_scan.h"

#include <algorithm>
#include <utility>

namespace kiln {
namespace {

// The stage that gives only a scan's total. The caller names the buffers.
Stage TotalOf(Stage scan) {
  if (scan.monoid != Monoid::kAffine) scan.kind = Stage::Kind::kFold;
  scan.stores.clear();
  scan.initial.clear();
  return scan;
}

}  // namespace

bool ScansParts(const FusedKernel& kernel) {
  return kernel.layout.is_split && std::ranges::any_of(kernel.Stages(), &Stage::IsOrdered);
}

bool ScansInOnePass(const Target& target, const FusedKernel& kernel) {
  return target.is_cuda() && !kernel.layout.across_rows && kernel.sweeps.size() == 1;
}

std::vector<FusedKernel> InThreePasses(Terms& terms, PlanBuilder& plan, FusedKernel kernel) {
  const Extent rows = kernel.rows();
  const Extent parts = kernel.layout.parts;
  const auto position = [&](int part_slot) {
    const Index row = terms.Axis(kRowSlot, rows);
    const Index part = terms.Axis(part_slot, parts);
    return kernel.layout.across_rows ? part * rows + row : row * parts + part;
  };

  kernel.shares_parts = true;
  FusedKernel totals{.row_shape = kernel.row_shape, .layout = kernel.layout, .shares_parts = true};
  FusedKernel carries{.row_shape = kernel.row_shape,
                      .layout = {.across_rows = kernel.layout.across_rows}};
  for (Sweep& sweep : kernel.sweeps) {
    for (Stage& scan : sweep.stages) {
      if (!scan.IsOrdered()) continue;
      Stage total = TotalOf(scan);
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
  return {std::move(totals), std::move(carries), std::move(kernel)};
}

std::vector<std::vector<TermId>> AddSweepOfTotals(Terms& terms, PlanBuilder& plan,
                                                  FusedKernel& kernel) {
  Sweep totals{kernel.sweeps[0].length, kernel.sweeps[0].reverse};
  std::vector<std::vector<TermId>> initials;
  for (Stage& scan : kernel.sweeps[0].stages) {
    if (!scan.IsOrdered()) continue;
    Stage& total = totals.stages.emplace_back(TotalOf(scan));
    initials.push_back(std::exchange(scan.initial, {}));
    for (Store& store : total.totals) {
      const DType dtype = plan.ElementType(store.buffer);
      store = {.buffer = plan.AddTemporary(dtype, 1), .needed = false};
      scan.initial.push_back(terms.Result(store.buffer, dtype, 0));
    }
  }
  kernel.sweeps.insert(kernel.sweeps.begin(), std::move(totals));
  return initials;
}

}  // namespace kiln
