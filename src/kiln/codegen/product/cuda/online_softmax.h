#pragma once

#include <vector>

#include "kiln/codegen/product/cuda/multiply.h"
#include "kiln/codegen/product/score_mask.h"

namespace kiln::cuda {

// Attention's scores, with lanes for the two neighbouring keys that a thread has of a fragment.
struct PairedScores {
  PairedScores(Terms& terms, PlanBuilder& plan, const Attention& attention);

  const Terms& terms;
  const Attention& attention;
  ScoreMask mask;
  TermId unmasked = 0;
  TermId live = 0;
};

// The running softmax of one warp's strip of queries. Its vectors have a lane for each of the
// thread's two rows.
class OnlineSoftmax {
 public:
  OnlineSoftmax(KernelBuilder& b, const PairedScores& scores, Value batch, Value first_query);

  // Turns a tile's products into weights that are not yet normalised. Gives the factors by which
  // the sums of earlier tiles must shrink.
  Value Update(const Sums& products, Value first_key) const;

  Value largest() const { return largest_.Get(); }
  Value Total() const;

 private:
  void Score(const Sums& products, Value first_key) const;

  KernelBuilder& b_;
  const PairedScores& scores_;
  Value batch_;
  Value first_query_;
  ir::Variable largest_;
  ir::Variable own_total_;
};

// What to subtract from scores before `exp`: their largest, unless they are all -inf.
Value ShiftOf(Value largest);
// Multiplies each of the thread's two rows by its factor.
void ScaleRows(const Sums& sums, Value factors);

}  // namespace kiln::cuda
