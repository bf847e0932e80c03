#include "kiln/codegen/choose/storing.h"

#include <algorithm>
#include <bit>

#include "kiln/codegen/memory_order.h"

namespace kiln {
namespace {

// Costs are those of Terms::Cost. In the time that one word comes from memory, a CPU or a GPU runs
// about this many instructions.
constexpr int kTripCost = 24;
// A stored word is allocated in the cache, written back and read again.
constexpr int kStoringCost = 3 * kTripCost;
constexpr int kLoadCost = 3;

int Words(const Terms& terms, TermId term) { return SizeOf(terms[term].dtype) == 8 ? 2 : 1; }

// For reads that each make a trip to memory of their own, which hides some arithmetic.
bool OutweighsTrips(int cost, double reads) {
  return cost > kTripCost && (reads - 1) * cost > kStoringCost;
}

}  // namespace

bool IsComputedMask(const Terms& terms, TermId value) {
  const AxisSet axes = terms.AxesOf(value);
  while (terms[value].kind == TermKind::kCast) value = terms[value].operands[0];
  if (terms[value].dtype != kBool || std::popcount(axes) < 2) return false;
  const auto is_float = [&](TermId id) { return IsFloat(terms[id].dtype); };
  if (std::ranges::any_of(terms.Find({&value, 1}, TermKind::kApply), is_float)) return false;
  return std::ranges::none_of(terms.Find({&value, 1}, TermKind::kLoad), [&](TermId load) {
    return terms.AxesOf(load) == axes &&
           StrideAlong(terms, terms[load].index, std::bit_width(axes) - 1) != 0;
  });
}

// Forty rounds of x + roll(x) are not 2^40 loads.
bool IsTooLargeToInline(const Terms& terms, std::span<const TermId> parts) {
  constexpr int kLargestCost = 400;
  return terms.Cost(parts) > kLargestCost;
}

bool IsWorthStoring(const Terms& terms, std::span<const TermId> parts, const Uses& uses) {
  constexpr int kLargestSharedCost = 40;
  constexpr size_t kMostSharedLoads = 6;
  // A use this many nodes later is likely in another kernel, which would repeat every load.
  constexpr int kDistantUse = 64;
  if (uses.count < 2 && uses.reads <= 1 && uses.picks <= 1) return false;
  if (IsComputedMask(terms, parts[0])) return false;
  AxisSet axes = 0;
  for (const TermId part : parts) axes |= terms.AxesOf(part);
  const int cost = terms.Cost(parts, axes);
  const size_t loads = std::ranges::count(terms.Find(parts, TermKind::kLoad), axes,
                                          [&](TermId load) { return terms.AxesOf(load); });

  // Neighbouring reads find their operands in the cache, so all that they compute is extra. A load
  // would take its place, and a cast too if the value is narrow. Schedules hoist what never varies.
  const bool is_narrow = Narrowest(terms, parts[0]) != parts[0];
  const int saved = cost - kLoadCost - (is_narrow ? 1 : 0);
  const int storing_cost = is_narrow ? kStoringCost / 2 : kStoringCost;
  if (axes != 0 && ((uses.reads - 1) * std::max(saved, 0) > storing_cost ||
                    OutweighsTrips(cost * Words(terms, parts[0]), uses.picks))) {
    return true;
  }
  const size_t most_loads = uses.distance > kDistantUse ? 1 : kMostSharedLoads;
  return uses.count > 1 && (loads > most_loads || cost > kLargestSharedCost);
}

bool IsWorthStoringToRepeat(const Terms& terms, const PlanBuilder& plan,
                            std::span<const TermId> parts, int rank, const Extent& repeats) {
  if (rank == 0 || IsBelow(repeats, 2) || IsComputedMask(terms, parts[0])) return false;
  // Schedules hoist what is the same along the last axis. The rest is recomputed, and a gather is
  // a trip to memory in itself.
  const auto is_gathered = [&](TermId load) {
    return !StrideAlong(terms, terms[load].index, rank - 1);
  };
  const auto is_input = [&](TermId load) { return plan.IsInput(terms[load].id); };
  const std::vector<TermId> loads = terms.Find(parts, TermKind::kLoad);
  int cost = terms.Cost(parts, AxisBit(rank - 1)) * Words(terms, parts[0]);
  // What follows from an earlier kernel's totals, as a norm's scale does, that kernel can store.
  if (!loads.empty() && std::ranges::none_of(loads, is_input)) cost *= 2;
  if (std::ranges::any_of(loads, is_gathered)) cost = std::max(cost, kTripCost + 1);
  return OutweighsTrips(cost, repeats.IsConstant() ? Nominal(repeats) : kStoringCost);
}

bool IsWorthUnrolling(const Terms& terms, const Shape& shape, AxisSet folded, TermId value) {
  constexpr int64_t kMostElements = 4;
  constexpr int kLargestCost = 40;
  const Extent count = CountAlong(shape, folded);
  return count != 0 && IsBelow(count, kMostElements + 1) &&
         FullLoads(terms, shape, {&value, 1}).empty() && terms.Cost({&value, 1}) <= kLargestCost;
}

bool IsWorthSelecting(size_t pieces) {
  constexpr size_t kMostPieces = 4;
  return pieces <= kMostPieces;
}

bool IsWorthComparing(const Extent& updates) {
  constexpr int64_t kMostUpdates = 4;
  return IsBelow(updates, kMostUpdates + 1);
}

// Either bound makes a round about as long as the launches that it takes.
Extent StepsPerRound(PlanBuilder& plan, const Extent& state_elements) {
  constexpr int64_t kMostSteps = 1024;
  constexpr int64_t kMostElements = 1 << 18;
  return plan.Min(plan.CeilDiv(kMostElements, plan.Max(state_elements, 1)), kMostSteps);
}

}  // namespace kiln
