#pragma once

#include "kiln/codegen/product/cuda/staged_copy.h"

namespace kiln::cuda {

// A warp group copies tiles of a factor for which GatheredRow holds. Each lane works out where one
// row starts, and hands that to the lanes that copy it, so an index is loaded once.
class RowGatherer {
 public:
  // For the tiles of one task, of which this is the first.
  RowGatherer(KernelBuilder& b, Terms& terms, const Factor& factor, const TileShape& shape,
              const TileOrigin& first);

  // Starts the copies of the next tile along the depth.
  void Copy(const Tile& tile, Value depth) const;

 private:
  // For each of the lane's rows, if the tile's first is this one.
  std::vector<Scope> RowScopes(Value first) const;
  Value StartOfRow(Scope& scope) const;

  KernelBuilder& b_;
  const Terms& terms_;
  const Factor& factor_;
  TileOrigin origin_;
  TermId start_;
  int warp_rows_;
  Value own_first_;  // The warp's first row, in a tile.
  std::vector<ir::Variable> starts_;
};

}  // namespace kiln::cuda
