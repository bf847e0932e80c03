// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). A block's four words lie in neighbouring
// lanes, so a round is one widening multiplication, and the results come out in their order.

#include <algorithm>
#include <array>
#include <vector>

#include "kiln/codegen/ir/math.h"

namespace kiln::ir {
namespace {

constexpr int kWords = 4;  // Of a block.
constexpr int kRounds = 10;
constexpr std::array<uint32_t, 2> kMultipliers = {0xD2511F53, 0xCD9E8D57};
constexpr std::array<uint32_t, 2> kKeySteps = {0x9E3779B9, 0xBB67AE85};

// Lane i is lane source(i) of a and b laid end to end.
Value Pick(Value a, Value b, int count, const auto& source) {
  std::vector<int> lanes(count);
  for (int lane = 0; lane < count; ++lane) lanes[lane] = source(lane);
  return Shuffle(std::array{a, b}, std::move(lanes));
}

Value Interleave(Value a, Value b) {
  return Pick(a, b, 2 * a.lanes(), [&](int lane) { return lane % 2 * a.lanes() + lane / 2; });
}

// The words of the block that each lane numbers, one block after another.
Value Blocks(const RandomState& state, Value numbers) {
  Builder& b = numbers.builder();
  const int blocks = numbers.lanes();
  const int count = kWords * blocks;
  const auto pairs = [&](const std::array<uint32_t, 2>& pair) {
    return Interleave(b.Bits({kU64, blocks}, pair[0]), b.Bits({kU64, blocks}, pair[1]));
  };
  const Value multipliers = pairs(kMultipliers);
  const Value key_step = Bitcast(pairs(kKeySteps), kU32);
  const Value zeros = b.Bits({kU32, count}, 0);
  Value key = Bitcast(Convert(Bitcast(Splat(state.seed, blocks), kU32), kU64), kU32);
  Value words =
      Bitcast(Interleave(state.offset + Convert(numbers, kU64), Splat(state.stream, blocks)), kU32);
  for (int round = 0; round < kRounds; ++round) {
    const Value products = Bitcast((Bitcast(words, kU64) & UINT32_MAX) * multipliers, kU32);
    const Value crossed =
        Pick(products, zeros, count, [](int lane) { return lane ^ (kWords - 1); });
    const Value odd =
        Pick(words, zeros, count, [&](int lane) { return lane % 2 ? count : lane + 1; });
    words = crossed ^ (odd ^ key);
    key = key + key_step;
  }
  return words;
}

// The one of four values that the position's place in its block names.
Value ByWord(Value position, const auto& value) {
  const Value word = Convert(position, kI32);
  const Value is_odd = Ne(word & 1, 0);
  return Select(Ne(word & 2, 0), Select(is_odd, value(3), value(2)),
                Select(is_odd, value(1), value(0)));
}

}  // namespace

Value RandomWords(const RandomState& state, Value position) {
  const int lanes =
      std::max({position.lanes(), state.seed.lanes(), state.offset.lanes(), state.stream.lanes()});
  position = Splat(position, lanes);
  if (lanes * kWords > kMostLanes) {
    const auto half = [&](int first) {
      const auto of = [&](Value x) { return Lanes(Splat(x, lanes), first, lanes / 2); };
      return RandomWords({of(state.seed), of(state.offset), of(state.stream)}, of(position));
    };
    return Concat(std::array{half(0), half(lanes / 2)});
  }
  const Value words = Blocks(state, position >> 2);
  return ByWord(position, [&](int word) {
    return Pick(words, words, lanes, [&](int lane) { return lane * kWords + word; });
  });
}

Value RandomRun(const RandomState& state, Value first, int lanes, bool is_aligned) {
  const int blocks = std::max(lanes / kWords, 1);
  const Value numbers = (first >> 2) + first.builder().LaneIndex({kI64, blocks});
  const Value words = Blocks(state, numbers);
  if (is_aligned) return Lanes(words, 0, lanes);
  const Value later = Blocks(state, numbers + blocks);
  return ByWord(first, [&](int word) {
    return Pick(words, later, lanes, [&](int lane) { return word + lane; });
  });
}

}  // namespace kiln::ir
