#pragma once

#include <optional>

#include "kiln/codegen/product/cuda/tiling.h"

namespace kiln::cuda {

// What a warp's sums of one run of terms are worth, as they join its totals.
class Subtotal {
 public:
  // Loads the scales, if the product has any. The run starts at `term`, and the warp's strips lie
  // `pitch` rows apart.
  Subtotal(KernelBuilder& b, Terms& terms, const Multiplication& product, const Sums& sums,
           const Corner& corner, int pitch, Value term);

  void AddTo(const Sums& totals);

 private:
  const Sums& sums_;
  int pitch_;
  TermId scale_ = 0;
  Scope tile_;
  std::optional<FragmentScopes> scopes_;
};

}  // namespace kiln::cuda
