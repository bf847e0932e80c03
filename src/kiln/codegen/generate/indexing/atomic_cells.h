#pragma once

#include <functional>

#include "kiln/codegen/generate/indexing/scatter.h"
#include "kiln/codegen/generate/monoid.h"

namespace kiln {

// How GPU threads combine the updates of one element in any order, and always get the same bits.
// Its cell is a few unsigned words that start as 0 and change only by atomic `add` and `max`.
//
// `assign` keeps the last writer's position, and `min` and `max` an ordered key. A float sum takes
// two rounds: the first finds the largest exponent, and the second adds the terms as fixed-point
// numbers below it. That is more accurate than adding floats in any order. Where the exponents of
// all the terms are close, the largest of all serves every cell, and the first round is not needed.
class AtomicCells {
 public:
  // A cell takes at most `most_updates`. Shared memory has quick atomics only for 32 bits.
  AtomicCells(const Scatter& scatter, const Extent& most_updates, bool in_shared_memory);

  DType word_type() const { return word_type_; }
  const Extent& words() const { return words_; }
  int rounds() const { return scatter_.SumsFloats() ? 2 : 1; }

  struct Cell {
    ir::MemoryId memory;
    ir::Value at;           // Its first word.
    ir::Value step;         // From one word to the next.
    ir::Value common_peak;  // From CommonPeak(), or absent.
  };

  // Two i32s whose maxima over all the terms of a float sum tell how far apart the exponents are.
  static Tuple ExponentBounds(ir::Value term);
  // The peak that holds every one of those terms exactly, or 0 if there is none.
  ir::Value CommonPeak(const Tuple& bounds) const;

  // Sums go `shift` words further on, to one of the cell's copies.
  void Update(const Cell& cell, ir::Value shift, int round, ir::Value position,
              ir::Value update) const;
  // The copies are `stride` words apart. `update_at` gives the update that has a position.
  ir::Value Total(const Cell& cell, const Extent& copies, const Extent& stride, ir::Value base,
                  const std::function<ir::Value(ir::Value)>& update_at) const;

 private:
  void Atomically(const char* verb, ir::MemoryId memory, ir::Value at, ir::Value value) const;
  void Raise(ir::MemoryId memory, ir::Value at, ir::Value value) const;
  ir::Value FirstWord(const Cell& cell) const;
  void AddFixedPoint(const Cell& cell, ir::Value shift, ir::Value term) const;
  ir::Value FloatSum(ir::Value peak, const std::function<ir::Value(ir::Value)>& limb) const;
  int Precision() const { return scatter_.dtype == kF32 ? 24 : 53; }
  DType LimbType() const { return word_type_ == kU32 ? kI32 : kI64; }

  const Scatter& scatter_;
  bool in_shared_memory_;
  DType word_type_;
  Extent limb_bits_;  // What a term may put into a word, so that the sum cannot overflow it.
  Extent words_ = 1;
};

}  // namespace kiln
