#pragma once

#include <map>
#include <vector>

#include "kiln/codegen/product/cuda/factor.h"

namespace kiln::cuda {

// Neighbouring elements of a computed operand. Each is a term of its own, so that whatever depends
// on its position folds away, as the choice of a byte's half does. Their loads are merged again.
class Run {
 public:
  // Run number kChunkSlot along the axis. Elements past the axis's end are 0.
  Run(Terms& terms, PlanBuilder& plan, TermId value, const SlotExtent& axis, int length);

  int loaded_bytes() const { return loaded_bytes_; }

  // Where a load's element is within a register.
  struct Bits {
    Value word;
    int shift = 0;
  };
  using Loaded = std::map<TermId, Bits>;

  // The two steps are apart so that other work can hide the loads. They share a scalar scope.
  Loaded Load(Scope& scope) const;
  Value Words(Scope& scope, const Loaded& loaded) const;

 private:
  struct WideLoad {
    TermId offset;
    std::vector<TermId> loads;
  };

  void MergeLoads(Terms& terms);

  int loaded_bytes_ = 0;
  std::vector<TermId> elements_;
  std::vector<WideLoad> wide_loads_;
};

}  // namespace kiln::cuda
