#include "kiln/codegen/schedule/monoid.h"

#include <algorithm>
#include <cmath>

#include "kiln/codegen/ir/math.h"

namespace kiln {
namespace {

using ir::Value;

Tuple CombineArgExtreme(Monoid monoid, const Tuple& a, const Tuple& b) {
  Value a_wins = monoid == Monoid::kArgMax ? a[0] > b[0] : a[0] < b[0];
  Value ties = Eq(a[0], b[0]);
  if (IsFloat(a[0].dtype())) {
    const Value a_is_nan = Ne(a[0], a[0]);
    const Value b_is_nan = Ne(b[0], b[0]);
    a_wins = a_wins | (a_is_nan & ~b_is_nan);
    ties = ties | (a_is_nan & b_is_nan);
  }
  return Select(a_wins | (ties & (a[1] < b[1])), a, b);
}

// Each lane takes the value `distance` lanes before it in scan order, or the identity.
Tuple ShiftLanes(const Stage& stage, const Tuple& values, int distance) {
  const int count = values[0].lanes();
  std::vector<int> lanes(count);
  for (int lane = 0; lane < count; ++lane) {
    const int source = stage.reverse ? lane + distance : lane - distance;
    lanes[lane] = source >= 0 && source < count ? source : count + (source + count) % count;
  }
  const Tuple identity = Identity(stage.monoid, values);
  Tuple shifted;
  for (size_t i = 0; i < values.size(); ++i) {
    shifted.push_back(Shuffle(std::array{values[i], identity[i]}, lanes));
  }
  return shifted;
}

// A GPU thread's lanes are separate registers, so a chain does the least work.
Tuple ScanRegisters(const Stage& stage, const Tuple& values) {
  const int count = values[0].lanes();
  std::vector<Tuple> columns(values.size(), Tuple(count));
  Tuple running;
  for (int step = 0; step < count; ++step) {
    const int lane = stage.reverse ? count - 1 - step : step;
    const Tuple next = Map(values, [&](Value value) { return Lane(value, lane); });
    running = step == 0 ? next : Combine(stage.monoid, running, next);
    for (size_t i = 0; i < values.size(); ++i) columns[i][lane] = running[i];
  }
  Tuple scanned;
  for (const Tuple& column : columns) scanned.push_back(ir::Concat(column));
  return scanned;
}

}  // namespace

Tuple Map(const Tuple& values, const std::function<Value(Value)>& function) {
  Tuple results(values.size());
  std::ranges::transform(values, results.begin(), function);
  return results;
}

Tuple Select(Value condition, const Tuple& then, const Tuple& otherwise) {
  if (!condition) return then;
  Tuple results;
  for (size_t i = 0; i < then.size(); ++i)
    results.push_back(ir::Select(condition, then[i], otherwise[i]));
  return results;
}

Tuple Identity(Monoid monoid, const Tuple& like) {
  const auto of = [&](FoldKind kind, size_t i) {
    return FoldIdentity(like[i].builder(), kind, like[i].type());
  };
  switch (monoid) {
    case Monoid::kLogAddExp:
      return {of(FoldKind::kMax, 0)};
    case Monoid::kArgMin:
      return {of(FoldKind::kMin, 0), of(FoldKind::kMin, 1)};
    case Monoid::kArgMax:
      return {of(FoldKind::kMax, 0), of(FoldKind::kMin, 1)};
    case Monoid::kAffine:
      return {of(FoldKind::kMul, 0), of(FoldKind::kAdd, 1)};
    default:
      return {of(static_cast<FoldKind>(monoid), 0)};
  }
}

Tuple Combine(Monoid monoid, const Tuple& earlier, const Tuple& later) {
  switch (monoid) {
    case Monoid::kLogAddExp:
      return {ir::LogAddExp(earlier[0], later[0])};
    case Monoid::kArgMin:
    case Monoid::kArgMax:
      return CombineArgExtreme(monoid, earlier, later);
    case Monoid::kAffine:
      return {later[0] * earlier[0], IsFloat(later[0].dtype())
                                         ? MulAdd(later[0], earlier[1], later[1])
                                         : later[0] * earlier[1] + later[1]};
    default:
      return {FoldCombine(static_cast<FoldKind>(monoid), earlier[0], later[0])};
  }
}

Tuple FoldLanes(Monoid monoid, Tuple values) {
  for (int half = values[0].lanes() / 2; half > 0; half /= 2) {
    values = Combine(monoid, Map(values, [&](Value value) { return Lanes(value, 0, half); }),
                     Map(values, [&](Value value) { return Lanes(value, half, half); }));
  }
  return values;
}

Prefixes ScanLanes(const Stage& stage, Tuple values) {
  const int count = values[0].lanes();
  const bool is_cuda = values[0].builder().target().is_cuda();
  if (is_cuda) values = ScanRegisters(stage, values);
  for (int distance = 1; !is_cuda && distance < count; distance *= 2) {
    values = Combine(stage.monoid, ShiftLanes(stage, values, distance), values);
  }
  const std::vector<int> last(is_cuda ? 1 : count, stage.reverse ? 0 : count - 1);
  return {stage.exclusive ? ShiftLanes(stage, values, 1) : values,
          Map(values, [&](Value value) { return ir::Shuffle({&value, 1}, last); })};
}

}  // namespace kiln
