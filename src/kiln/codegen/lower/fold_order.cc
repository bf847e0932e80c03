#include "kiln/codegen/lower/fold_order.h"

#include <algorithm>
#include <cmath>

#include "kiln/codegen/memory_order.h"

namespace kiln {
namespace {

constexpr int64_t kHostLanes = 16;

// With fewer, the partial results are not much smaller than the input.
constexpr int64_t kFewestOuter = 16;

// The axes that are not 1, innermost in memory first.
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

}  // namespace

AxisSet AxesToFoldFirst(const Lowering& lowering, const Shape& shape, AxisSet folded,
                        std::span<const TermId> values) {
  const Terms& terms = lowering.terms;
  const std::vector<int> order = MemoryOrder(terms, shape, values);
  AxisSet inner = 0;
  for (const int slot : order) {
    if ((folded & AxisBit(slot)) == 0) break;
    inner |= AxisBit(slot);
  }
  if (inner == 0) return 0;
  const auto would_gather = [&](const Extent& run) {
    return !lowering.plan.target().is_cuda() && run.KnownFactor() % kHostLanes != 0 &&
           !IsBelow(run, kHostLanes);
  };

  // A kept axis parts the folded ones, as an image's channels do.
  if (const AxisSet outer = folded & AxesIn(shape) & ~inner) {
    const Extent run = CountAlong(shape, inner);
    if (IsBelow(run, kShortestRun) && !IsBelow(CountAlong(shape, outer), kFewestOuter))
      return outer;
    return would_gather(run) ? inner : 0;
  }
  // A fold of many rows that uses a result for each, as a loss does, can join the kernel of those.
  const AxisSet columns = AxisBit(order[0]);
  if (IsBelow(shape[order[0]], kShortestRun)) return 0;
  const bool has_row_values =
      std::ranges::any_of(terms.Find(values, TermKind::kLoad), [&](TermId load) {
        const AxisSet axes = terms.AxesOf(load) & inner;
        return axes != 0 && (axes & columns) == 0 &&
               (!lowering.plan.IsInput(terms[load].id) || would_gather(shape[order[0]]));
      });
  return has_row_values ? columns : 0;
}

std::optional<TermId> UnrolledFold(Terms& terms, const Shape& shape, AxisSet folded, Monoid monoid,
                                   std::span<const TermId> values) {
  constexpr int64_t kMostElements = 4;
  constexpr int kLargestCost = 40;
  // Each of these has one value.
  constexpr std::array<std::pair<Monoid, Op>, 4> kOps = {{{Monoid::kAdd, Op::kAdd},
                                                          {Monoid::kMul, Op::kMul},
                                                          {Monoid::kMin, Op::kMinimum},
                                                          {Monoid::kMax, Op::kMaximum}}};
  const auto* op = std::ranges::find(kOps, monoid, &std::pair<Monoid, Op>::first);
  const Extent count = CountAlong(shape, folded);
  if (op == kOps.end() || count == 0 || !IsBelow(count, kMostElements + 1) ||
      !FullLoads(terms, shape, values).empty() || terms.Cost(values) > kLargestCost) {
    return std::nullopt;
  }
  std::optional<TermId> total;
  for (int64_t i = 0; i < count.constant(); ++i) {
    const Point digits = terms.Digits(i, Restrict(shape, folded));
    Substitution element;
    for (size_t slot = 0; slot < shape.size(); ++slot) {
      if ((folded & AxisBit(slot)) != 0) element.axes[slot] = digits[slot];
    }
    const TermId next = Rewriter(terms, element)(values.front());
    total = total ? terms.Apply(op->second, {*total, next}) : next;
  }
  return total;
}

}  // namespace kiln
