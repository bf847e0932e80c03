#include "kiln/codegen/generate/cuda/look_back.h"

#include <bit>
#include <utility>

#include "kiln/base/rounding.h"
#include "kiln/codegen/generate/cuda/shared_tuples.h"
#include "kiln/codegen/generate/cuda/team.h"

namespace kiln {
namespace {

using ir::Value;

constexpr int kDigitBits = 5;
constexpr int kMostLevels = 7;
constexpr int64_t kPosted = int64_t{1} << 32;

}  // namespace

LookBack::LookBack(PlanBuilder& plan, Monoid monoid, std::vector<DType> dtypes, const Extent& rows,
                   const Extent& parts)
    : monoid_(monoid), dtypes_(std::move(dtypes)), parts_(parts) {
  for (const DType dtype : dtypes_) words_ += SizeOf(dtype) == 8 ? 2 : 1;
  board_ = plan.AddTemporary(kU64, rows * parts * words_);
  plan.AddZero(board_);
}

void LookBack::Post(KernelBuilder& b, Value slot, const Tuple& total) const {
  int word = 0;
  for (const Value value : total) {
    const int size = SizeOf(value.dtype());
    const Value bits = Convert(size < 4 ? value : Bitcast(value, size == 4 ? kU32 : kU64), kU64);
    for (int byte = 0; byte < size; byte += 4) {
      b.Store(b.Bind(board_), slot * words_ + word++,
              ((bits >> byte * 8) & (kPosted - 1)) | kPosted, {.hint = ir::Hint::kVolatile});
    }
  }
}

Tuple LookBack::Await(KernelBuilder& b, Value slot, Value is_wanted) const {
  std::vector<ir::Variable> words(words_);
  for (ir::Variable& word : words) word = b.Var(b.Bits({kU64}, 0));
  b.Loop([&] {
    Value flags = b.Bits({kU64}, kPosted);
    for (int i = 0; i < words_; ++i) {
      words[i].Set(b.Load(b.Bind(board_), slot * words_ + i, 1,
                          {.mask = is_wanted, .hint = ir::Hint::kVolatile}));
      flags = flags & words[i].Get();
    }
    b.BreakIf(~is_wanted | Ne(flags, 0));
  });
  Tuple total;
  auto word = words.begin();
  for (const DType dtype : dtypes_) {
    Value bits = Convert(word++->Get(), kU32);
    if (SizeOf(dtype) == 8) bits = Convert(bits, kU64) | word++->Get() << 32;
    total.push_back(SizeOf(dtype) < 4 ? Convert(bits, dtype) : Bitcast(bits, dtype));
  }
  return Select(is_wanted, total, Identity(monoid_, total));
}

// A node's total is posted in the slot of its last part. A lane of the warp awaits each sibling.
Tuple LookBack::EarlierSiblings(KernelBuilder& b, Value first_slot, Value part, Value level) const {
  const Value lane = b.LaneOfWarp();
  const Value shift = level * kDigitBits;
  const Value digit = (part >> shift) & (kWarpSize - 1);
  const Value last_part = (((part >> shift) - digit + lane + 1) << shift) - 1;
  const Tuple totals = Await(b, first_slot + Convert(last_part, kI64), lane < digit);
  return Map(ScanInWarp(monoid_, totals, kWarpSize),
             [](Value value) { return WarpShuffle(value, kWarpSize - 1); });
}

Tuple LookBack::Before(KernelBuilder& b, Value row, Value part, const Tuple& total) const {
  const int levels = parts_.IsConstant()
                         ? CeilDiv(std::bit_width<uint64_t>(parts_.constant() - 1), kDigitBits)
                         : kMostLevels;
  const Value first_slot = Convert(row, kI64) * b.Int(parts_);
  const Value warp = b.Thread() >> 5;
  const Value leads = Eq(b.LaneOfWarp(), 0);
  const SharedTuples earlier(total, levels);
  // One warp posts the largest node that this part ends, and so waits for nothing outside it.
  b.If(Eq(warp, levels), [&] {
    const Accumulator node(monoid_, total, /*blocked=*/false);
    b.For(0, Unary(ir::Opcode::kCtz, part + 1) / kDigitBits, 1, [&](Value level) {
      const Tuple siblings = EarlierSiblings(b, first_slot, part, level);
      node.Set(Combine(monoid_, siblings, node.Get()));
    });
    b.If(leads, [&] { Post(b, first_slot + Convert(part, kI64), node.Get()); });
  });
  b.If(warp < levels, [&] {
    const Tuple siblings = EarlierSiblings(b, first_slot, part, warp);
    b.If(leads, [&] { earlier.Put(levels - 1 - warp, siblings); });
  });
  b.Barrier();
  return earlier.Fold(monoid_, b.Int(0, kI32), levels);
}

}  // namespace kiln
