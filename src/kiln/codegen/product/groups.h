#pragma once

#include "kiln/codegen/product/product.h"

// How a kernel finds the groups of a product.
namespace kiln {

// The batch's matrices and, after each run of groups of rows, the rest of the rows.
Extent NumberedGroups(const Groups& groups, const Extent& batch);

struct GroupAt {
  ir::Value batch;
  ir::Value begin;
  ir::Value end;
  ir::Value has_terms;  // False for the rest of the rows.
};
// The values have the dtype of `number`. Whatever the ends are, the span lies within the axis,
// which has that `length`. If it `checks`, bad ones make the launch fault.
GroupAt FindGroup(KernelBuilder& b, const Terms& terms, const Groups& groups, const Extent& length,
                  ir::Value number, bool checks = true);

}  // namespace kiln
