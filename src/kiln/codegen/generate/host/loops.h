#pragma once

#include <functional>
#include <map>

#include "kiln/codegen/generate/launcher.h"
#include "kiln/codegen/generate/scope.h"

// What the host's generators share.
namespace kiln {

// Whether runs of stores that take turns would leave lines half written, which a core may then send
// to memory in parts.
inline bool AreCrowded(size_t runs, int vector_bytes) {
  return runs > 1 && vector_bytes < kLineBytes;
}

// Visits chunks [first, last) of an axis of `length`. Only the ragged last chunk is masked.
void ForChunks(const Scope& outer, const Extent& length, ir::Value first, ir::Value last,
               const std::function<void(Scope&, ir::Value chunk)>& body, bool reverse = false);

// Decides which of a kernel's stores bypass the cache, and whether its loads are prefetched.
class Streaming {
 public:
  Streaming(Launcher& launcher, const FusedKernel& kernel);

  // False if the data is known to be small enough to be in the cache already.
  bool IsWorthPrefetching() const { return prefetches_; }
  bool MayStream(BufferId buffer) const { return streamed_.contains(buffer); }
  // For a loop that moves to the next column after each vector: streams only whole lines, since the
  // processor would send each part of a line to memory by itself.
  void SpareSplitLines(Launcher& launcher, const FusedKernel& kernel, int lanes);
  // Likewise where only a chance row starts at a line.
  void SpareCrookedRows(Launcher& launcher, const FusedKernel& kernel);
  // And where short runs of rows start anywhere in a line.
  void SpareCrookedRuns(const PlanBuilder& plan, const Extent& run);
  // And where a sweep writes several runs at once, which are crowded or out of step.
  void SpareParallelRuns(const Launcher& launcher, const Sweep& sweep, int lanes);
  // For stores that each cover only a part of such a run.
  void RequireWholeLines(PlanBuilder& plan, const Extent& run);
  void Write(Scope& scope, std::span<const PendingStore> stores) const;
  void Finish(KernelBuilder& builder) const;

 private:
  bool prefetches_;
  std::map<BufferId, Extent> streamed_;  // At the launches for which this is 1.
};

}  // namespace kiln
