#pragma once

#include <vector>

#include "kiln/codegen/generate/monoid.h"

namespace kiln {

// One tuple for each of `slots`, in shared memory.
class SharedTuples {
 public:
  SharedTuples(const Tuple& like, int slots);

  void Put(ir::Value slot, const Tuple& values) const;
  Tuple Get(ir::Value slot) const;
  // Folds `count` slots that are `stride` apart, in the same order in every thread.
  Tuple Fold(Monoid monoid, ir::Value first, int count, int stride = 1) const;
  // Writes scalars to a slot of another block of the cluster.
  void PutRemote(ir::Value block, ir::Value slot, const Tuple& values) const;

 private:
  ir::Access AccessTo(const ir::Builder& b, size_t i) const;

  int lanes_;
  std::vector<ir::MemoryId> memories_;
};

}  // namespace kiln
