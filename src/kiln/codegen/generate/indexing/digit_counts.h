#pragma once

#include "kiln/codegen/generate/cuda/team.h"
#include "kiln/codegen/generate/indexing/sorting.h"

namespace kiln {

inline ir::Value WarpInBlock(ir::Builder& b) { return b.Thread() / kWarpSize; }
// A u32 with a bit for each lane of the warp in which the predicate holds.
ir::Value Ballot(ir::Value predicate);
// How many of those lanes there are, and how many come before this one.
ir::Value CountLanes(ir::Value ballot);
ir::Value CountLanesBefore(ir::Value ballot);

// The sum of the i32 values of the earlier threads and lanes of a block, and of all of them.
Prefixes SumEarlier(ir::Value values, int threads);

// How many items with each digit each warp of a block has, in shared memory. With the items dealt
// to warps in runs, this ranks them by digit and keeps the order among equals.
class DigitCounts {
 public:
  // The threads are a power of two.
  DigitCounts(ir::Builder& builder, int threads);

  // Every thread of the block must reach these two.
  void Clear() const;
  // Turns each count into the rank of the warp's first item with the digit. Gives the rank of the
  // block's first, which thread d has for digit d if there are kDigits threads or more.
  ir::Value Accumulate() const;

  // The warp's counter for a digit.
  ir::Value Get(ir::Value digit) const;
  void Increment(ir::Value digit) const;
  // As if each lane for which `active` holds did both in turn. The whole warp takes part.
  ir::Value Take(ir::Value digit, ir::Value active = {}) const;

 private:
  ir::Value SlotOf(ir::Value digit) const { return WarpInBlock(b_) * kDigits + digit; }

  ir::Builder& b_;
  int threads_;
  ir::MemoryId counts_;
};

}  // namespace kiln
