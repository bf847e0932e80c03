#include "kiln/codegen/schedule/indexing/inversion.h"

#include <algorithm>
#include <bit>

#include "kiln/codegen/fusion/layout_rules.h"
#include "kiln/codegen/schedule/indexing/digit_counts.h"

namespace kiln {
namespace {

using ir::MemoryId;
using ir::Value;
using ir::Variable;

constexpr int kRangeThreads = 1024;
constexpr int kSearchThreads = 128;

std::vector<Value> Destinations(KernelBuilder& b, const Scatter& scatter, const Inversion& inverse,
                                Value list, std::span<const Value> updates) {
  std::vector<Value> destinations;
  for (const auto& each :
       EvaluateAlong(b, scatter.terms, {&inverse.destination, 1}, list, updates)) {
    destinations.push_back(Convert(each[0], kI32));
  }
  return destinations;
}

// A counting sort. Going backwards leaves each counter at its slice's start.
void InvertInOneTask(KernelBuilder& b, const Scatter& scatter, const Inversion& inverse,
                     Value list) {
  const MemoryId starts = b.Bind(inverse.starts);
  const MemoryId slots = b.ThreadScratch(kI32, scatter.length);
  const Value length = b.Int(scatter.length);
  const Value first = list * b.Int(scatter.extent + 1);
  const Value last = first + b.Int(scatter.extent + 1);
  const auto step = [&](Value destination, int by) {
    const Value count = b.Load(starts, first + Wide(destination)) + by;
    b.Store(starts, first + Wide(destination), count);
    return count;
  };
  b.For(first, last, 1, [&](Value i) { b.Store(starts, i, Zero(b, kI32)); });
  b.For(0, length, 1, [&](Value update) {
    const Value destination = Destinations(b, scatter, inverse, list, {&update, 1})[0];
    b.Store(slots, update, destination);
    step(destination, 1);
  });
  const Variable end = b.Var(Zero(b, kI32));
  b.For(first, last, 1, [&](Value i) {
    end.Set(end.Get() + b.Load(starts, i));
    b.Store(starts, i, end.Get());
  });
  b.For(0, length, 1, [&](Value done) {
    const Value update = length - 1 - done;
    const Value rank = step(b.Load(slots, update), -1);
    b.Store(b.Bind(inverse.order), list * length + Wide(rank), Convert(update, kI32));
  });
}

// A block owns kDigits destinations and reads the whole list. It counts the updates that go before
// its range and ranks those within it, so it needs nothing from any other block.
void InvertRange(KernelBuilder& b, const Scatter& scatter, const Inversion& inverse,
                 const Extent& ranges, int64_t longest) {
  constexpr int kBatch = 8;
  PlanBuilder& plan = scatter.plan;
  const DigitCounts counts(b, kRangeThreads);
  const MemoryId digits = b.Shared(kU16, longest + int64_t{kRangeThreads} * kBatch);
  const Value list = b.Block() / b.Int(ranges, kI32);
  const Value lowest = b.Block() % b.Int(ranges, kI32) * kDigits;
  const Value length = b.Int(scatter.length, kI32);
  const Value run =
      b.Int(plan.CeilDiv(scatter.length, kRangeThreads * kBatch) * (kWarpSize * kBatch), kI32);
  const Value own = WarpInBlock(b) * run + LaneInWarp(b);

  const Variable below = b.Var(Zero(b, kI32));
  counts.Clear();
  b.For(0, run, kWarpSize * kBatch, [&](Value done) {
    std::vector<Value> updates(kBatch);
    for (int i = 0; i < kBatch; ++i) updates[i] = Min(own + done + i * kWarpSize, length - 1);
    const std::vector<Value> destinations = Destinations(b, scatter, inverse, list, updates);
    for (int i = 0; i < kBatch; ++i) {
      const Value update = own + done + i * kWarpSize;
      const Value relative = Select(update < length, destinations[i] - lowest, kDigits);
      const Value digit = Convert(Min(Convert(relative, kU32), kDigits), kI32);
      below.Set(below.Get() + Convert(relative < 0, kI32));
      b.Store(digits, update, Convert(digit, kU16));
      b.If(digit < kDigits, [&] { counts.Increment(digit); });
    }
  });
  const Value before = SumEarlier(below.Get(), kRangeThreads).total[0];
  const Value start = before + counts.Accumulate();
  const Value slice = lowest + b.Thread();
  b.Store(b.Bind(inverse.starts), Wide(list) * b.Int(scatter.extent + 1) + Wide(slice), start,
          {.mask = (b.Thread() < kDigits) & (slice <= b.Int(scatter.extent, kI32))});

  b.For(0, run, kWarpSize, [&](Value done) {
    const Value digit = Convert(b.Load(digits, own + done), kI32);
    const Value is_ours = digit < kDigits;
    b.If(Ne(Ballot(is_ours), 0), [&] {
      const Value at =
          Wide(list) * Wide(length) + Wide(before + counts.Take(digit & (kDigits - 1), is_ours));
      b.Store(b.Bind(inverse.order), at, own + done, {.mask = is_ours});
      b.Store(b.Bind(inverse.sorted), at, lowest + digit, {.mask = is_ours});
    });
  });
}

// A thread finds where one slice starts, by bisection.
void FindStarts(KernelBuilder& b, const Scatter& scatter, const Inversion& inverse) {
  const Value entry = Wide(b.Block()) * kSearchThreads + Wide(b.Thread());
  const Value entries = b.Int(scatter.extent + 1);
  b.If(entry < entries * b.Int(inverse.lists), [&] {
    const Value list = inverse.ListOf(entry / entries);
    const Value slice = Convert(entry - list * entries, kI32);
    const Variable low = b.Var(Zero(b, kI32));
    const Variable high = b.Var(b.Int(scatter.length, kI32));
    b.Loop([&] {
      b.BreakIf(Eq(low.Get(), high.Get()));
      const Value middle = low.Get() + ((high.Get() - low.Get()) >> 1);
      const Value is_before =
          b.Load(b.Bind(inverse.sorted), list * b.Int(scatter.length) + Wide(middle)) < slice;
      low.Set(Select(is_before, middle + 1, low.Get()));
      high.Set(Select(is_before, high.Get(), middle));
    });
    b.Store(b.Bind(inverse.starts), entry, low.Get());
  });
}

void InvertBySorting(const Scatter& scatter, const Inversion& inverse, const Extent& lists) {
  PlanBuilder& plan = scatter.plan;
  Sorting sorting{.lines = lists,
                  .length = scatter.length,
                  .passes = plan.CeilDiv(plan.CeilLog2(scatter.extent + 1), kDigitBits)};
  sorting.read = [&](KernelBuilder& b, Value list, std::span<const Value> updates) {
    return Map(Destinations(b, scatter, inverse, list, updates),
               [](Value destination) { return Convert(destination, kU32); });
  };
  sorting.write = [&](KernelBuilder& b, Value list, Value rank, Value key, Value update) {
    const Value at = Wide(list) * b.Int(scatter.length) + Wide(rank);
    b.Store(b.Bind(inverse.order), at, update);
    b.Store(b.Bind(inverse.sorted), at, Convert(key, kI32));
  };
  sorting.is_mostly_long = !scatter.length.IsConstant();
  SortOnCuda(scatter, sorting);
  scatter.LaunchBlocks("find each slice's updates",
                       plan.CeilDiv(lists * (scatter.extent + 1), kSearchThreads), kSearchThreads,
                       [&](KernelBuilder& b) { FindStarts(b, scatter, inverse); });
}

void InvertOnCuda(const Scatter& scatter, const Inversion& inverse, const Extent& lists) {
  PlanBuilder& plan = scatter.plan;
  const SmLimits& limits = plan.target().sm_limits();
  // The digits take two bytes each, and the counts and the padding a little over 48 KB.
  const int64_t room = std::bit_floor<uint64_t>((limits.shared_bytes_per_block - (49 << 10)) / 2);
  const int64_t longest = IsBelow(scatter.length, room) ? scatter.length.constant() : room;
  const Extent ranges = plan.CeilDiv(scatter.extent + 1, kDigits);
  // Reading the list once for each range must cost less than the launches of a sort.
  const Extent waves = plan.CeilDiv(inverse.lists * ranges, limits.multiprocessors);
  const Extent by_ranges = plan.LessEqual(scatter.length, room) *
                           plan.LessEqual(waves * plan.CeilDiv(scatter.length, 16384), 8);
  scatter.LaunchBlocks(
      "invert the indices", lists * ranges * by_ranges, kRangeThreads,
      [&](KernelBuilder& b) { InvertRange(b, scatter, inverse, ranges, longest); });
  InvertBySorting(scatter, inverse, lists * (1 - by_ranges));
}

}  // namespace

Inversion Invert(const Scatter& scatter, const Extent& wanted) {
  PlanBuilder& plan = scatter.plan;
  Terms& terms = scatter.terms;
  const Extent lists = scatter.VariesAlongOuter(scatter.destination) ? scatter.outer : 1;
  const Extent inverted = lists * wanted;
  const AxisView::Place place{terms.Axis(kRowSlot, lists), terms.Axis(kColumnSlot, scatter.length)};
  const Inversion inverse{.lists = lists,
                          .destination = scatter.At(scatter.destination, place),
                          .order = plan.AddTemporary(kI32, inverted * scatter.length),
                          .starts = plan.AddTemporary(kI32, inverted * (scatter.extent + 1)),
                          .sorted = plan.AddTemporary(kI32, inverted * scatter.length)};
  if (plan.target().is_cuda()) {
    InvertOnCuda(scatter, inverse, inverted);
  } else {
    scatter.LaunchTasks(
        "invert the indices", inverted, lists * (scatter.length + scatter.extent) * 16,
        [&](KernelBuilder& b, Value list) { InvertInOneTask(b, scatter, inverse, list); });
  }
  return inverse;
}

}  // namespace kiln
