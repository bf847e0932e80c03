#pragma once

#include "kiln/codegen/lower/lowering.h"

// Folds that are better done in two steps, or with no loop at all.
namespace kiln {

// The folded axes that should be folded by themselves first, or none.
AxisSet AxesToFoldFirst(const Lowering& lowering, const Shape& shape, AxisSet folded,
                        std::span<const TermId> values);

// A fold of a few elements as one term, if the result is larger than what it is made from, as
// pairwise distances are. It then need never be stored.
std::optional<TermId> UnrolledFold(Terms& terms, const Shape& shape, AxisSet folded, Monoid monoid,
                                   std::span<const TermId> values);

}  // namespace kiln
