#pragma once

#include "kiln/codegen/generate/indexing/ordered_keys.h"
#include "kiln/codegen/generate/indexing/sorting.h"

// The first k of a sort, without the rest. k is the view's extent.
namespace kiln {

// 1 where that is faster than sorting, or else 0.
Extent PrefersTournament(const AxisView& view, const Sorting& sorting);

// A line is cut into groups, and one pass finds the first of each. Then each of k rounds takes the
// first of those winners, and looks through its group for the next. No data makes that slower.
void SelectByTournament(const AxisView& view, const Sorting& sorting, const OrderedKeys& keys);

}  // namespace kiln
