#pragma once

#include <span>

#include "kiln/codegen/plan_builder.h"
#include "kiln/codegen/tensor/terms.h"

// What lowering writes to memory, and what it leaves as a formula for each use to compute. The
// answers are the same on every target: fusion takes the memory away again wherever it can.
namespace kiln {

// How the nodes after a value read it.
struct Uses {
  int count = 0;     // Being an output counts as one.
  int distance = 0;  // To the last of them, in nodes.
  // How many times each element is read: at its own place or shifted, as slices and windows do,
  // and at a place that data picks.
  double reads = 0;
  double picks = 0;
};

// The cap that keeps every term small, whatever the graph.
bool IsTooLargeToInline(const Terms& terms, std::span<const TermId> parts);
bool IsWorthStoring(const Terms& terms, std::span<const TermId> parts, const Uses& uses);
// For a tensor of that rank, which a broadcast repeats so many times.
bool IsWorthStoringToRepeat(const Terms& terms, const PlanBuilder& plan,
                            std::span<const TermId> parts, int rank, const Extent& repeats);

// Whether a fold should be one term. That is so if it has a few elements and its result is larger
// than what it is made from, as pairwise distances are.
bool IsWorthUnrolling(const Terms& terms, const Shape& shape, AxisSet folded, TermId value);

// Whether each element of a concatenation should choose among the pieces, or they be copied.
bool IsWorthSelecting(size_t pieces);

// Whether each element of a scatter's result should just compare its position with each of a
// line's updates, as in the gradient of picking a label's logit. That is a map, which fuses.
bool IsWorthComparing(const Extent& updates);

// How many steps a recurrence takes between two looks at whether it has stopped. All their states
// are stored, and those after the stop are wasted.
Extent StepsPerRound(PlanBuilder& plan, const Extent& state_elements);

// Whether it is a matrix of truths that follows, without floats, from positions, lines and tables
// of blocks. Storing it would take quadratic memory, and hide from attention which tiles it can
// skip.
bool IsComputedMask(const Terms& terms, TermId value);

}  // namespace kiln
