#include "kiln/codegen/generate/maps.h"

#include <algorithm>
#include <bit>
#include <map>

#include "kiln/codegen/fusion/binding.h"
#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/segments.h"
#include "kiln/codegen/generate/sweep_state.h"
#include "kiln/codegen/memory_order.h"

namespace kiln {
namespace {

// The maps over `point`, which has an index for each axis of their row shape.
std::vector<Stage> At(Terms& terms, const FusedKernel& maps, const Point& point) {
  Rewriter rewrite(terms, {.axes = {{kRowSlot, Dot(point, DenseStrides(maps.row_shape))}}});
  std::vector<Stage> stages = maps.row_stages;
  for (Stage& stage : stages) stage.Rewrite(rewrite);
  return stages;
}

// The reverse: a kernel of maps that are written over the axes of `shape`.
FusedKernel Flattened(Terms& terms, const Shape& shape, std::vector<Stage> stages) {
  FusedKernel maps{.row_shape = shape, .row_stages = std::move(stages)};
  Substitute(terms, maps, Substitution::Of(terms.Digits(terms.Axis(kRowSlot, maps.rows()), shape)));
  return maps;
}

// The largest float terms that many elements share, but that a GPU thread cannot work out once for
// a whole vector.
std::vector<TermId> RepeatedTerms(const Terms& terms, const Shape& shape,
                                  std::span<const TermId> roots) {
  constexpr int64_t kFewestRepeats = 64;
  constexpr int64_t kLanes = 8;
  const AxisSet last = std::bit_floor(AxesIn(shape));
  const bool has_whole_vectors = CountAlong(shape, last).KnownFactor() % kLanes == 0;
  std::vector<TermId> found;
  terms.Walk(roots, [&](TermId term) {
    const AxisSet axes = terms.AxesOf(term);
    if (axes == 0 || ((axes & last) == 0 && has_whole_vectors)) return false;
    if (IsBelow(CountAlong(shape, ~axes), kFewestRepeats) || !IsFloat(terms[term].dtype))
      return true;
    found.push_back(term);
    return false;
  });
  return found;
}

size_t Conditions(const Terms& terms, std::span<const Stage> stages) {
  return terms.Find(RootsOf(stages), TermKind::kHolds).size();
}

// Cuts an axis into equal pieces, and does the same place in each of them at once.
FusedKernel Merge(Terms& terms, const FusedKernel& maps, size_t axis, int64_t pieces) {
  Shape shape = maps.row_shape;
  const Extent length = shape[axis] = *DivideExactly(shape[axis], pieces);
  std::vector<Stage> stages;
  for (int64_t piece = 0; piece < pieces; ++piece) {
    // With the axes apart, the simplifier sees each one's range.
    Point point = terms.Axes(shape);
    point[axis] = point[axis] + length * piece;
    std::ranges::move(At(terms, maps, point), std::back_inserter(stages));
  }
  return Flattened(terms, shape, std::move(stages));
}

}  // namespace

std::optional<KernelSchedule> MergingView(Terms& terms, const FusedKernel& maps) {
  constexpr int kMostPieces = 4;
  if (Conditions(terms, maps.row_stages) == 0) return std::nullopt;
  for (int axis = static_cast<int>(maps.row_shape.size()); axis-- > 0;) {
    for (int pieces = 2; pieces <= kMostPieces; ++pieces) {
      if (DivideExactly(maps.row_shape[axis], pieces) &&
          Conditions(terms, Merge(terms, maps, axis, pieces).row_stages) == 0) {
        return KernelSchedule{.unrolled_axis = axis + 1, .copies = pieces};
      }
    }
  }
  return std::nullopt;
}

FusedKernel MergeLongPieces(Terms& terms, const FusedKernel& maps) {
  const std::optional<KernelSchedule> view = MergingView(terms, maps);
  if (!view) return maps;
  const int axis = view->unrolled_axis - 1;
  const bool are_short = IsBelow(CountAlong(maps.row_shape, ~(AxisBit(axis) - 1)), kShortestRun);
  return are_short ? maps : Merge(terms, maps, axis, view->copies);
}

std::vector<FusedKernel> TakeOutRepeatedWork(Terms& terms, PlanBuilder& plan, FusedKernel& maps) {
  // Below these, the extra launch costs more than it saves.
  constexpr int64_t kFewestElements = 1 << 22;
  constexpr int kLeastCost = 11;
  if (plan.IsUsuallyBelow(maps.rows(), kFewestElements)) return {};
  const Shape& shape = maps.row_shape;
  std::vector<Stage> stages = MapsOver(terms, maps, shape);
  std::map<AxisSet, Stage> early;
  Substitution reloads;
  for (const TermId term : RepeatedTerms(terms, shape, RootsOf(stages))) {
    if (terms.Cost({&term, 1}) < kLeastCost) continue;
    const Shape own = Restrict(shape, terms.AxesOf(term));
    const DType dtype = terms[term].dtype;
    const Store store{plan.AddTemporary(dtype, ElementCount(own)),
                      Dot(terms.Axes(own), DenseStrides(own))};
    Stage& stage =
        early.try_emplace(terms.AxesOf(term), Stage{.shape = own, .origin = stages[0].origin})
            .first->second;
    stage.values.push_back(term);
    stage.stores.push_back(store);
    reloads.terms[term] = terms.Load(store.buffer, dtype, store.offset);
  }
  if (early.empty()) return {};
  Rewriter reload(terms, reloads);
  for (Stage& stage : stages) stage.Rewrite(reload);
  maps = Flattened(terms, shape, std::move(stages));
  std::vector<FusedKernel> kernels;
  kernels.reserve(early.size());
  for (const auto& [axes, stage] : early) kernels.push_back(Flattened(terms, stage.shape, {stage}));
  return kernels;
}

std::vector<Stage> MapsOver(Terms& terms, const FusedKernel& maps, const Shape& shape) {
  Rewriter rewrite(terms, {.axes = {{kRowSlot, Dot(terms.Axes(shape), DenseStrides(shape))}}});
  std::vector<Stage> stages = maps.row_stages;
  for (Stage& stage : stages) stage.Rewrite(rewrite);
  return stages;
}

FusedKernel AsSweep(Terms& terms, const FusedKernel& original, const KernelSchedule& schedule) {
  const int axis = schedule.unrolled_axis - 1;
  const FusedKernel maps = axis < 0 ? original : Merge(terms, original, axis, schedule.copies);
  Extent length =
      schedule.by_rows != 0 ? RunAlong(terms, maps, kRowSlot, maps.rows()) : maps.rows();
  if (schedule.by_rows == 2) {
    const FusedKernel shortest = AsSweep(terms, maps, {.by_rows = 1});
    length *= RunAlong(terms, shortest, kRowSlot, shortest.rows());
  }
  FusedKernel kernel{.row_shape = {*DivideExactly(maps.rows(), length)},
                     .sweeps = {{.length = length, .stages = maps.row_stages}}};
  const Index position =
      terms.Axis(kRowSlot, kernel.rows()) * length + terms.Axis(kColumnSlot, length);
  Substitute(terms, kernel, {.axes = {{kRowSlot, position}}});
  if (schedule.segments != 0) kernel.sweeps = CutIntoSegments(terms, kernel.sweeps[0]);
  return kernel;
}

FusedKernel AsMaps(Terms& terms, const FusedKernel& kernel) {
  const Sweep& sweep = kernel.sweeps[0];
  Stage all{.shape = {kernel.rows(), sweep.length}};
  for (const Stage& map : sweep.stages) {
    std::ranges::copy(map.values, std::back_inserter(all.values));
    std::ranges::copy(map.stores, std::back_inserter(all.stores));
  }
  all = SplitDividedAxes(terms, std::move(all));
  std::vector<int> order;
  for (int slot = 0; slot < std::ssize(all.shape); ++slot) {
    if (all.shape[slot] != 1) order.push_back(slot);
  }
  std::ranges::stable_sort(order, std::greater(), [&](int slot) {
    return Nominal(StrideAlong(terms, all.stores[0].offset, slot).value_or(0));
  });
  Shape shape;
  Point point(all.shape.size());
  for (const int slot : order) {
    point[slot] = terms.Axis(shape.size(), all.shape[slot]);
    shape.push_back(all.shape[slot]);
  }
  Rewriter reorder(terms, Substitution::Of(point));
  all.Rewrite(reorder);
  std::vector<Stage> maps = sweep.stages;
  size_t next = 0;
  for (Stage& map : maps) {
    for (size_t i = 0; i < map.values.size(); ++i, ++next) {
      map.values[i] = all.values[next];
      map.stores[i] = all.stores[next];
    }
  }
  return Flattened(terms, shape, std::move(maps));
}

}  // namespace kiln
