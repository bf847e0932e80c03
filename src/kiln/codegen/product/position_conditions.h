#pragma once

#include <optional>
#include <vector>

#include "kiln/codegen/product/product.h"

// Reading masks: what a term says about the positions of a query (kMSlot) and a key (kNSlot).
namespace kiln {

// Whether the term is the same for all queries and keys of a batch.
inline bool IsUniform(const Terms& terms, TermId term) {
  return (terms.AxesOf(term) & (AxisBit(kMSlot) | AxisBit(kNSlot))) == 0;
}

// Whether the term reads no data, except what is uniform.
bool IsPositional(const Terms& terms, TermId term);

// A term that takes a few known values, as `tril` of ones does. The conditions are positional, and
// exactly one of them holds.
struct PositionCase {
  TermId condition;
  double value;
};
std::optional<std::vector<PositionCase>> AsCases(Terms& terms, TermId term);

// A condition that implies that `predicate` has this value. It is made of `and` and `or` over
// uniform predicates and kHolds terms. Their weights have known signs, and each atom is uniform,
// an axis, or the quotient of such an index that is never negative.
TermId SufficientFor(Terms& terms, TermId predicate, bool value);

}  // namespace kiln
