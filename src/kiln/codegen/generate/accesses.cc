#include "kiln/codegen/generate/accesses.h"

#include <algorithm>
#include <map>
#include <set>

#include "kiln/codegen/generate/masked_loads.h"
#include "kiln/codegen/generate/sweep_state.h"

namespace kiln {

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

Extent RunOfRows(const Terms& terms, const FusedKernel& kernel) {
  if (kernel.parts.are_interleaved) return kernel.row_shape.back();
  return RunAlong(terms, kernel, kRowSlot, kernel.rows());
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

bool HasFoldOfRows(const FusedKernel& kernel) {
  return std::ranges::any_of(kernel.Stages(), [](const Stage* stage) { return FoldsRows(*stage); });
}

bool AreSweepsAlike(const FusedKernel& kernel) {
  return std::ranges::all_of(kernel.sweeps, [&](const Sweep& sweep) {
    return sweep.length == kernel.sweeps[0].length && sweep.reverse == kernel.sweeps[0].reverse;
  });
}

std::optional<Access> LeadingAccess(const Terms& terms, const PlanBuilder& plan,
                                    const FusedKernel& kernel) {
  std::optional<Access> lead;
  for (const Access& access : MainAccesses(terms, plan, kernel)) {
    if (StrideAlong(terms, access.offset, kColumnSlot) == 1) lead = access;
  }
  return lead;
}

std::optional<Index> ShiftToAlign(Terms& terms, const FusedKernel& kernel, const Index& offset,
                                  int lanes) {
  const Extent& length = kernel.sweeps[0].length;
  // See CutIntoParts.
  const bool has_room =
      !kernel.is_split() || (kernel.rows() != 1 && length.KnownFactor() % lanes != 0);
  if (!has_room || kernel.parts.are_shared || HasFoldOfRows(kernel) || !AreSweepsAlike(kernel))
    return std::nullopt;
  const Index start = offset - terms.Axis(kColumnSlot, length);
  const bool is_picked = std::ranges::any_of(
      start.addends, [&](const Index::Addend& addend) { return terms.IsPicked(addend.atom); });
  if (is_picked || (terms.AxesOf(start) & AxisBit(kColumnSlot)) != 0) return std::nullopt;
  return terms.Mod(start, lanes);
}

void VectorizeColumns(Terms& terms, PlanBuilder& plan, FusedKernel& kernel, int lanes,
                      const Index& shift) {
  for (Sweep& sweep : kernel.sweeps) {
    const Extent window = shift == 0 ? sweep.length : sweep.length + (lanes - 1);
    Rewriter rewrite(terms, {.axes = {{kColumnSlot, Chunked(terms, plan, window, lanes) - shift}}});
    for (Stage& stage : sweep.stages) stage.Rewrite(rewrite);
  }
  SkipMaskedLoads(terms, kernel, lanes);
}

void VectorizeRows(Terms& terms, PlanBuilder& plan, FusedKernel& kernel, const Extent& run,
                   int lanes) {
  // In two steps, since only a position that stays within its run lets divisions by the run cancel.
  const Index row =
      terms.Axis(kRowSlot, *DivideExactly(kernel.rows(), run)) * run + terms.Axis(kChunkSlot, run);
  Substitute(terms, kernel, {.axes = {{kRowSlot, row}}});
  Substitute(terms, kernel, {.axes = {{kChunkSlot, Chunked(terms, plan, run, lanes)}}});
}

std::vector<TermId> RepeatedLoads(const Terms& terms, const PlanBuilder& plan,
                                  const FusedKernel& kernel) {
  std::set<BufferId> main;
  for (const Access& access : MainAccesses(terms, plan, kernel)) main.insert(access.buffer);
  std::map<TermId, int> sweeps;
  std::vector<TermId> loads;
  for (const Sweep& sweep : kernel.sweeps) {
    for (const TermId load : terms.Find(RootsOf(sweep.stages), TermKind::kLoad)) {
      const bool varies = (terms.AxesOf(load) & (AxisBit(kColumnSlot) | AxisBit(kLaneSlot))) != 0;
      if (varies && main.contains(terms[load].id) && ++sweeps[load] == 2) loads.push_back(load);
    }
  }
  return loads;
}

}  // namespace kiln
