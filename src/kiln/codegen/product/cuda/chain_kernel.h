#pragma once

#include <vector>

#include "kiln/codegen/product/cuda/factor.h"

namespace kiln::cuda {

// The operands of chained products, and how they are cut up. A block keeps a tile of each factor
// that lies along m, and streams tiles of those that lie along n.
struct ChainTiling {
  struct Operand {
    Factor factor;
    TileShape tile;
  };
  // A streamed tile, as one product sees it. Attention's gradient takes its queries both as keys
  // and as values.
  struct View {
    size_t stream = 0;
    TileShape tile;
  };

  std::vector<Operand> kept;  // By first product.
  std::vector<Operand> streams;
  std::vector<View> keys;    // By first product.
  std::vector<View> values;  // By second product.
  bool has_engine = false;
  int kept_stages = 1;
  int stages = 2;
  int spare_registers = 0;  // Of a thread, while the first products run.

  int rows() const { return kept[0].tile.outer; }
  int columns() const { return keys[0].tile.outer; }
  int warps() const { return rows() / kStripRows; }
  int SharedSize() const;
};

void LaunchChain(Launcher& launcher, const Chain& chain, const ChainTiling& tiling);

}  // namespace kiln::cuda
