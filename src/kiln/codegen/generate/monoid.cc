#include "kiln/codegen/generate/monoid.h"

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

// exp of a difference that is not positive. Equal infinities give 1, as Min drops their NaN.
Value RatioOfExps(Value difference) { return ir::ExpOfNonPositive(Min(difference, 0.0)); }

Tuple CombineScaledSums(const Tuple& a, const Tuple& b) {
  const Value ratio = RatioOfExps(-Unary(ir::Opcode::kAbs, a[0] - b[0]));
  const Value a_leads = a[0] > b[0];
  return {FoldCombine(FoldKind::kMax, a[0], b[0]),
          MulAdd(ir::Select(a_leads, b[1], a[1]), ratio, ir::Select(a_leads, a[1], b[1]))};
}

Value FoldEach(Monoid monoid, std::span<const Tuple> parts,
               const std::function<Value(const Tuple&)>& term) {
  std::vector<Tuple> terms;
  for (const Tuple& part : parts) terms.push_back({term(part)});
  return CombineAll(monoid, std::move(terms))[0];
}

Tuple CombineScaledSums(std::span<const Tuple> parts) {
  const Value highest = FoldEach(Monoid::kMax, parts, [](const Tuple& part) { return part[0]; });
  return {highest, FoldEach(Monoid::kAdd, parts, [&](const Tuple& part) {
            return part[1] * RatioOfExps(part[0] - highest);
          })};
}

// Chan's update, about a centre that need not be the mean. A rounded mean is not, and taking it for
// one would lose the digits of a spread that is small beside it.
Tuple CombineMoments(std::span<const Tuple> parts) {
  const auto sum = [&](std::span<const Tuple> some,
                       const std::function<Value(const Tuple&)>& term) {
    return FoldEach(Monoid::kAdd, some, term);
  };
  const auto distances = [](const Tuple& part, Value from) {
    return part[0] * (part[1] - from) + part[2];
  };
  const Value count = sum(parts, [](const Tuple& part) { return part[0]; });
  const Value pivot = parts[0][1];
  const Value drift =
      sum(parts.subspan(1), [&](const Tuple& part) { return distances(part, pivot); });
  const Value centre = MulAdd(drift + parts[0][2], 1.0 / Max(count, 1.0), pivot);
  return {count, centre, sum(parts, [&](const Tuple& part) { return distances(part, centre); }),
          sum(parts, [&](const Tuple& part) {
            return MulAdd(distances(part, centre) + part[2], part[1] - centre, part[3]);
          })};
}

// Each lane takes the value `distance` lanes before it in scan order, or the identity.
Tuple ShiftLanes(const Stage& stage, const Tuple& values, int distance) {
  const int count = values[0].lanes();
  std::vector<int> lanes(count);
  for (int lane = 0; lane < count; ++lane) {
    const int source = stage.reverse ? lane + distance : lane - distance;
    lanes[lane] = source >= 0 && source < count ? source : count + (source + count) % count;
  }
  Tuple identity = Identity(stage.monoid, values);
  // LLVM shifts in zero bits with a slow expansion, and -0 with one fast shuffle.
  if (stage.monoid == Monoid::kAdd && IsFloat(values[0].dtype())) {
    identity[0] = values[0].builder().Constant(values[0].type(), -0.0);
  }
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
    case Monoid::kScaledSum:
      return {of(FoldKind::kMax, 0), of(FoldKind::kAdd, 1)};
    case Monoid::kMoments:
      return {of(FoldKind::kAdd, 0), of(FoldKind::kAdd, 1), of(FoldKind::kAdd, 2),
              of(FoldKind::kAdd, 3)};
    case Monoid::kArgMin:
      return {of(FoldKind::kMin, 0), of(FoldKind::kMin, 1)};
    case Monoid::kArgMax:
      return {of(FoldKind::kMax, 0), of(FoldKind::kMin, 1)};
    case Monoid::kComplexMul:
    case Monoid::kAffine:
      return {of(FoldKind::kMul, 0), of(FoldKind::kAdd, 1)};
    default:
      return {of(static_cast<FoldKind>(monoid), 0)};
  }
}

Tuple Combine(Monoid monoid, const Tuple& earlier, const Tuple& later) {
  switch (monoid) {
    case Monoid::kScaledSum:
      return CombineScaledSums(earlier, later);
    case Monoid::kMoments:
      return CombineMoments(std::array{earlier, later});
    case Monoid::kArgMin:
    case Monoid::kArgMax:
      return CombineArgExtreme(monoid, earlier, later);
    case Monoid::kComplexMul: {
      const auto [re, im] = ir::PlainProduct({earlier[0], earlier[1]}, {later[0], later[1]});
      return {re, im};
    }
    case Monoid::kAffine:
      return {later[0] * earlier[0], IsFloat(later[0].dtype())
                                         ? MulAdd(later[0], earlier[1], later[1])
                                         : later[0] * earlier[1] + later[1]};
    default:
      return {FoldCombine(static_cast<FoldKind>(monoid), earlier[0], later[0])};
  }
}

Tuple CombineAll(Monoid monoid, std::vector<Tuple> parts) {
  if (parts.size() > 2 && monoid == Monoid::kScaledSum) return CombineScaledSums(parts);
  if (parts.size() > 2 && monoid == Monoid::kMoments) return CombineMoments(parts);
  for (size_t step = 1; step < parts.size(); step *= 2) {
    for (size_t i = 0; i + step < parts.size(); i += 2 * step) {
      parts[i] = Combine(monoid, parts[i], parts[i + step]);
    }
  }
  return parts[0];
}

Tuple AddSample(const Tuple& moments, const Tuple& sample) {
  const Value centre = ir::Select(Eq(moments[0], 0.0), sample[1], moments[1]);
  const Value distance = sample[0] * (sample[1] - centre);
  return {moments[0] + sample[0], centre, moments[2] + distance,
          MulAdd(distance, distance, moments[3])};
}

Tuple MomentsOfLanes(const Tuple& samples) {
  const auto sample = [&](int lane) {
    return Map(samples, [&](Value value) { return Lane(value, lane); });
  };
  Tuple moments = sample(0);
  for (int lane = 1; lane < samples[0].lanes(); ++lane) moments = AddSample(moments, sample(lane));
  return moments;
}

Tuple FoldLanes(Monoid monoid, Tuple values) {
  if (values[0].builder().target().is_cuda() && CombinesInBulk(monoid)) {
    std::vector<Tuple> lanes(values[0].lanes());
    for (int lane = 0; lane < std::ssize(lanes); ++lane) {
      lanes[lane] = Map(values, [&](Value value) { return Lane(value, lane); });
    }
    return CombineAll(monoid, std::move(lanes));
  }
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
