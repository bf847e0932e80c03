#include "kiln/codegen/generate/indexing/digit_counts.h"

#include <algorithm>
#include <array>

#include "kiln/base/format.h"

namespace kiln {
namespace {

using ir::Value;

// Narrows `peers` to the lanes with this lane's digit. A vote for each bit beats `match.any`, whose
// time grows with the number of distinct values.
Value KeepEqual(Value peers, Value digit) {
  // ptxas unpacks all bits tested the first way into predicates at once, and fails if it has too
  // few. The second way takes more instructions, but one predicate.
  constexpr int kUnpackedBits = 4;
  std::string text = "{ .reg .pred p; .reg .b32 t, sign;";
  for (int bit = 0; bit < kUnpackedBits; ++bit) {
    text += Format(
        " and.b32 t, %1, {}; setp.ne.u32 p, t, 0; vote.sync.ballot.b32 t, p, -1;"
        " @!p not.b32 t, t; and.b32 %0, %0, t;",
        1 << bit);
  }
  for (int bit = kUnpackedBits; bit < kDigitBits; ++bit) {
    text += Format(
        " shl.b32 sign, %1, {}; setp.lt.s32 p, sign, 0; vote.sync.ballot.b32 t, p, -1;"
        " shr.s32 sign, sign, 31; lop3.b32 %0, %0, t, sign, 0x90;",  // %0 & ~(t ^ sign)
        31 - bit);
  }
  const ir::Variable kept = peers.builder().Var(peers);
  peers.builder().Assembly(text + " }", {&kept, 1}, {&digit, 1});
  return kept.Get();
}

}  // namespace

Value Ballot(Value predicate) {
  ir::Builder& b = predicate.builder();
  const ir::Variable ballot = b.Var(Zero(b, kU32));
  b.Assembly("{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.ballot.b32 %0, p, -1; }",
             {&ballot, 1}, std::array{Convert(predicate, kU32)});
  return ballot.Get();
}

Value CountLanes(Value ballot) { return Convert(Unary(ir::Opcode::kPopcount, ballot), kI32); }

Value CountLanesBefore(Value ballot) {
  return CountLanes(ballot & ((1 << Convert(ballot.builder().LaneOfWarp(), kU32)) - 1));
}

Prefixes SumEarlier(Value values, int threads) {
  return Team::OfNeighbours(values.builder(), threads, threads, 1)
      .Scan({.monoid = Monoid::kAdd, .exclusive = true}, {values}, /*is_in_loop=*/false);
}

DigitCounts::DigitCounts(ir::Builder& builder, int threads)
    : b_(builder), threads_(threads), counts_(b_.Shared(kI32, threads / kWarpSize * kDigits)) {}

void DigitCounts::Clear() const {
  constexpr int kLanes = 4;
  for (int first = 0; first < kDigits / kWarpSize; first += kLanes) {
    b_.Store(counts_, b_.Thread() * kLanes + first * threads_, Zero(b_, kI32, kLanes));
  }
  b_.Barrier();
}

Value DigitCounts::Accumulate() const {
  const int lanes = std::max(kDigits / threads_, 1);
  const int warps = threads_ / kWarpSize;
  const Value first = b_.Thread() * lanes;
  const Value has_digits = threads_ > kDigits ? first < kDigits : Value();
  const ir::Variable sum = b_.Var(Zero(b_, kI32, lanes));
  const auto for_warps = [&](const std::function<void(Value)>& before_adding) {
    b_.If(has_digits, [&] {
      const auto add = [&](Value warp) {
        const Value count = b_.Load(counts_, warp * kDigits + first, lanes);
        before_adding(warp * kDigits + first);
        sum.Set(sum.Get() + count);
      };
      b_.For(0, warps, 1, add, /*unroll=*/warps);
    });
  };
  b_.Barrier();
  for_warps([](Value) {});
  const Value ranks = SumEarlier(sum.Get(), threads_).each[0];
  sum.Set(ranks);
  for_warps([&](Value slot) { b_.Store(counts_, slot, sum.Get()); });
  b_.Barrier();
  return ranks;
}

Value DigitCounts::Get(Value digit) const { return b_.Load(counts_, SlotOf(digit)); }

void DigitCounts::Increment(Value digit) const {
  b_.AtomicAdd(counts_, SlotOf(digit), b_.Constant(kI32, int64_t{1}));
}

Value DigitCounts::Take(Value digit, Value active) const {
  const Value peers = KeepEqual(active ? Ballot(active) : ~Zero(b_, kU32), digit);
  const Value leader = kWarpSize - 1 - Convert(Unary(ir::Opcode::kClz, peers), kI32);
  const ir::Variable first = b_.Var(Zero(b_, kI32));
  b_.If(Eq(b_.LaneOfWarp(), leader),
        [&] { first.Set(b_.AtomicAdd(counts_, SlotOf(digit), CountLanes(peers))); });
  return WarpShuffle(first.Get(), leader) + CountLanesBefore(peers);
}

}  // namespace kiln
