#include "kiln/codegen/generate/segments.h"

#include <set>

#include "kiln/codegen/generate/sweep_state.h"

namespace kiln {
namespace {

// Each segment has its own copy of the code. Beside more work than this, masks cost little.
constexpr int kLargestCost = 80;
constexpr size_t kMostSegments = 4;

}  // namespace

std::vector<Sweep> CutIntoSegments(Terms& terms, const Sweep& maps) {
  const std::vector<TermId> roots = RootsOf(maps.stages);
  if (!maps.length.IsConstant() || terms.Cost(roots) > kLargestCost) return {maps};
  const Index column = terms.Axis(kColumnSlot, maps.length);
  std::set<int64_t> ends = {maps.length.constant()};
  for (const TermId id : terms.Find(roots, TermKind::kHolds)) {
    const Index& index = terms[id].index;
    for (const Index& seam : {column - index, column + index + 1}) {
      if (!seam.IsConstant()) continue;
      const int64_t end = seam.constant.AsConstant().value_or(0);
      if (end > 0 && end < maps.length.constant()) ends.insert(end);
    }
  }
  if (ends.size() == 1 || ends.size() > kMostSegments) return {maps};

  std::vector<Sweep> segments;
  int64_t start = 0;
  for (const int64_t end : ends) {
    Sweep& segment = segments.emplace_back(end - start, false, maps.stages);
    Rewriter rewrite(terms,
                     {.axes = {{kColumnSlot, terms.Axis(kColumnSlot, end - start) + start}}});
    for (Stage& stage : segment.stages) stage.Rewrite(rewrite);
    start = end;
  }
  return segments;
}

}  // namespace kiln
