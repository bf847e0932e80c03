#include <cfloat>
#include <cmath>

#include "kiln/base/error.h"
#include "kiln/graph/assembler.h"
#include "kiln/graph/grad/rules.h"

namespace kiln::grad {
namespace {

Value RestoreAxes(Value folded, const Attributes& fold) {
  if (fold.keepdim) return folded;
  for (const int axis : fold.axes) folded = Unsqueeze(folded, axis);
  return folded;
}

// Multiplies the other factors and never divides, so it is exact at zeros.
Adjoint ProductAdjoint(Adjoint g, Value x, const std::vector<int>& axes) {
  for (const int axis : axes) {
    g = g.Times(PrefixScan(ScanKind::kCumprod, x, axis, {.exclusive = true}) *
                PrefixScan(ScanKind::kCumprod, x, axis, {.reverse = true, .exclusive = true}));
    x = Reduce(FoldKind::kMul, x, axis, kKeepDim);
  }
  return g;
}

Adjoint ReduceAdjoint(const Site& site) {
  const Attributes& fold = site.attributes();
  const Value x = Widen(site.operand(0));
  const bool aligned = fold.keepdim || site.result.rank() == 0;
  Adjoint g = aligned ? site.adjoint : RestoreAxes(site.Expanded(), fold);
  if (site.node().op != Op::kReduce) {
    Extent count = 1;
    for (const int axis : fold.axes) count *= x.shape()[axis];
    const Value divisor = ValueOf(count, x, ComponentType(x.dtype()));
    return IsComplex(x.dtype()) ? g.Times(As(Recip(divisor), x.dtype())) : g.Over(divisor);
  }
  if (fold.fold == FoldKind::kAdd) return g;
  if (fold.fold == FoldKind::kMul) return ProductAdjoint(g, Conj(x), fold.axes);
  const Value hits = Attains(site.operand(0), RestoreAxes(site.result, fold));
  return Where(hits, g.Evaluate() / Sum(Cast(hits, x.dtype()), fold.axes, kKeepDim), 0);
}

// Element i is x[i + 1], and the last is zero.
Value ShiftBack(Value x, int axis) {
  Pads pads(x.rank());
  pads[axis].second = 1;
  return Slice(Pad(x, pads), axis, 1, x.shape()[axis]);
}

Value SumOfLater(Value x, int axis) {
  return PrefixScan(ScanKind::kCumsum, x, axis, {.reverse = true});
}

// dx[j] = y[j - 1] r[j], where r[j] = g[j] + x[j + 1] r[j + 1].
Value CumprodByRecurrence(Value g, Value x, int axis) {
  const auto backwards = [&](Value value) { return Flip(SwapAxes(value, 0, axis), 0); };
  const std::vector<Value> rows = {backwards(ShiftBack(x, axis)), backwards(g)};
  const Value zero = Full(x, 0.0, Shape(rows[0].shape().begin() + 1, rows[0].shape().end()));
  const auto step = [](Value later, const std::vector<Value>& row) {
    const Value r = row[0] * later + row[1];
    return ops::ScanStep{r, r};
  };
  const Value r = SwapAxes(Flip(Scan(zero, rows, x.shape()[axis], step).ys, 0), 0, axis);
  return PrefixScan(ScanKind::kCumprod, x, axis, {.exclusive = true}) * r;
}

// The sum over later i of g[i] y[i] / x[j], where y is the running product of x. From the first
// real y that is out of range, which its quotient need not be, the terms are taken in logarithms.
Value SumOfQuotients(Value g, Value x, int axis) {
  const Value y = PrefixScan(ScanKind::kCumprod, x, axis);
  if (IsComplex(x.dtype())) return SumOfLater(g * y, axis) / x;
  const double smallest = x.dtype() == kF32 ? FLT_MIN : DBL_MIN;
  const Value is_lost =
      PrefixScan(ScanKind::kCummax, (Abs(y) < smallest) | Equal(Abs(y), HUGE_VAL), axis);
  const Value logs = Log(Abs(As(x, kF64)));
  const Value signs = PrefixScan(ScanKind::kCumprod, Sign(x), axis);
  const Value lost = As(Where(is_lost, g * signs, 0), kF64);
  const auto positive_part = [&](Value weights) {
    const Value terms = Where(weights <= 0, -HUGE_VAL, Log(weights) + CumSum(logs, axis));
    return Exp(PrefixScan(ScanKind::kLogCumsumExp, terms, axis, {.reverse = true}) - logs);
  };
  return SumOfLater(Where(is_lost, 0, g * y), axis) / x +
         Sign(x) * As(positive_part(lost) - positive_part(-lost), x.dtype());
}

// For a scan's body, which cannot hold another scan. It divides only by elements before the first
// zero. That zero is taken as 1 for its own derivative, and later elements have none.
Value CumprodByDivision(Value g, Value x, int axis) {
  const Value is_zero = Equal(x, 0);
  const Value after_zero = PrefixScan(ScanKind::kCummax, is_zero, axis, {.exclusive = true});
  const Value patched = Where(is_zero > after_zero, 1, x);
  return Where(after_zero, 0,
               Where(is_zero, SumOfQuotients(g, patched, axis), SumOfQuotients(g, x, axis)));
}

Value RunningExtremeAdjoint(ScanKind kind, Value g, Value x, int axis) {
  const Value before = PrefixScan(kind, x, axis, {.exclusive = true});
  const Value beats = kind == ScanKind::kCummax ? x > before : x < before;
  const Value takes_over = beats | (Ne(x, x) & Equal(before, before));
  const Value holder =
      PrefixScan(ScanKind::kCummax, Where(takes_over, Positions(x, axis), 0), axis);
  return ScatterAdd(Full(x, 0.0, x.shape()), holder, g, axis, OutOfBounds::kSkip);
}

// The sum over later i of g[i] exp(x[j] - y[i]), taken in logarithms for each sign of g.
Value LogCumsumExpAdjoint(Value g, Value x, int axis) {
  constexpr ScanKind kKind = ScanKind::kLogCumsumExp;
  const Value y = PrefixScan(kKind, x, axis);
  const auto positive_part = [&](Value weights) {
    return Exp(x + PrefixScan(kKind, Log(Relu(weights)) - y, axis, {.reverse = true}));
  };
  return Where(Equal(x, -HUGE_VAL), 0, positive_part(g) - positive_part(-g));
}

Value InclusiveScanAdjoint(ScanKind kind, Value g, Value x, int axis) {
  if (kind == ScanKind::kLogCumsumExp) return LogCumsumExpAdjoint(g, x, axis);
  if (kind != ScanKind::kCumprod) return RunningExtremeAdjoint(kind, g, x, axis);
  const bool in_body = x.graph().InBody(x.id());
  x = Conj(x);
  return in_body ? CumprodByDivision(g, x, axis) : CumprodByRecurrence(g, x, axis);
}

Value PrefixScanAdjoint(const Site& site) {
  const Attributes& scan = site.attributes();
  if (scan.scan == ScanKind::kCumsum) {
    return PrefixScan(scan.scan, site.Expanded(), scan.axis, {!scan.reverse, scan.exclusive});
  }
  const auto forwards = [&](Value value) { return scan.reverse ? Flip(value, scan.axis) : value; };
  Value g = forwards(site.Expanded());
  if (scan.exclusive) g = ShiftBack(g, scan.axis);
  return forwards(InclusiveScanAdjoint(scan.scan, g, forwards(Widen(site.operand(0))), scan.axis));
}

Value ToSources(const Site& site, Value sources) {
  const Value g = site.Expanded();
  return ScatterAdd(Full(g, 0.0, site.operand(0).shape()), sources, g, site.attributes().axis,
                    OutOfBounds::kSkip);
}

// A 16-bit product stays one, for the hardware that it runs on. 8 bits are too few for an adjoint.
DType BackwardProductType(const Site& site) {
  const DType given = site.result.dtype();
  return SizeOf(given) == 2 ? given : ComputeType(given);
}

Adjoint GroupedMatMulAdjoint(const Site& site, size_t operand) {
  const DType dtype = BackwardProductType(site);
  const Value g = As(site.Expanded(), dtype);
  const Value other = Transpose(As(site.operand(1 - operand), dtype));
  const auto times = [&](Value a, Value b) { return Widen(GroupedMatMul(a, b, site.operand(2))); };
  if (operand == 1) return times(other, g);
  // The terms of a grouped sum become grouped rows, which only a left operand can have.
  return g.rank() == 2 ? times(g, other) : Transpose(times(Transpose(other), Transpose(g)));
}

// In f32, as the product of the scaled matrices.
Adjoint ScaledMatMulAdjoint(const Site& site, size_t operand) {
  // Each axis becomes its blocks, and the positions within one.
  const auto in_blocks = [&](Value x, size_t side) {
    Shape shape;
    for (const size_t axis : {0, 1}) {
      const Extent& blocks = site.operand(side + 2).shape()[axis];
      const Extent& extent = x.shape()[axis];
      shape.insert(shape.end(), {blocks, extent == blocks ? 1 : *DivideExactly(extent, blocks)});
    }
    return Reshape(Widen(x), shape);
  };
  const auto scaled = [&](Value x, size_t side) {
    return Reshape(in_blocks(x, side) * in_blocks(site.operand(side + 2), side), x.shape());
  };
  const size_t side = operand % 2;
  const Value other = Transpose(scaled(site.operand(1 - side), 1 - side));
  const Value g = side == 0 ? MatMul(site.Expanded(), other) : MatMul(other, site.Expanded());
  if (operand == side) return scaled(g, side);
  const Value scales = site.operand(operand);
  const Value terms = in_blocks(g * Widen(site.operand(side)), side);
  return Reshape(ReduceSumTo(terms, in_blocks(scales, side).shape()), scales.shape());
}

Adjoint MatMulAdjoint(const Site& site, size_t operand) {
  const DType dtype = BackwardProductType(site);
  Value g = As(site.Expanded(), dtype);
  Value other = Conj(As(site.operand(1 - operand), dtype));
  const Shape& shape = site.operand(operand).shape();
  if (operand == 1 && shape.size() == 2) {
    // One product over all the batches' rows, in place of a product for each and then a sum.
    const Extent rows = ElementCount(std::span(g.shape()).first(g.rank() - 1));
    g = Reshape(g, {rows, shape[1]});
    other = Reshape(other, {rows, shape[0]});
  }
  const Value product = operand == 0 ? MatMul(g, Transpose(other)) : MatMul(Transpose(other), g);
  return ReduceSumTo(Widen(product), shape);
}

Adjoint FusedAdjoint(const Site& site, size_t operand) {
  const Value g = site.Expanded();
  const Value first = Widen(site.operand(0));
  if (site.attributes().fused == FusedKind::kSoftmaxLastDim) {
    // Normalizing comes last, so that both sums take one pass.
    const Value weights = Exp(first - Max(first, -1, kKeepDim));
    const Value scale = Recip(Sum(weights, -1, kKeepDim));
    return weights * ((g - Sum(weights * g, -1, kKeepDim) * scale) * scale);
  }
  if (operand == 1) return SoftmaxBackward(first, g);
  const Value second = Widen(site.operand(1));
  return g * (second - Sum(second * first, -1, kKeepDim)) - second * Sum(g * first, -1, kKeepDim);
}

}  // namespace

Adjoint FoldAdjoint(const Site& site, size_t operand) {
  const Attributes& attributes = site.attributes();
  switch (site.node().op) {
    case Op::kReduce:
    case Op::kMeanAll:
    case Op::kMeanDim:
      return ReduceAdjoint(site);
    case Op::kPrefixScan:
      return PrefixScanAdjoint(site);
    case Op::kSort:
      return ToSources(site, Argsort(site.operand(0), attributes.axis, attributes.descending));
    case Op::kTopK:
      return ToSources(site,
                       ArgTopK(site.operand(0), attributes.k, attributes.axis, attributes.largest));
    case Op::kMatMul:
      return MatMulAdjoint(site, operand);
    case Op::kGroupedMatMul:
      return GroupedMatMulAdjoint(site, operand);
    case Op::kScaledMatMul:
      return ScaledMatMulAdjoint(site, operand);
    case Op::kLogSoftmaxLastDim: {
      const Value g = site.Expanded();
      return g - Softmax(Widen(site.operand(0))) * Sum(g, -1, kKeepDim);
    }
    case Op::kFused:
      return FusedAdjoint(site, operand);
    default:
      Bug("a fold has no derivative");
  }
}

}  // namespace kiln::grad
