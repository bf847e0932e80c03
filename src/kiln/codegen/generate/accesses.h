#pragma once

#include <span>
#include <vector>

#include "kiln/codegen/fusion/fused_kernel.h"
#include "kiln/codegen/plan_builder.h"

// What the schedules need to know of a kernel's memory traffic, and the changes of axes they share.
namespace kiln {

struct Access {
  BufferId buffer = 0;
  Index offset;
  int bytes = 0;  // Of an element.
  bool is_store = false;
};

std::vector<Access> AllAccesses(const Terms& terms, const PlanBuilder& plan,
                                const FusedKernel& kernel);
// The accesses that carry the traffic: those to buffers not far smaller than the kernel's largest.
std::vector<Access> MainAccesses(const Terms& terms, const PlanBuilder& plan,
                                 const FusedKernel& kernel);
// The bytes of all the buffers that a kernel touches.
Extent Traffic(const Terms& terms, PlanBuilder& plan, const FusedKernel& kernel);

// How many steps along a slot pass before some index wraps into another digit; `extent` if none
// does.
Extent RunAlong(const Terms& terms, const FusedKernel& kernel, int slot, const Extent& extent);
// How many neighbouring rows are neighbours in memory too.
Extent RunOfRows(const Terms& terms, const FusedKernel& kernel);

void Substitute(Terms& terms, FusedKernel& kernel, const Substitution& substitution);
// chunk * lanes + lane, for an axis of that extent.
Index Chunked(Terms& terms, PlanBuilder& plan, const Extent& extent, int lanes);
bool HasFoldOfRows(const FusedKernel& kernel);
// Whether all sweeps have one length and one direction.
bool AreSweepsAlike(const FusedKernel& kernel);
// The main access that the others are best aligned by: the last that is contiguous along the row.
std::optional<Access> LeadingAccess(const Terms& terms, const PlanBuilder& plan,
                                    const FusedKernel& kernel);
// How far past a multiple of `lanes` each row of a contiguous access starts, if that is known and
// the kernel's sweeps can be shifted by it.
std::optional<Index> ShiftToAlign(Terms& terms, const FusedKernel& kernel, const Index& offset,
                                  int lanes);
// Puts the lanes along each sweep's columns. The first `shift` lanes come before column 0.
void VectorizeColumns(Terms& terms, PlanBuilder& plan, FusedKernel& kernel, int lanes,
                      const Index& shift = 0);
// Puts them across runs of `run` rows. The row slot then counts the runs.
void VectorizeRows(Terms& terms, PlanBuilder& plan, FusedKernel& kernel, const Extent& run,
                   int lanes);

// The main loads that more than one sweep makes, and that vary along the columns or the lanes.
std::vector<TermId> RepeatedLoads(const Terms& terms, const PlanBuilder& plan,
                                  const FusedKernel& kernel);

}  // namespace kiln
