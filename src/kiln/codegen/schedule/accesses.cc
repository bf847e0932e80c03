#include "kiln/codegen/schedule/accesses.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "kiln/codegen/schedule/masked_loads.h"
#include "kiln/codegen/schedule/scope.h"

namespace kiln {
namespace {

std::vector<Access> AllAccesses(const Terms& terms, const PlanBuilder& plan,
                                const FusedKernel& kernel) {
  std::vector<Access> accesses;
  const auto add = [&](BufferId buffer, const Index& offset, bool is_store) {
    accesses.push_back({buffer, offset, SizeOf(plan.ElementType(buffer)), is_store});
  };
  for (const TermId load : terms.Find(kernel.Roots(), TermKind::kLoad)) {
    add(terms[load].id, terms[load].index, false);
  }
  for (const Stage* stage : kernel.Stages()) {
    for (const Store& store : stage->Writes()) {
      if (store.needed) add(store.buffer, store.offset, true);
    }
  }
  return accesses;
}

}  // namespace

double Nominal(const Extent& extent) {
  constexpr double kSymbol = 1024;
  auto size = static_cast<double>(extent.constant());
  for (const auto& [symbols, coefficient] : extent.terms()) {
    size += static_cast<double>(coefficient) * std::pow(kSymbol, symbols.size());
  }
  return size;
}

std::vector<Access> MainAccesses(const Terms& terms, const PlanBuilder& plan,
                                 const FusedKernel& kernel) {
  double points = 1;
  for (const Sweep& sweep : kernel.sweeps) points = std::max(points, Nominal(sweep.length));
  points *= Nominal(kernel.rows());
  std::vector<Access> accesses = AllAccesses(terms, plan, kernel);
  const auto size = [&](const Access& access) {
    return std::min(points, Nominal(plan.ElementsOf(access.buffer)));
  };
  double largest = 0;
  for (const Access& access : accesses) largest = std::max(largest, size(access));
  std::erase_if(accesses, [&](const Access& access) { return size(access) * 8 < largest; });
  return accesses;
}

Extent Traffic(const Terms& terms, PlanBuilder& plan, const FusedKernel& kernel) {
  std::set<BufferId> seen;
  Extent bytes;
  for (const Access& access : AllAccesses(terms, plan, kernel)) {
    if (seen.insert(access.buffer).second) {
      bytes = plan.CappedSum(bytes, plan.ElementsOf(access.buffer) * access.bytes);
    }
  }
  return bytes;
}

Extent RunAlong(const Terms& terms, const FusedKernel& kernel, int slot, const Extent& extent) {
  Extent run = extent;
  for (const TermId id : terms.Find(kernel.Roots(), TermKind::kQuotient)) {
    const Term& quotient = terms[id];
    const bool is_digit =
        StrideAlong(terms, quotient.index, slot) == 1 && quotient.index.addends.size() == 1;
    const std::optional<Extent> ratio = DivideExactly(run, quotient.extent);
    if (is_digit && ratio && ratio->IsNonNegative()) run = quotient.extent;
  }
  return run;
}

void Substitute(Terms& terms, FusedKernel& kernel, const Substitution& substitution) {
  Rewriter rewrite(terms, substitution);
  for (Stage* stage : kernel.Stages()) stage->Rewrite(rewrite);
  for (Extent& extent : kernel.row_shape) extent = rewrite(extent);
  for (Sweep& sweep : kernel.sweeps) sweep.length = rewrite(sweep.length);
}

Index Chunked(Terms& terms, PlanBuilder& plan, const Extent& extent, int lanes) {
  return terms.Axis(kChunkSlot, plan.CeilDiv(extent, lanes)) * lanes + terms.Axis(kLaneSlot, lanes);
}

void VectorizeColumns(Terms& terms, PlanBuilder& plan, FusedKernel& kernel, int lanes) {
  for (Sweep& sweep : kernel.sweeps) {
    Rewriter rewrite(terms, {.axes = {{kColumnSlot, Chunked(terms, plan, sweep.length, lanes)}}});
    for (Stage& stage : sweep.stages) stage.Rewrite(rewrite);
  }
  SkipMaskedLoads(terms, kernel, lanes);
}

void VectorizeRows(Terms& terms, PlanBuilder& plan, FusedKernel& kernel, const Extent& run,
                   int lanes) {
  const Index row = terms.Axis(kRowSlot, *DivideExactly(kernel.rows(), run)) * run +
                    Chunked(terms, plan, run, lanes);
  Substitute(terms, kernel, {.axes = {{kRowSlot, row}}});
}

FusedKernel AsRowsOf(Terms& terms, const FusedKernel& maps, const Extent& length) {
  FusedKernel kernel{.row_shape = {*DivideExactly(maps.rows(), length)},
                     .sweeps = {{.length = length, .stages = maps.row_stages}}};
  const Index position =
      terms.Axis(kRowSlot, kernel.rows()) * length + terms.Axis(kColumnSlot, length);
  Substitute(terms, kernel, {.axes = {{kRowSlot, position}}});
  return kernel;
}

void SplitInto(PlanBuilder& plan, FusedKernel& kernel, int64_t part_length) {
  const Extent parts = plan.CeilDiv(kernel.sweeps[0].length, part_length);
  if (parts != 1) kernel.layout = {.is_split = true, .parts = parts, .part_length = part_length};
}

}  // namespace kiln
