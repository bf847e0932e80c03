#include <algorithm>

#include "kiln/codegen/generate/indexing/sorting.h"

namespace kiln {
namespace {

using ir::MemoryId;
using ir::Value;

// Keys and positions of this many elements, twice over, stay in a core's cache.
constexpr int64_t kPartLength = 1 << 16;
// As many bytes as take the time of one pass over one key.
constexpr int64_t kWorkPerKey = 32;

Value ReadKey(KernelBuilder& b, const Sorting& sorting, Value line, Value position) {
  return sorting.read(b, line, {&position, 1})[0];
}

// An element's rank is how many come before it, which a vector of elements counts at once.
void RankByCounting(KernelBuilder& b, const Sorting& sorting, Value line, int64_t longest) {
  const DType dtype = sorting.key_type;
  const int lanes = b.target().vector_bytes() / SizeOf(dtype);
  const MemoryId keys = b.ThreadScratch(dtype, longest);
  const MemoryId compared = b.ThreadScratch(dtype, longest);
  const MemoryId ranks = b.ThreadScratch(dtype, longest);
  const Value length = b.Int(sorting.length);
  b.For(0, length, 1, [&](Value position) {
    const Value key = ReadKey(b, sorting, line, position);
    b.Store(keys, position, key);
    b.Store(compared, position, sorting.Compared(key));
  });
  b.For(0, length, lanes, [&](Value first) {
    const Value own = b.Load(compared, first, lanes);
    const ir::Variable rank = b.Var(Zero(b, dtype, lanes));
    const auto count = [&](ir::Operand begin, Value end, const auto& precedes) {
      b.For(begin, end, 1, [&](Value other) {
        const Value so_far = rank.Get();
        rank.Set(Select(precedes(b.Load(compared, other), other), so_far + 1, so_far));
      });
    };
    const Value last = Min(first + lanes, length);
    count(0, first, [&](Value key, Value) { return key <= own; });
    count(first, last, [&](Value key, Value other) {
      const Value is_earlier = Convert(other - first, dtype) < b.LaneIndex({dtype, lanes});
      return (key < own) | (is_earlier & Eq(key, own));
    });
    count(last, length, [&](Value key, Value) { return key < own; });
    b.Store(ranks, first, rank.Get());
  });
  b.For(0, length, 1, [&](Value position) {
    sorting.write(b, line, Wide(b.Load(ranks, position)), b.Load(keys, position), position);
  });
}

// The steps of a radix sort of one line. Its memory holds the line twice, and each pass moves it
// from one half to the other.
class RadixLine {
 public:
  RadixLine(KernelBuilder& b, const Sorting& sorting, MemoryId keys, MemoryId positions,
            Value start)
      : b_(b), sorting_(sorting), keys_(keys), positions_(positions), start_(start) {}

  void Read(Value line, Value first, Value last) const {
    b_.For(first, last, 1,
           [&](Value i) { Put(start_ + i, ReadKey(b_, sorting_, line, i), Convert(i, kI32)); });
  }

  // Sets kDigits counts, from `at`.
  void Count(Value pass, Value first, Value last, MemoryId counts, Value at) const {
    constexpr int kLanes = 16;
    b_.For(at, at + kDigits, kLanes, [&](Value i) { b_.Store(counts, i, Zero(b_, kI32, kLanes)); });
    const Value from = Half(pass);
    b_.For(from + first, from + last, 1,
           [&](Value i) { Take(counts, at, pass, b_.Load(keys_, i)); });
  }

  // Uses up the kDigits first ranks from `at`.
  void Move(Value pass, Value first, Value last, MemoryId ranks, Value at) const {
    const Value from = Half(pass);
    const Value to = Half(pass + 1);
    b_.For(from + first, from + last, 1, [&](Value i) {
      const Value key = b_.Load(keys_, i);
      Put(to + Wide(Take(ranks, at, pass, key)), key, PositionAt(i));
    });
  }

  void Write(Value line, Value first, Value last) const {
    const Value from = Half(b_.Int(sorting_.passes));
    b_.For(first, last, 1, [&](Value i) {
      sorting_.write(b_, line, i, b_.Load(keys_, from + i), PositionAt(from + i));
    });
  }

 private:
  Value Half(Value pass) const { return start_ + (pass & 1) * b_.Int(sorting_.length); }

  Value PositionAt(Value i) const {
    return sorting_.needs_positions ? b_.Load(positions_, i) : Zero(b_, kI32);
  }

  void Put(Value i, Value key, Value position) const {
    b_.Store(keys_, i, key);
    if (sorting_.needs_positions) b_.Store(positions_, i, position);
  }

  // Advances the counter of the key's digit, and gives what it held.
  Value Take(MemoryId counters, Value at, Value pass, Value key) const {
    const Value slot = at + Wide(sorting_.Digit(key, pass));
    const Value count = b_.Load(counters, slot);
    b_.Store(counters, slot, count + 1);
    return count;
  }

  KernelBuilder& b_;
  const Sorting& sorting_;
  MemoryId keys_;
  MemoryId positions_;
  Value start_;
};

// Turns the digit counts of a line's parts into the rank of each part's first key with the digit.
void CountsToRanks(KernelBuilder& b, MemoryId counts, Value at, const Extent& parts) {
  const ir::Variable rank = b.Var(Zero(b, kI32));
  b.For(at, at + kDigits, 1, [&](Value digit) {
    b.For(0, b.Int(parts), 1, [&](Value part) {
      const Value count = b.Load(counts, digit + part * kDigits);
      b.Store(counts, digit + part * kDigits, rank.Get());
      rank.Set(rank.Get() + count);
    });
  });
}

void SortInCache(KernelBuilder& b, const Sorting& sorting, Value line) {
  const Extent room = b.plan().Min(sorting.length, kPartLength) * 2;
  const MemoryId keys = b.ThreadScratch(sorting.key_type, room);
  const MemoryId positions = b.ThreadScratch(kI32, room);
  const MemoryId counts = b.ThreadScratch(kI32, kDigits);
  const Value zero = Zero(b, kI64);
  const Value length = b.Int(sorting.length);
  const RadixLine radix(b, sorting, keys, positions, zero);
  radix.Read(line, zero, length);
  b.For(zero, b.Int(sorting.passes), 1, [&](Value pass) {
    radix.Count(pass, zero, length, counts, zero);
    CountsToRanks(b, counts, zero, 1);
    radix.Move(pass, zero, length, counts, zero);
  });
  radix.Write(line, zero, length);
}

// Each step is a launch, in which a task takes one part of a line.
void SortInParts(const AxisView& view, const Sorting& sorting, const Extent& lines) {
  PlanBuilder& plan = view.plan;
  const Extent parts = plan.CeilDiv(sorting.length, kPartLength);
  const Extent elements = lines * sorting.length;
  const BufferId keys = plan.AddTemporary(sorting.key_type, elements * 2);
  const BufferId positions = plan.AddTemporary(kI32, sorting.needs_positions ? elements * 2 : 0);
  const BufferId counts = plan.AddTemporary(kI32, lines * parts * kDigits);
  struct Part {
    KernelBuilder& b;
    RadixLine radix;
    Value line;
    Value first;
    Value last;
    Value counts_at;
  };
  const auto for_parts = [&](const char* name, const std::function<void(const Part&)>& step) {
    view.LaunchTasks(
        name, lines * parts, elements * kWorkPerKey, [&](KernelBuilder& b, Value task) {
          const Value line = task / b.Int(parts);
          const Value first = task % b.Int(parts) * kPartLength;
          const Value length = b.Int(sorting.length);
          const RadixLine radix(b, sorting, b.Bind(keys), b.Bind(positions), line * length * 2);
          step({b, radix, line, first, Min(first + kPartLength, length), task * kDigits});
        });
  };

  for_parts("radix sort: read keys", [](const Part& p) { p.radix.Read(p.line, p.first, p.last); });
  for (int64_t number = 0; number < sorting.passes.constant(); ++number) {
    const Extent pass = plan.Opaque(number);
    for_parts("radix sort: count digits", [&](const Part& p) {
      p.radix.Count(p.b.Int(pass), p.first, p.last, p.b.Bind(counts), p.counts_at);
    });
    view.LaunchTasks("radix sort: sum counts", lines, lines * parts * kDigits * kWorkPerKey,
                     [&](KernelBuilder& b, Value line) {
                       CountsToRanks(b, b.Bind(counts), line * b.Int(parts * kDigits), parts);
                     });
    for_parts("radix sort: move keys", [&](const Part& p) {
      p.radix.Move(p.b.Int(pass), p.first, p.last, p.b.Bind(counts), p.counts_at);
    });
  }
  for_parts("radix sort: write", [](const Part& p) { p.radix.Write(p.line, p.first, p.last); });
}

}  // namespace

void SortOnHost(const AxisView& view, const Sorting& sorting) {
  PlanBuilder& plan = view.plan;
  const auto lines_within = [&](int64_t low, int64_t high) {
    return sorting.lines * IsWithin(plan, sorting.length, low, high);
  };
  const Extent work = sorting.lines * sorting.length * sorting.passes * kWorkPerKey;
  // Counting takes length / lanes steps a key, and a radix pass kDigits steps a line.
  const int64_t longest_counted = plan.target().cpu().has_masks ? 128 : 64;
  view.LaunchTasks(
      "sort by counting", lines_within(0, longest_counted), work,
      [&](KernelBuilder& b, Value line) { RankByCounting(b, sorting, line, longest_counted); });
  view.LaunchTasks("radix sort, a task a line", lines_within(longest_counted, kPartLength), work,
                   [&](KernelBuilder& b, Value line) { SortInCache(b, sorting, line); });
  SortInParts(view, sorting, lines_within(kPartLength, kLongestLine));
}

}  // namespace kiln
