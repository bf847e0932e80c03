#include "kiln/codegen/memory_order.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace kiln {
namespace {

// As StrideAlong, where an index that picks a row may change from one run of the slot to the next.
std::optional<Extent> StrideWithinRuns(const Terms& terms, Index offset, int slot) {
  std::erase_if(offset.addends, [&](const Index::Addend& addend) {
    bool steps = false;
    terms.Walk({&addend.atom, 1}, [&](TermId id) {
      steps = steps || (terms[id].kind == TermKind::kAxis && terms[id].id == slot);
      return terms[id].kind != TermKind::kQuotient;
    });
    return !steps;
  });
  return StrideAlong(terms, offset, slot);
}

}  // namespace

std::vector<int> MemoryOrder(const Terms& terms, const Shape& shape,
                             std::span<const TermId> values) {
  std::vector<int> slots;
  for (int slot = static_cast<int>(shape.size()) - 1; slot >= 0; --slot) {
    if (shape[slot] != 1) slots.push_back(slot);
  }
  const std::vector<TermId> loads = FullLoads(terms, shape, values);
  if (loads.empty()) return slots;
  std::ranges::stable_sort(slots, {}, [&](int slot) {
    const std::optional<Extent> stride = StrideAlong(terms, terms[loads[0]].index, slot);
    return stride && *stride != 0 ? std::abs(Nominal(*stride)) : HUGE_VAL;
  });
  return slots;
}

Index OffsetInOrder(Terms& terms, const Shape& shape, std::span<const int> order) {
  Index offset;
  Extent stride = 1;
  for (const int slot : order) {
    offset = offset + terms.Axis(slot, shape[slot]) * stride;
    stride *= shape[slot];
  }
  return offset;
}

int ScatteredBytes(const Terms& terms, const PlanBuilder& plan, const Stage& stage, AxisSet axes,
                   int slot) {
  std::vector<Store> accesses;
  for (const TermId load : terms.Find(stage.values, TermKind::kLoad)) {
    accesses.push_back({static_cast<BufferId>(terms[load].id), terms[load].index});
  }
  const auto size = [&](const Store& access) { return Nominal(plan.ElementsOf(access.buffer)); };
  const double points = Nominal(ElementCount(stage.shape));
  // A scan's prefixes may never be stored, so they count only if all its loads are small.
  const bool loads_little =
      std::ranges::all_of(accesses, [&](const Store& load) { return size(load) * 8 < points; });
  if (stage.kind == Stage::Kind::kMap || loads_little)
    std::ranges::copy(stage.stores, std::back_inserter(accesses));
  std::erase_if(accesses,
                [&](const Store& access) { return (terms.AxesOf(access.offset) & axes) != axes; });
  double largest = 0;
  for (const Store& access : accesses) largest = std::max(largest, size(access));
  largest = std::min(largest, points);

  int bytes = 0;
  for (const Store& access : accesses) {
    // A small operand stays in the cache, however it is read. A stride of 2 is a part of a complex
    // number.
    const std::optional<Extent> stride = StrideWithinRuns(terms, access.offset, slot);
    const bool is_scattered = !stride || !IsBelow(*stride, 3) || stride->constant() < -2;
    if (is_scattered && size(access) * 8 >= largest)
      bytes += SizeOf(plan.ElementType(access.buffer));
  }
  return bytes;
}

std::vector<TermId> FullLoads(const Terms& terms, const Shape& shape,
                              std::span<const TermId> values) {
  const AxisSet all = AxesIn(shape);
  std::vector<TermId> loads = terms.Find(values, TermKind::kLoad);
  std::erase_if(loads, [&](TermId load) { return (terms.AxesOf(load) & all) != all; });
  return loads;
}

std::vector<TermId> TurnedLoads(const Terms& terms, const Shape& shape,
                                std::span<const TermId> values) {
  const int last = std::bit_width(AxesIn(shape)) - 1;
  if (last < 1 || IsBelow(shape[last], kShortestTransposedSide)) return {};
  std::vector<TermId> loads = FullLoads(terms, shape, values);
  std::erase_if(loads, [&](TermId load) {
    const std::optional<Extent> jump = StrideAlong(terms, terms[load].index, last);
    if (!jump || IsBelow(*jump, kShortestTransposedSide)) return true;
    for (int slot = 0; slot < last; ++slot) {
      if (StrideAlong(terms, terms[load].index, slot) == 1) return false;
    }
    return true;
  });
  return loads;
}

}  // namespace kiln
