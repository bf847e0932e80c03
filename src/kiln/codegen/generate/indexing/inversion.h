#pragma once

#include "kiln/codegen/generate/indexing/scatter.h"

namespace kiln {

// Which updates go to each slice of a scatter whose destinations are the same along `inner`.
// All three buffers hold i32s, and have one part for each list of destinations.
struct Inversion {
  Extent lists;        // `outer`, or 1 if all share their destinations.
  TermId destination;  // With the list in kRowSlot and the update in kColumnSlot.
  BufferId order;      // The updates, stably sorted by their destination's key.
  BufferId starts;     // Where each key's updates begin in `order`, and where the last one's end.
  BufferId sorted;     // CUDA: the destination of each entry of `order`.
  Extent keys;         // The length of a list's `starts`.
  // Slice i has key i % spread * kDigits + i / spread. That deals the first slices, which are often
  // the most frequent, out among the blocks that invert the list.
  Extent spread = 1;

  // Where the slice's start is in `starts`. Its end comes next.
  ir::Value StartAt(KernelBuilder& b, ir::Value outer, ir::Value slice) const;
  // The list that a position along `outer` uses.
  ir::Value ListOf(ir::Value outer) const {
    return lists == 1 ? Zero(outer.builder(), kI64) : Wide(outer);
  }
};

// The launches run only if `wanted` is 1.
Inversion Invert(const Scatter& scatter, const Extent& wanted);

}  // namespace kiln
