#pragma once

#include <optional>
#include <vector>

#include "kiln/codegen/fusion/fused_kernel.h"
#include "kiln/codegen/plan_builder.h"

// Changes to a kernel of maps that both targets make before they schedule it.
namespace kiln {

// Where an element's formula depends on which of a few equal pieces of the last axis it is in, as
// after a `concat`, does all the pieces at once: the choice disappears and they share their loads.
FusedKernel MergePieces(Terms& terms, const FusedKernel& maps);

// Takes out of large maps the costly work that many elements would repeat, such as a channel's
// rsqrt. Returns the kernels that must first store it.
std::vector<FusedKernel> TakeOutRepeatedWork(Terms& terms, PlanBuilder& plan, FusedKernel& maps);

// Whether the maps do little but copy rows that an index picks.
bool CopiesPickedRows(Terms& terms, const FusedKernel& maps);

// Writes out each element of a very short last axis, so that lanes can lie along the axis before
// it.
FusedKernel UnrollLastAxis(Terms& terms, const FusedKernel& maps);

// A kernel that reads along one axis and writes along another, over
// {kRowSlot: the other axes, kReadSlot, kWriteSlot}.
struct Transposition {
  static constexpr int kReadSlot = 1;
  static constexpr int kWriteSlot = 2;

  Extent batches;
  Extent read_length;
  Extent write_length;
  std::vector<Stage> stages;
  std::vector<TermId> crossing;  // The loads that are contiguous along the read axis.
};
std::optional<Transposition> FindTransposition(Terms& terms, const PlanBuilder& plan,
                                               const FusedKernel& maps);

// The crossing loads with lanes along the read axis, and the stages with lanes along the write
// axis. In either, the other axis keeps its slot.
struct VectorizedTransposition {
  std::vector<TermId> reads;
  std::vector<TermId> uses;  // What each of `reads` is called in the stages.
  std::vector<Stage> stages;
};
VectorizedTransposition Vectorize(Terms& terms, PlanBuilder& plan,
                                  const Transposition& transposition, int read_lanes,
                                  int write_lanes);

}  // namespace kiln
