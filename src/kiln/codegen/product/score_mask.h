#pragma once

#include "kiln/codegen/product/product.h"

namespace kiln {

// Positions [begin, end), as scalars that are both i32 or both i64.
struct Span {
  ir::Value begin;
  ir::Value end;
};

// What a mask says of whole tiles of scores. One that follows from positions, as from `iota`,
// `triu` or `tril`, is bounded by arithmetic. For one that reads data, a launch first fills a
// table.
//
// Every answer is conservative. A scope must have kBatchSlot bound, and spans must not be empty;
// they may run past the end of their axis. With a table, they must lie within one tile.
class ScoreMask {
 public:
  struct Tile {
    int queries = 0;
    int keys = 0;
  };
  ScoreMask(Launcher& launcher, const Attention& attention, const Tile& tile);
  ScoreMask(Launcher& launcher, const Chain& chain, const Tile& tile);

  const Tile& tile() const { return tile_; }
  bool has_table() const { return entry_.has_value(); }
  // Where this is false, the score is -inf, or every weight 0. It is Terms::kTrue if there is no
  // such mask.
  TermId live() const { return live_; }
  // Attention's score wherever live() holds.
  TermId unmasked() const { return unmasked_; }

  // The keys outside which all of these queries are masked. 0 <= begin <= end <= n, in the dtype of
  // `queries`. It is the same in every thread that passes the same queries.
  Span Keys(Scope& scope, Span queries) const;
  // Whether live() holds all over a tile, so that unmasked() will do.
  ir::Value IsWhole(Scope& scope, Span queries, Span keys) const;
  // Whether it holds nowhere in a tile. This finds the gaps within Keys().
  ir::Value IsEmpty(Scope& scope, Span queries, Span keys) const;

 private:
  void Hide(Launcher& launcher, TermId hidden);
  std::optional<TermId> EntryFromBlocks(Terms& terms, const Point& corner) const;
  TermId EntryOfScore(Terms& terms, const Point& corner, const Index& number) const;
  void FillTable(Launcher& launcher);
  void FindEnds(Launcher& launcher, BufferId table, const Shape& tiles, const Point& place);
  ir::Value Has(Scope& scope, Span queries, Span keys, int64_t bit) const;

  const Product& shape_;
  Tile tile_;
  std::optional<TermId> entry_;  // Of the table, with a tile's numbers in kMSlot and kNSlot.
  // For the tile of queries in kMSlot: minus its first live tile of keys, and one past its last.
  std::vector<TermId> ends_;
  TermId live_ = Terms::kTrue;
  TermId unmasked_ = 0;
  TermId surely_live_ = Terms::kTrue;  // Both as SufficientFor() gives them.
  TermId surely_masked_ = Terms::kFalse;
};

}  // namespace kiln
