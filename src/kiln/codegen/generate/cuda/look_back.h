#pragma once

#include "kiln/codegen/generate/monoid.h"
#include "kiln/codegen/plan_builder.h"

namespace kiln {

// Gives a block the total of the parts of its row before its own, within one launch. Totals combine
// along a fixed tree with 32 branches a node, so the bits do not depend on timing. Blocks must take
// the parts in scan order, as a GPU starts them in order.
class LookBack {
 public:
  static constexpr int kFewestThreads = 8 * kWarpSize;

  // Adds the step that clears the board on which blocks post their totals.
  LookBack(PlanBuilder& plan, Monoid monoid, std::vector<DType> dtypes, const Extent& rows,
           const Extent& parts);

  // Every thread calls it with the same scalars. `part` is an i32 that counts in scan order.
  Tuple Before(KernelBuilder& b, ir::Value row, ir::Value part, const Tuple& total) const;

 private:
  void Post(KernelBuilder& b, ir::Value slot, const Tuple& total) const;
  Tuple Await(KernelBuilder& b, ir::Value slot, ir::Value is_wanted) const;
  Tuple EarlierSiblings(KernelBuilder& b, ir::Value first_slot, ir::Value part,
                        ir::Value level) const;

  Monoid monoid_;
  std::vector<DType> dtypes_;
  Extent parts_;
  int words_ = 0;  // For each part. A word has 32 bits of a total below a flag.
  BufferId board_;
};

}  // namespace kiln
