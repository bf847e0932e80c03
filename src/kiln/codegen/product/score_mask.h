#pragma once

#include "kiln/codegen/product/product.h"

namespace kiln {

// Positions [begin, end), as scalars that are both i32 or both i64.
struct Span {
  ir::Value begin;
  ir::Value end;
};

// The part of attention's mask that depends on positions alone, as one made from `iota`, `triu` or
// `tril` does. Every answer is conservative. A scope must have kBatchSlot bound, and spans must not
// be empty; they may run past the end of their axis.
class ScoreMask {
 public:
  ScoreMask(Terms& terms, const Attention& attention);

  // Where this is false, the score is -inf. It is Terms::kTrue if there is no such mask.
  TermId live() const { return live_; }
  // The score wherever live() holds.
  TermId unmasked() const { return unmasked_; }

  // The keys outside which all of these queries are masked. 0 <= begin <= end <= n, in the dtype of
  // `queries`. It is the same in every thread that passes the same queries.
  Span Keys(Scope& scope, Span queries) const;
  // Whether live() holds all over a tile, so that unmasked() will do.
  ir::Value IsWhole(Scope& scope, Span queries, Span keys) const;
  // Whether it holds nowhere in a tile. This finds the gaps within Keys().
  ir::Value IsEmpty(Scope& scope, Span queries, Span keys) const;

 private:
  Extent query_count_;
  Extent key_count_;
  TermId live_ = Terms::kTrue;
  TermId unmasked_;
  TermId surely_live_ = Terms::kTrue;  // Both as SufficientFor() gives them.
  TermId surely_masked_ = Terms::kFalse;
};

}  // namespace kiln
