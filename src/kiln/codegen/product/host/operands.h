#pragma once

#include <optional>

#include "kiln/codegen/product/host/register_tile.h"
#include "kiln/codegen/product/score_mask.h"

// How the host's products read their operands.
namespace kiln {

// If most of what the term reads is contiguous along the axis: how many neighbouring elements come
// from one that is stored. That is 2 for 4-bit values in bytes, and otherwise mostly 1.
std::optional<int> PhasesAlong(Launcher& launcher, TermId term, const SlotExtent& axis);

// The term with lanes along an axis. With several phases, the lanes hold every `phases`-th element.
TermId WithLanes(Launcher& launcher, TermId term, const SlotExtent& axis, int lanes, int phases = 1,
                 int phase = 0);

// Whether the term is a load that moves by a fixed stride along the slot.
bool IsStridedLoad(const Terms& terms, TermId term, int slot);

// The product's a, as a load that is cheap to make one element at a time. If it has to be stored
// first, that happens only when the product `runs`.
TermId ReadableLeftOperand(Launcher& launcher, const Product& product, const Extent& runs);

// Scopes for the parts of a tile. Past the end of the axis, they repeat its last row or chunk.
Scope AtRow(const Scope& outer, const SlotExtent& axis, ir::Value first, int row, int tile_rows,
            bool starts_anywhere = false);
Scope AtChunk(const Scope& outer, const Extent& length, ir::Value first, int vector,
              int tile_vectors);

// Asks for the line that holds most of what a term reads at a position, which may be out of range.
class Prefetcher {
 public:
  Prefetcher(Launcher& launcher, TermId term);
  void operator()(Scope& scope) const;

 private:
  BufferId buffer_ = 0;
  std::optional<TermId> offset_;
};

// Copies an operand into panels. Each is one tile wide along `across`, and holds one row of vectors
// for each position along `depth`.
class Packer {
 public:
  Packer(Launcher& launcher, TermId term, SlotExtent across, SlotExtent depth,
         const TileShape& tile);

  // The depth is packed in steps of this many, which must divide its beginning.
  int64_t step() const { return phases_ ? *phases_ * tile_.lanes : 1; }
  // Fills `memory` with these panels, each with room for a depth of `capacity`.
  void Pack(const Scope& outer, ir::MemoryId memory, const Extent& capacity, Span panels,
            Span depth) const;

 private:
  // Where a panel's row at a depth goes.
  using Place = std::function<ir::Value(ir::Value panel, ir::Value at)>;

  void CopyLines(const Scope& outer, ir::MemoryId memory, const Place& place, Span panels,
                 Span depth) const;
  void CopyChunks(const Scope& outer, ir::MemoryId memory, const Place& place, Span panels,
                  Span depth) const;
  void TurnSquares(const Scope& outer, ir::MemoryId memory, const Place& place, Span panels,
                   Span depth) const;
  // Calls `store` for each vector of a square of the operand, with its distance along the depth.
  void TurnSquare(const Scope& chunk, ir::Value first_row,
                  const std::function<void(ir::Value, ir::Value)>& store) const;

  SlotExtent across_;
  SlotExtent depth_;
  TileShape tile_;
  std::optional<int> phases_;  // Set if the lanes are read along the depth, and then turned.
  std::vector<TermId> reads_;  // By phase.
};

}  // namespace kiln
