#pragma once

#include <functional>
#include <map>
#include <optional>
#include <unordered_map>

#include "kiln/codegen/tensor/terms.h"

namespace kiln {

// Changes made all at once. What they put in is not rewritten again.
struct Substitution {
  // Replaces slots 0, 1, ... by the point's indices.
  static Substitution Of(const Point& point);

  std::map<int, Index> axes;  // By slot.
  std::map<SymbolId, Extent> symbols;
  std::map<TermId, TermId> terms;
  // Where this is false, nothing is loaded and nothing faults, so indices may be out of range.
  TermId guard = Terms::kTrue;
  // Sees each load after the other changes, and gives what stands in its place.
  std::function<TermId(TermId)> load;
};

// Rebuilds terms under a substitution, simplifying as it goes. It recurses, which is safe because
// lowering and fusion cap the size of a term.
class Rewriter {
 public:
  Rewriter(Terms& terms, Substitution substitution);

  TermId operator()(TermId term);
  Index operator()(const Index& index);
  Extent operator()(const Extent& extent);

 private:
  const Index& Atom(TermId atom);

  Terms& terms_;
  Substitution substitution_;
  AxisSet changed_axes_ = 0;
  bool changes_only_axes_;
  std::unordered_map<TermId, TermId> values_;
  std::unordered_map<TermId, Index> atoms_;
};

}  // namespace kiln
