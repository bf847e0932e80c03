#include "kiln/codegen/schedule/maps.h"

#include <algorithm>

#include "kiln/codegen/fusion/layout_rules.h"
#include "kiln/codegen/schedule/accesses.h"
#include "kiln/codegen/schedule/sweep_state.h"

namespace kiln {
namespace {

// The maps over `point`, which has an index for each axis of their row shape.
std::vector<Stage> At(Terms& terms, const FusedKernel& maps, const Point& point) {
  Rewriter rewrite(terms, {.axes = {{kRowSlot, Dot(point, DenseStrides(maps.row_shape))}}});
  std::vector<Stage> stages = maps.row_stages;
  for (Stage& stage : stages) stage.Rewrite(rewrite);
  return stages;
}

size_t Conditions(const Terms& terms, std::span<const Stage> stages) {
  return terms.Find(RootsOf(stages), TermKind::kHolds).size();
}

// Cuts the last axis into equal pieces, and does the same place in each of them at once.
FusedKernel Merge(Terms& terms, const FusedKernel& maps, int64_t pieces) {
  FusedKernel merged{.row_shape = maps.row_shape};
  const Extent length = merged.row_shape.back() = *DivideExactly(maps.row_shape.back(), pieces);
  for (int64_t piece = 0; piece < pieces; ++piece) {
    // With the axes apart, the simplifier sees each one's range.
    Point point = terms.Axes(merged.row_shape);
    point.back() = point.back() + length * piece;
    std::ranges::move(At(terms, maps, point), std::back_inserter(merged.row_stages));
  }
  Substitute(terms, merged,
             Substitution::Of(terms.Digits(terms.Axis(kRowSlot, merged.rows()), merged.row_shape)));
  return merged;
}

}  // namespace

FusedKernel MergeHalves(Terms& terms, const FusedKernel& maps) {
  if (maps.row_shape.empty() || Conditions(terms, maps.row_stages) == 0) return maps;
  if (!DivideExactly(maps.row_shape.back(), 2)) return maps;
  const FusedKernel merged = Merge(terms, maps, 2);
  return Conditions(terms, merged.row_stages) == 0 ? merged : maps;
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
  constexpr int64_t kShortestSide = 12;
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
    if (IsBelow(result.read_length, kShortestSide) || IsBelow(result.write_length, kShortestSide))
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
