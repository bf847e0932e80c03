#include "kiln/codegen/generate/maps.h"

#include <algorithm>
#include <bit>
#include <map>

#include "kiln/codegen/generate/accesses.h"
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

// Cuts the last axis into equal pieces, and does the same place in each of them at once.
FusedKernel Merge(Terms& terms, const FusedKernel& maps, int64_t pieces) {
  Shape shape = maps.row_shape;
  const Extent length = shape.back() = *DivideExactly(shape.back(), pieces);
  std::vector<Stage> stages;
  for (int64_t piece = 0; piece < pieces; ++piece) {
    // With the axes apart, the simplifier sees each one's range.
    Point point = terms.Axes(shape);
    point.back() = point.back() + length * piece;
    std::ranges::move(At(terms, maps, point), std::back_inserter(stages));
  }
  return Flattened(terms, shape, std::move(stages));
}

}  // namespace

FusedKernel MergePieces(Terms& terms, const FusedKernel& maps) {
  constexpr int64_t kMostPieces = 4;
  if (maps.row_shape.empty() || Conditions(terms, maps.row_stages) == 0) return maps;
  for (int64_t pieces = 2; pieces <= kMostPieces; ++pieces) {
    if (!DivideExactly(maps.row_shape.back(), pieces)) continue;
    FusedKernel merged = Merge(terms, maps, pieces);
    if (Conditions(terms, merged.row_stages) == 0) return merged;
  }
  return maps;
}

std::vector<FusedKernel> TakeOutRepeatedWork(Terms& terms, PlanBuilder& plan, FusedKernel& maps) {
  // Below these, the extra launch costs more than it saves.
  constexpr int64_t kFewestElements = 1 << 22;
  constexpr int kLeastCost = 11;
  if (IsBelow(maps.rows(), kFewestElements)) return {};
  const Shape& shape = maps.row_shape;
  std::vector<Stage> stages = At(terms, maps, terms.Axes(shape));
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

bool CopiesPickedRows(Terms& terms, const FusedKernel& maps) {
  constexpr int kLargestCost = 40;
  const int last = static_cast<int>(maps.row_shape.size()) - 1;
  if (last < 1 || IsBelow(maps.row_shape.back(), 3)) return false;
  const std::vector<TermId> roots = RootsOf(At(terms, maps, terms.Axes(maps.row_shape)));
  return terms.Cost(roots, AxisBit(last)) <= kLargestCost &&
         std::ranges::any_of(terms.Find(roots, TermKind::kLoad), [&](TermId load) {
           const std::optional<Extent> stride = StrideAlong(terms, terms[load].index, last);
           return terms.IsPicked(load) && (stride == 1 || stride == 2);
         });
}

FusedKernel UnrollLastAxis(Terms& terms, const FusedKernel& maps) {
  if (maps.row_shape.size() < 2) return maps;
  const Extent& length = maps.row_shape.back();
  const bool wraps = length != 1 && RunAlong(terms, maps, kRowSlot, maps.rows()) == length;
  const bool is_worthwhile =
      wraps && !IsBelow(maps.rows(), 1024) && CanUnroll(terms, length, maps.row_stages);
  return is_worthwhile ? Merge(terms, maps, length.constant()) : maps;
}

std::optional<Transposition> FindTransposition(Terms& terms, const PlanBuilder& plan,
                                               const FusedKernel& maps) {
  constexpr size_t kMostCrossing = 4;
  const Shape& shape = maps.row_shape;
  const int last = static_cast<int>(shape.size()) - 1;
  if (last < 1 || IsBelow(maps.rows(), 1024)) return std::nullopt;
  const std::vector<Stage> apart = At(terms, maps, terms.Axes(shape));
  const auto crosses = [&](TermId load, int read_slot, int write_slot) {
    const Term& term = terms[load];
    const std::optional<Extent> jump = StrideAlong(terms, term.index, write_slot);
    return StrideAlong(terms, term.index, read_slot) == 1 && jump && !IsBelow(*jump, 9) &&
           Nominal(plan.ElementsOf(term.id)) * 64 >= Nominal(maps.rows());
  };
  const std::vector<TermId> loads = terms.Find(RootsOf(apart), TermKind::kLoad);
  for (int axis = last - 1; axis >= 0; --axis) {
    const auto found =
        std::ranges::find_if(loads, [&](TermId load) { return crosses(load, axis, last); });
    if (found == loads.end()) continue;
    // Axes that the load keeps together, such as an image's height and width, count as one.
    const auto joins_next = [&](int slot) {
      const std::optional<Extent> next = StrideAlong(terms, terms[*found].index, slot + 1);
      return next && StrideAlong(terms, terms[*found].index, slot) == *next * shape[slot + 1];
    };
    int first_read = axis;
    while (first_read > 0 && joins_next(first_read - 1)) --first_read;
    int first_write = last;
    while (first_write - 1 > axis && joins_next(first_write - 1)) --first_write;

    const auto range = [&](int begin, int end) {
      return Shape(shape.begin() + begin, shape.begin() + end);
    };
    const Shape read_shape = range(first_read, axis + 1);
    const Shape write_shape = range(first_write, last + 1);
    Shape batch_shape = range(0, first_read);
    std::ranges::move(range(axis + 1, first_write), std::back_inserter(batch_shape));
    Transposition result{ElementCount(batch_shape), ElementCount(read_shape),
                         ElementCount(write_shape)};
    if (IsBelow(result.read_length, kShortestTransposedSide) ||
        IsBelow(result.write_length, kShortestTransposedSide))
      continue;

    const auto digits = [&](int slot, const Shape& part) {
      return terms.Digits(terms.Axis(slot, ElementCount(part)), part);
    };
    Point point = digits(kRowSlot, batch_shape);
    const Point read = digits(Transposition::kReadSlot, read_shape);
    point.insert(point.begin() + first_read, read.begin(), read.end());
    std::ranges::move(digits(Transposition::kWriteSlot, write_shape), std::back_inserter(point));
    result.stages = At(terms, maps, point);
    for (const TermId load : terms.Find(RootsOf(result.stages), TermKind::kLoad)) {
      if (result.crossing.size() < kMostCrossing &&
          crosses(load, Transposition::kReadSlot, Transposition::kWriteSlot)) {
        result.crossing.push_back(load);
      }
    }
    if (!result.crossing.empty()) return result;
  }
  return std::nullopt;
}

VectorizedTransposition Vectorize(Terms& terms, PlanBuilder& plan,
                                  const Transposition& transposition, int read_lanes,
                                  int write_lanes) {
  Rewriter for_reading(terms,
                       {.axes = {{Transposition::kReadSlot,
                                  Chunked(terms, plan, transposition.read_length, read_lanes)}}});
  Rewriter for_writing(terms,
                       {.axes = {{Transposition::kWriteSlot,
                                  Chunked(terms, plan, transposition.write_length, write_lanes)}}});
  VectorizedTransposition result{.stages = transposition.stages};
  for (Stage& stage : result.stages) stage.Rewrite(for_writing);
  for (const TermId load : transposition.crossing) {
    result.reads.push_back(for_reading(load));
    result.uses.push_back(for_writing(load));
  }
  return result;
}

}  // namespace kiln
