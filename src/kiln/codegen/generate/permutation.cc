#include "kiln/codegen/generate/permutation.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/maps.h"
#include "kiln/codegen/generate/sweep_state.h"
#include "kiln/codegen/memory_order.h"

namespace kiln {
namespace {

// Each needs a tile of its own.
constexpr size_t kMostCrossing = 4;

// The axes by the load's strides, if it is contiguous along one and that order is not row-major.
std::optional<std::vector<int>> CrossingOrder(const Terms& terms, const Shape& shape, TermId load) {
  std::vector<int> moving;
  std::vector<int> still;
  std::vector<double> strides(shape.size());
  for (int axis = static_cast<int>(shape.size()) - 1; axis >= 0; --axis) {
    const std::optional<Extent> stride = StrideAlong(terms, terms[load].index, axis);
    strides[axis] = stride ? std::abs(Nominal(*stride)) : HUGE_VAL;
    (strides[axis] == 0 || !stride ? still : moving).push_back(axis);
  }
  std::ranges::stable_sort(moving, {}, [&](int axis) { return strides[axis]; });
  if (std::ranges::is_sorted(moving, std::greater()) || strides[moving[0]] != 1)
    return std::nullopt;
  moving.insert(moving.end(), still.begin(), still.end());
  return moving;
}

std::optional<Permutation> Over(Terms& terms, const std::set<BufferId>& main,
                                const FusedKernel& maps, const Shape& shape) {
  Permutation permutation{shape, MapsOver(terms, maps, shape)};
  for (const TermId load : terms.Find(RootsOf(permutation.stages), TermKind::kLoad)) {
    if (!main.contains(terms[load].id) || permutation.crossing.size() == kMostCrossing) continue;
    const std::optional<std::vector<int>> order = CrossingOrder(terms, shape, load);
    if (order && permutation.crossing.empty()) permutation.read_order = *order;
    if (order == permutation.read_order) permutation.crossing.push_back(load);
  }
  return permutation.crossing.empty() ? std::nullopt : std::optional(permutation);
}

}  // namespace

std::optional<Permutation> FindPermutation(Terms& terms, const PlanBuilder& plan,
                                           const FusedKernel& maps) {
  const Shape& shape = maps.row_shape;
  if (shape.size() < 2 || RunAlong(terms, maps, kRowSlot, maps.rows()) == maps.rows()) {
    return std::nullopt;
  }
  std::set<BufferId> main;
  for (const Access& access : MainAccesses(terms, plan, maps)) main.insert(access.buffer);
  const std::optional<Permutation> apart = Over(terms, main, maps, shape);
  if (!apart) return std::nullopt;
  const Index& offset = terms[apart->crossing[0]].index;
  Shape joined = {shape[0]};
  for (int axis = 1; axis < std::ssize(shape); ++axis) {
    const std::optional<Extent> stride = StrideAlong(terms, offset, axis);
    if (stride && StrideAlong(terms, offset, axis - 1) == *stride * shape[axis]) {
      joined.back() *= shape[axis];
    } else {
      joined.push_back(shape[axis]);
    }
  }
  return joined.size() == shape.size() ? apart : Over(terms, main, maps, joined);
}

TileSides SidesOfTiles(const Terms& terms, const Permutation& permutation) {
  const auto& order = permutation.read_order;
  TileSides sides{{order[0]}, {static_cast<int>(permutation.shape.size()) - 1}};
  const auto length = [&](const std::vector<int>& side) {
    return ElementCount(ExtentsOf(permutation, side));
  };
  const auto grow_read = [&] {
    if (sides.read.size() == order.size()) return false;
    const int next = order[sides.read.size()];
    const bool is_adjacent = std::ranges::all_of(permutation.crossing, [&](TermId load) {
      return StrideAlong(terms, terms[load].index, next) == length(sides.read);
    });
    if (next >= sides.write[0] || !is_adjacent) return false;
    sides.read.insert(sides.read.begin(), next);
    return true;
  };
  const auto grow_write = [&] {
    const int next = sides.write[0] - 1;
    if (next < 0 || std::ranges::count(sides.read, next) > 0) return false;
    sides.write.insert(sides.write.begin(), next);
    return true;
  };
  // Where both sides want one axis, the shorter gets it.
  while (true) {
    const bool is_read_short = IsBelow(length(sides.read), kShortestRun);
    const bool is_write_short = IsBelow(length(sides.write), kShortestRun);
    const bool reads_first =
        is_read_short && Nominal(length(sides.read)) * 2 < Nominal(length(sides.write));
    if (!(reads_first && grow_read()) && !(is_write_short && grow_write()) &&
        !(is_read_short && grow_read())) {
      return sides;
    }
  }
}

Shape ExtentsOf(const Permutation& permutation, std::span<const int> axes) {
  Shape extents;
  for (const int axis : axes) extents.push_back(permutation.shape[axis]);
  return extents;
}

}  // namespace kiln
