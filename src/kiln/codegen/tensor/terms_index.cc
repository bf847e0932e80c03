// Index arithmetic: ranges, and divisions that ranges make unnecessary.

#include <algorithm>
#include <numeric>

#include "kiln/base/error.h"
#include "kiln/codegen/tensor/terms.h"

namespace kiln {
namespace {

int64_t FloorQuotient(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

struct Division {
  Index quotient;
  Index rest;
};

// index = quotient * divisor + rest, with every addend that the divisor divides in the quotient.
Division Separate(const Index& index, const Extent& divisor) {
  Division division;
  for (const auto& [atom, weight] : index.addends) {
    if (auto ratio = DivideExactly(weight, divisor)) {
      division.quotient.addends.push_back({atom, *std::move(ratio)});
    } else {
      division.rest.addends.push_back({atom, weight});
    }
  }
  const int64_t number = index.constant.constant();
  Extent& whole = division.quotient.constant;
  whole = DivideExactly(index.constant - number, divisor).value_or(0);
  if (const auto known = divisor.AsConstant()) whole += FloorQuotient(number, *known);
  division.rest.constant = index.constant - whole * divisor;
  return division;
}

// The sizes of the index's weights, largest first: the steps by which it might be coarsened.
std::vector<Extent> Steps(const Index& index) {
  std::vector<Extent> steps;
  for (const Index::Addend& addend : index.addends) {
    const Extent step = addend.weight.IsNonNegative() ? addend.weight : -addend.weight;
    if (step != 1 && step.IsNonNegative()) steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater(), [](const Extent& step) {
    return std::pair(step.terms().size(), step.constant());
  });
  return steps;
}

std::optional<Range> QuotientRange(const std::optional<Range>& range, const Extent& divisor) {
  if (!range) return std::nullopt;
  const auto known = divisor.AsConstant();
  Range quotient{0, range->highest};
  if (known && range->lowest.IsConstant()) {
    quotient.lowest = FloorQuotient(range->lowest.constant(), *known);
  } else if (!range->lowest.IsNonNegative()) {
    return std::nullopt;
  }
  if (known && range->highest.IsConstant()) {
    quotient.highest = FloorQuotient(range->highest.constant(), *known);
  } else if (const auto count = DivideExactly(range->highest + 1, divisor)) {
    quotient.highest = *count - 1;
  } else if (!range->lowest.IsNonNegative()) {
    return std::nullopt;
  }
  return quotient;
}

}  // namespace

std::optional<Range> Terms::RangeOf(const Index& index) const {
  Range range{index.constant, index.constant};
  try {
    for (const auto& [atom, weight] : index.addends) {
      const std::optional<Range>& part = entries_[atom].range;
      const bool rises = weight.IsNonNegative();
      if (!part || !(rises || (-weight).IsNonNegative())) return std::nullopt;
      range.lowest += weight * (rises ? part->lowest : part->highest);
      range.highest += weight * (rises ? part->highest : part->lowest);
    }
  } catch (const Error&) {
    return std::nullopt;  // A bound may overflow where no real position does.
  }
  return range;
}

Index Terms::Axis(int slot, const Extent& extent) {
  if (extent == 1) return 0;
  return Index::Atom(
      Intern({.kind = TermKind::kAxis, .id = slot, .extent = extent}, Range{0, extent - 1}));
}

Point Terms::Axes(const Shape& shape) {
  Point point;
  for (const Extent& extent : shape) point.push_back(Axis(point.size(), extent));
  return point;
}

Index Terms::Iteration(const Extent& count) {
  return Index::Atom(Intern({.kind = TermKind::kIteration, .extent = count}, Range{0, count - 1}));
}

std::optional<Index> Terms::DivideWithoutAtom(const Index& index, const Extent& divisor) const {
  const auto [quotient, rest] = Separate(index, divisor);
  const std::optional<Range> range = RangeOf(rest);
  if (!range) return std::nullopt;
  for (const int64_t bucket : {0, -1}) {
    if ((range->lowest - divisor * bucket).IsNonNegative() &&
        (divisor * (bucket + 1) - 1 - range->highest).IsNonNegative()) {
      return quotient + bucket;
    }
  }
  return std::nullopt;
}

Index Terms::FloorDiv(const Index& index, const Extent& divisor) {
  if (divisor == 1) return index;
  if (divisor == 0) return 0;
  if (auto quotient = DivideWithoutAtom(index, divisor)) return *std::move(quotient);

  const auto [quotient, rest] = Separate(index, divisor);
  // (16 * chunk + lane) / 64 is chunk / 4, which is the same in every lane.
  for (Extent step : Steps(rest)) {
    if (step.IsConstant()) step = std::gcd(step.constant(), divisor.KnownFactor());
    const std::optional<Extent> remaining = DivideExactly(divisor, step);
    if (step == 1 || !remaining) continue;
    if (const auto coarse = DivideWithoutAtom(rest, step)) {
      return quotient + FloorDiv(*coarse, *remaining);
    }
  }
  if (rest.addends.size() == 1 && rest == Index::Atom(rest.addends[0].atom)) {
    const Term& inner = (*this)[rest.addends[0].atom];
    if (inner.kind == TermKind::kQuotient) {
      return quotient + FloorDiv(inner.index, inner.extent * divisor);
    }
  }
  const Term atom{.kind = TermKind::kQuotient, .index = rest, .extent = divisor};
  return quotient + Index::Atom(Intern(atom, QuotientRange(RangeOf(rest), divisor)));
}

Index Terms::Mod(const Index& index, const Extent& divisor) {
  return index - FloorDiv(index, divisor) * divisor;
}

Index Terms::Clamp(TermId value, const Extent& extent) {
  if (extent == 0 || extent == 1) return 0;
  if (const Term& term = (*this)[value]; term.kind == TermKind::kIndex) {
    if (And(Holds(term.index), Less(term.index, extent)) == kTrue) return term.index;
  }
  const Term atom{.kind = TermKind::kClamp, .operands = {value}, .extent = extent};
  return Index::Atom(Intern(atom, Range{0, extent - 1}));
}

Point Terms::Digits(const Index& position, const Shape& shape) {
  Point point;
  Index above;
  const Shape strides = DenseStrides(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) {
      point.emplace_back(0);
      continue;
    }
    const Index quotient = FloorDiv(position, strides[axis]);
    point.push_back(quotient - above * shape[axis]);
    above = quotient;
  }
  return point;
}

TermId Terms::Holds(const Index& non_negative) {
  if (const std::optional<Range> range = RangeOf(non_negative)) {
    if (range->lowest.IsNonNegative()) return kTrue;
    if ((-range->highest - 1).IsNonNegative()) return kFalse;
  }
  // 16 * chunk + lane >= 64 is chunk >= 4, which is the same in every lane.
  for (const Extent& step : Steps(non_negative)) {
    if (!step.IsConstant()) continue;
    if (const auto coarse = DivideWithoutAtom(non_negative, step)) return Holds(*coarse);
  }
  // i / 5 >= 2 is i >= 10, so short runs that lie end to end can be swept as one.
  if (non_negative.addends.size() == 1 && non_negative.constant.IsConstant()) {
    constexpr int64_t kLongestRun = 64;
    const auto& [atom, sign] = non_negative.addends[0];
    const Term quotient = (*this)[atom];
    const int64_t bound = non_negative.constant.constant();
    if (quotient.kind == TermKind::kQuotient && IsBelow(quotient.extent, kLongestRun) &&
        bound > INT32_MIN && bound < INT32_MAX) {
      if (sign == 1) return Holds(quotient.index + quotient.extent * bound);
      if (sign == -1) return Holds(Index(quotient.extent * (bound + 1) - 1) - quotient.index);
    }
  }
  return Intern({.kind = TermKind::kHolds, .dtype = kBool, .index = non_negative});
}

}  // namespace kiln
