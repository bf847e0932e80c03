#pragma once

#include <cstdint>
#include <vector>

#include "kiln/base/extent.h"
#include "kiln/codegen/generate/schedule.h"

namespace kiln {

// What a Tiles schedule means for a shape. A tile is a box, with a side along each axis.
struct TileLayout {
  // Reading or writing goes through the box as lines, each of them a run of adjacent elements.
  struct Phase {
    std::vector<int> run_axes;  // Outermost first. Only the first may be cut by the box.
    std::vector<int> line_axes;
    int64_t run = 1;
    int64_t lines = 1;
    int lanes = 1;
    int width = 1;   // Threads along a run.
    int height = 1;  // Lines that a block takes at once.
  };

  TileLayout(const Shape& shape, const std::vector<int>& read_order, const Tiles& schedule);

  std::vector<int64_t> box;
  std::vector<int64_t> strides;  // In shared memory.
  int64_t padded_elements = 1;
  Phase read;
  Phase write;
};

}  // namespace kiln
