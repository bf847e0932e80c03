#pragma once

#include <functional>
#include <optional>

#include "kiln/codegen/product/cuda/multiply.h"
#include "kiln/codegen/product/score_mask.h"

namespace kiln::cuda {

// Attention's scores, with lanes for the two neighbouring keys that a thread has of a fragment.
struct PairedScores {
  PairedScores(Launcher& launcher, const Attention& attention, const ScoreMask::Tile& tile);

  const Terms& terms;
  const Attention& attention;
  ScoreMask mask;
  TermId live = 0;
  TermId weight = 0;
  // Where live, the score is `unscaled`, or that times or over a `scale` which all of a tile
  // shares. Scaling then joins the multiply-add before `exp`.
  TermId unscaled = 0;
  std::optional<TermId> scale;
  Op scaling = Op::kMul;
  // A tanh through which alone the products reach the score. A soft cap mostly keeps it near 0.
  std::optional<TermId> cap;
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
  // Replaces each pair by what `change` makes of it, given its scope and its first key.
  using Change = std::function<Value(Scope&, Value, Value)>;
  void ChangePairs(const Sums& tile, Value first_key, const Change& change) const;
  void Score(const Sums& products, Value first_key) const;
  Value Scale(const Sums& scores) const;
  void Mask(const Sums& scores, Value first_key) const;
  Scope BatchScope() const;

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
