#include "kiln/codegen/generate/cuda/tile_layout.h"

#include <algorithm>
#include <numeric>

#include "kiln/base/rounding.h"
#include "kiln/codegen/tensor/index.h"

namespace kiln {
namespace {

// Widens the box along these axes, innermost first, until it has about `wanted` elements in a row.
void Widen(const Shape& shape, const std::vector<int>& order, int64_t wanted,
           std::vector<int64_t>& box) {
  constexpr int64_t kWholeVectors = 8;
  for (const int axis : order) {
    if (wanted <= 1) return;
    if (IsBelow(shape[axis], wanted * 3 / 2 + 1)) {
      box[axis] = std::max<int64_t>(shape[axis].constant(), 1);
      wanted /= box[axis];
      continue;
    }
    // Equal tiles leave no sliver at the end.
    if (const auto extent = shape[axis].AsConstant()) {
      const int64_t even = CeilDiv(*extent, CeilDiv(*extent, wanted));
      wanted = std::min(wanted < kWholeVectors ? even : RoundUp(even, kWholeVectors), *extent);
    }
    box[axis] = std::max(box[axis], wanted);
    return;
  }
}

TileLayout::Phase PhaseOf(const Shape& shape, const std::vector<int64_t>& box,
                          const std::vector<int>& order, int lanes, int threads) {
  TileLayout::Phase phase;
  bool is_run = true;
  for (const int axis : order) {
    if (box[axis] > 1) {
      std::vector<int>& axes = is_run ? phase.run_axes : phase.line_axes;
      axes.insert(axes.begin(), axis);
      (is_run ? phase.run : phase.lines) *= box[axis];
    }
    is_run = is_run && shape[axis] == box[axis];
  }
  phase.lanes = std::gcd<int64_t>(lanes, phase.run);
  phase.width = std::min<int64_t>(phase.run / phase.lanes, threads);
  phase.height = std::min<int64_t>(threads / phase.width, phase.lines);
  return phase;
}

}  // namespace

TileLayout::TileLayout(const Shape& shape, const std::vector<int>& read_order,
                       const Tiles& schedule)
    : box(shape.size(), 1), strides(shape.size()) {
  std::vector<int> write_order(shape.size());
  std::iota(write_order.rbegin(), write_order.rend(), 0);
  Widen(shape, read_order, schedule.read, box);
  Widen(shape, write_order, schedule.write, box);
  read = PhaseOf(shape, box, read_order, schedule.read_lanes, schedule.block);
  write = PhaseOf(shape, box, write_order, schedule.write_lanes, schedule.block);

  // The tile lies in the read order. The first axis along which writing departs from that gets an
  // odd pitch, which spreads a warp's loads over the banks.
  const int turn = *std::ranges::mismatch(write_order, read_order).in1;
  const int64_t common =
      std::accumulate(box.begin() + turn + 1, box.end(), int64_t{1}, std::multiplies());
  for (const int axis : read_order) {
    if (axis == turn && box[axis] > 1) padded_elements = (padded_elements / common | 1) * common;
    strides[axis] = padded_elements;
    padded_elements *= box[axis];
  }
}

}  // namespace kiln
