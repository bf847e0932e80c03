#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <concepts>

#include "kiln/base/format.h"
#include "kiln/codegen/event/schedule_events.h"
#include "kiln/graph/event/builder.h"
#include "tests/backend/harness.h"

namespace kiln::testing {
namespace {

constexpr int64_t kEvents = 1001;

template <typename T>
T Combine(FoldKind kind, T a, T b) {
  if (kind == FoldKind::kAdd) return a + b;
  if (kind == FoldKind::kMul) return a * b;
  if constexpr (std::integral<T>) {
    if (kind == FoldKind::kAnd) return a & b;
    if (kind == FoldKind::kOr) return a | b;
    if (kind == FoldKind::kXor) return a ^ b;
  }
  const bool a_is_less = a < b || (a == b && std::signbit(a));
  return a_is_less == (kind == FoldKind::kMin) ? a : b;
}

// The reference fold, of `width` events from `first` on.
template <typename T>
T Fold(const SubgroupReduceInfo& info, std::span<const T> events, size_t first, size_t width) {
  if (width > 1) {
    return Combine(info.combine, Fold(info, events, first, width / 2),
                   Fold(info, events, first + width / 2, width / 2));
  }
  const T identity = std::integral<T> ? info.u32_identity : info.float_identity.value_or(0);
  const bool skips_nan = info.combine == FoldKind::kMin || info.combine == FoldKind::kMax;
  if (first >= events.size() || (skips_nan && std::isnan(events[first]))) return identity;
  return events[first];
}

template <typename T>
void CheckEveryOp(const Target& target, const Array& sample) {
  const Array column =
      MakeArray(sample.dtype(), kEvents, [&](int64_t i) { return BitsAt(sample, i); });
  for (const uint32_t width : {1, 4, 32}) {
    EventBuilder e(column.dtype() == kF32 ? kF32 : kF64);
    const auto x = e.Column("x", column.dtype());
    std::vector<SubgroupReduceInfo> ops;
    for (const SubgroupReduceInfo& info : kSubgroupReduceOps) {
      if (info.bitwise && !std::integral<T>) continue;
      e.Output(std::string(info.name), SubgroupReduce(info.op, x, width));
      ops.push_back(info);
    }
    const std::vector<Array> results = Run(Schedule(e.Build(), target), target, {&column, 1});
    for (size_t i = 0; i < ops.size(); ++i) {
      for (size_t event = 0; event < kEvents; ++event) {
        const T wanted = Fold<T>(ops[i], column.elements<T>(), event / width * width, width);
        if (Identical(NumberAt(results[i], event), wanted)) continue;
        FAIL(Format("{} over {} {}, at event {}", ops[i].name, width, NameOf(column.dtype()),
                    event));
      }
    }
  }
  SUCCEED();
}

TEST_CASE("every subgroup op has the bits of the reference fold") {
  const Target target = EachTarget();
  CheckEveryOp<uint32_t>(target, SampleIntegers(kU32, 1, kBatch)[0]);
  CheckEveryOp<float>(target, SampleReals(kF32, 1, kBatch)[0]);
  CheckEveryOp<double>(target, SampleReals(kF64, 1, kBatch)[0]);
}

}  // namespace
}  // namespace kiln::testing
