// Folds, prefix scans, and the ops that are spelled with them.

#include <bit>
#include <cfloat>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/codegen/lower/fold_order.h"
#include "kiln/codegen/lower/lowering.h"
#include "kiln/codegen/memory_order.h"

namespace kiln {
namespace {

AxisSet LastAxis(const Tensor& x) { return AxisBit(x.shape.size() - 1); }

TermId FoldOne(Lowering& lowering, const Shape& shape, AxisSet axes, Monoid monoid, TermId value) {
  return lowering.Fold(shape, axes, monoid, {value})[0];
}

// A folded term as a tensor of `result`, which may lack the folded axes.
Tensor Collapse(Lowering& lowering, TermId term, Shape shape, AxisSet folded, const Shape& result) {
  for (size_t slot = 0; slot < shape.size(); ++slot) {
    if ((folded & AxisBit(slot)) != 0) shape[slot] = 1;
  }
  return lowering.Reshape({shape, {term}}, result);
}

Monoid MonoidOf(ScanKind kind) {
  constexpr std::array kByKind = {Monoid::kAdd, Monoid::kMul, Monoid::kMax, Monoid::kMin,
                                  Monoid::kScaledSum};
  return kByKind[static_cast<size_t>(kind)];
}

TermId One(Terms& terms, TermId like) { return terms.Constant(terms[like].dtype, 1.0); }

Tensor PrefixScan(Lowering& lowering, const Tensor& x, const Attributes& attributes) {
  Terms& terms = lowering.terms;
  Stage scan{.kind = Stage::Kind::kScan,
             .shape = x.shape,
             .folded = AxisBit(attributes.axis),
             .values = x.parts,
             .monoid = MonoidOf(attributes.scan),
             .reverse = attributes.reverse,
             .exclusive = attributes.exclusive};
  const bool is_scaled = scan.monoid == Monoid::kScaledSum;
  if (is_scaled) scan.values.push_back(One(terms, x.term()));
  const AxisSet axes = lowering.AxesOf(x.parts);
  Shape lines = x.shape;
  lines[attributes.axis] = 1;
  std::vector<TermId> prefix;
  for (const TermId value : scan.values) {
    scan.stores.push_back(lowering.Allocate(terms[value].dtype, x.shape, axes));
    scan.totals.push_back(lowering.Allocate(terms[value].dtype, lines, axes));
    prefix.push_back(lowering.LoadFrom(scan.stores.back()));
  }
  lowering.Emit(std::move(scan));
  if (!is_scaled) return {x.shape, prefix};
  // As a stage of its own, this joins the scan, so that no later kernel needs both parts.
  return lowering.Materialize(
      {x.shape, {terms.Apply(Op::kAdd, {prefix[0], terms.Apply(Op::kLog, {prefix[1]})})}});
}

// Whether a second fold over these axes would cost another trip to memory, or round of a cluster.
bool IsLongFold(const Lowering& lowering, const Tensor& x, AxisSet axes) {
  if (AxesToFoldFirst(lowering, x.shape, axes, x.parts) != 0) return true;
  const bool is_cuda = lowering.plan.target().is_cuda();
  const int last = static_cast<int>(x.shape.size()) - 1;
  // The last axis of a transposed tensor is not the innermost in memory.
  const bool is_innermost =
      std::bit_width(axes) == last + 1 &&
      ScatteredBytes(lowering.terms, lowering.plan, {.shape = x.shape, .values = x.parts},
                     lowering.AxesOf(x.parts), last) == 0;
  const int64_t longest_short = is_innermost ? (is_cuda ? 16384 : 65535) : 512;
  const std::optional<int64_t> count = CountAlong(x.shape, axes).AsConstant();
  return count ? *count > longest_short : is_cuda || !is_innermost;
}

struct Exponentials {
  TermId centred = 0;  // x - max(x).
  TermId each = 0;
  TermId sum = 0;
};

Exponentials Exponentiate(Lowering& lowering, const Tensor& x, AxisSet axes) {
  Terms& terms = lowering.terms;
  const auto around = [&](TermId highest) -> Exponentials {
    const TermId centred = terms.Apply(Op::kSub, {x.term(), highest});
    return {centred, terms.Make({TermKind::kSoftExp, terms[centred].dtype, {}, 0, {centred}})};
  };
  // The host would rather read a row once more than take each exponential twice.
  if (!lowering.plan.target().is_cuda() || !IsLongFold(lowering, x, axes)) {
    Exponentials result = around(FoldOne(lowering, x.shape, axes, Monoid::kMax, x.term()));
    result.sum = FoldOne(lowering, x.shape, axes, Monoid::kAdd, result.each);
    return result;
  }
  const std::vector<TermId> scaled =
      lowering.Fold(x.shape, axes, Monoid::kScaledSum, {x.term(), One(terms, x.term())});
  Exponentials result = around(scaled[0]);
  // An infinite maximum must make the whole row NaN.
  result.sum = terms.Apply(Op::kAdd, {scaled[1], terms.Apply(Op::kSub, {scaled[0], scaled[0]})});
  return result;
}

Tensor LogSoftmax(Lowering& lowering, const Tensor& x) {
  Terms& terms = lowering.terms;
  const auto [centred, each, sum] = Exponentiate(lowering, x, LastAxis(x));
  return {x.shape, {terms.Apply(Op::kSub, {centred, terms.Apply(Op::kLog, {sum})})}};
}

Tensor SoftmaxBackward(Lowering& lowering, const Tensor& y, const Tensor& g) {
  Terms& terms = lowering.terms;
  const TermId dot = FoldOne(lowering, y.shape, LastAxis(y), Monoid::kAdd,
                             terms.Apply(Op::kMul, {g.term(), y.term()}));
  return {y.shape, {terms.Apply(Op::kMul, {y.term(), terms.Apply(Op::kSub, {g.term(), dot})})}};
}

std::optional<TermId> SquaredTerm(const Term& term) {
  const bool is_square = term.kind == TermKind::kPowI
                             ? term.id == 2
                             : term.op == Op::kMul && term.operands.size() == 2 &&
                                   term.operands[0] == term.operands[1];
  return is_square ? std::optional(term.operands[0]) : std::nullopt;
}

// The sum behind mean(x), if `deviation` is x - mean(x) and the mean is over these axes.
Lowering::Summand* MatchDeviation(Lowering& lowering, TermId deviation, const Shape& shape,
                                  AxisSet axes) {
  Terms& terms = lowering.terms;
  const Term& term = terms[deviation];
  if (term.kind != TermKind::kApply || term.op != Op::kSub || !IsFloat(term.dtype)) return nullptr;
  const TermId count = lowering.Count(CountAlong(shape, axes), term.dtype);
  const TermId mean = term.operands[1];
  const auto sum =
      lowering.summands.find(terms[mean].operands.empty() ? mean : terms[mean].operands[0]);
  if (sum == lowering.summands.end()) return nullptr;
  Lowering::Summand& summand = sum->second;
  const bool matches = summand.shape == shape && summand.axes == axes &&
                       summand.value == term.operands[0] &&
                       mean == terms.Apply(Op::kDiv, {sum->first, count});
  return matches ? &summand : nullptr;
}

// The sum of squares about the true mean, from sums about a point near it.
TermId Recentre(Terms& terms, TermId count, TermId distances, TermId squares) {
  const DType dtype = terms[squares].dtype;
  const TermId excess =
      terms.Apply(Op::kMul, {distances, terms.Apply(Op::kDiv, {distances, count})});
  // This leaves an infinite sum infinite, and an empty one 0.
  const TermId finite =
      terms.Apply(Op::kFmin, {excess, terms.Constant(dtype, dtype == kF32 ? FLT_MAX : DBL_MAX)});
  return terms.Apply(Op::kMaximum,
                     {terms.Apply(Op::kSub, {squares, finite}), terms.Constant(dtype, 0.0)});
}

// Sums x - mean(x), or its square. The mean's rounding error does not reach a sum of squares.
TermId SumDeviations(Lowering& lowering, const Tensor& x, TermId deviation,
                     Lowering::Summand& sample) {
  Terms& terms = lowering.terms;
  const DType dtype = terms[deviation].dtype;
  const bool is_squared = x.term() != deviation;
  const TermId count = lowering.Count(CountAlong(x.shape, sample.axes), dtype);
  const auto sum = [&](TermId term) {
    return FoldOne(lowering, x.shape, sample.axes, Monoid::kAdd, term);
  };
  if (IsLongFold(lowering, x, sample.axes)) {
    if (sample.moments.empty()) {
      // This needs no mean, so it shares the mean's pass. Adding -0 is free.
      const TermId zero = terms.Constant(dtype, -0.0);
      sample.moments = lowering.Fold(x.shape, sample.axes, Monoid::kMoments,
                                     {One(terms, deviation), sample.value, zero, zero});
    }
    const std::vector<TermId>& moments = sample.moments;
    if (is_squared) return Recentre(terms, count, moments[2], moments[3]);
    const TermId shift = terms.Apply(Op::kSub, {moments[1], terms[deviation].operands[1]});
    const TermId moved = terms.Apply(Op::kAdd, {terms.Apply(Op::kMul, {count, shift}), moments[2]});
    return terms.Select(terms.Truth(count), moved, count);  // The mean of nothing is NaN.
  }
  // Narrow values lie too far apart for the error of their mean to matter.
  if (is_squared && lowering.Stored(sample.value) != sample.value) return sum(x.term());
  if (!sample.deviations) sample.deviations = sum(deviation);
  return is_squared ? Recentre(terms, count, *sample.deviations, sum(x.term()))
                    : *sample.deviations;
}

TermId Sum(Lowering& lowering, const Tensor& x, AxisSet axes) {
  const TermId deviation = SquaredTerm(lowering.terms[x.term()]).value_or(x.term());
  Lowering::Summand* sample = MatchDeviation(lowering, deviation, x.shape, axes);
  const TermId sum = sample != nullptr ? SumDeviations(lowering, x, deviation, *sample)
                                       : FoldOne(lowering, x.shape, axes, Monoid::kAdd, x.term());
  lowering.summands[sum] = {x.shape, axes, x.term()};
  return sum;
}

Tensor Reduce(Lowering& lowering, const Tensor& x, const Node& node) {
  AxisSet axes = 0;
  for (const int axis : node.attributes.axes) axes |= AxisBit(axis);
  const bool is_mean = node.op != Op::kReduce;
  const Monoid monoid = is_mean ? Monoid::kAdd : static_cast<Monoid>(node.attributes.fold);
  TermId total = monoid == Monoid::kAdd ? Sum(lowering, x, axes)
                                        : FoldOne(lowering, x.shape, axes, monoid, x.term());
  if (is_mean) {
    const TermId count = lowering.Count(CountAlong(x.shape, axes), PartType(node.type.dtype));
    total = lowering.terms.Apply(Op::kDiv, {total, count});
  }
  return Collapse(lowering, total, x.shape, axes, node.type.shape);
}

Tensor ArgExtreme(Lowering& lowering, const Tensor& x, const Node& node) {
  Terms& terms = lowering.terms;
  const int axis = node.attributes.axis;
  const Extent& extent = x.shape[axis];
  DType dtype = (INT32_MAX - extent).IsNonNegative() ? kI32 : kI64;
  TermId value = x.term();
  // Without mask registers, a comparison selects cheaply only among lanes of its own width.
  if (const Target& target = lowering.plan.target(); !target.is_cuda() && target.level < 4) {
    const int bytes = SizeOf(terms[value].dtype);
    if (bytes == 8) dtype = kI64;
    if (bytes < 4 && IsInteger(terms[value].dtype)) value = terms.Cast(value, kI32);
  }
  const TermId position = terms.Cast(terms.ValueOf(terms.Axis(axis, extent)), dtype);
  const Monoid monoid = node.op == Op::kArgmax ? Monoid::kArgMax : Monoid::kArgMin;
  const TermId best = lowering.Fold(x.shape, AxisBit(axis), monoid, {value, position})[1];
  return Collapse(lowering, terms.Cast(best, kI64), x.shape, AxisBit(axis), node.type.shape);
}

}  // namespace

Tensor LowerSoftmax(Lowering& lowering, const Tensor& x, AxisSet axes) {
  Terms& terms = lowering.terms;
  const auto [centred, each, sum] = Exponentiate(lowering, x, axes);
  return {x.shape, {terms.Apply(Op::kMul, {each, terms.Apply(Op::kRecip, {sum})})}};
}

Tensor LowerReduction(Lowering& lowering, const Node& node, Operands operands) {
  const Tensor& x = operands[0];
  switch (node.op) {
    case Op::kReduce:
    case Op::kMeanAll:
    case Op::kMeanDim:
      return Reduce(lowering, x, node);
    case Op::kArgmax:
    case Op::kArgmin:
      return ArgExtreme(lowering, x, node);
    case Op::kPrefixScan:
      return PrefixScan(lowering, x, node.attributes);
    case Op::kLogSoftmaxLastDim:
      return LogSoftmax(lowering, x);
    case Op::kFused:
      if (operands.size() == 2) return SoftmaxBackward(lowering, x, operands[1]);
      return LowerSoftmax(lowering, x, LastAxis(x));
    default:
      Bug("not a canonical reduction");
  }
}

}  // namespace kiln
