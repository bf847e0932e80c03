#pragma once

#include "kiln/codegen/product/cuda/factor.h"

namespace kiln::cuda {

// Attention's operands, and how they are cut up. A block takes `queries` of them, a strip for each
// warp, and goes through one of `parts` parts of their keys.
struct AttentionTiling {
  Factor queries;
  Factor keys;
  Factor values;
  bool has_engine = false;
  int weight_pieces = 1;  // An f32 weight is the sum of three bf16 ones.
  TileShape query_tile;
  TileShape key_tile;
  TileShape value_tile;
  int query_stages = 1;
  int stages = 2;
  Extent parts = 1;

  int warps() const { return query_tile.outer / kStripRows; }
  int SharedSize() const;
};

void LaunchAttention(Launcher& launcher, const Attention& attention, const AttentionTiling& tiling);

}  // namespace kiln::cuda
