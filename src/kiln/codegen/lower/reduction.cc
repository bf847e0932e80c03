// Folds, prefix scans, and the ops that are spelled with them.

#include <utility>

#include "kiln/base/error.h"
#include "kiln/codegen/lower/lowering.h"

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
                                  Monoid::kLogAddExp};
  return kByKind[static_cast<size_t>(kind)];
}

Tensor PrefixScan(Lowering& lowering, const Tensor& x, const Attributes& attributes) {
  const DType dtype = lowering.terms[x.term()].dtype;
  const AxisSet axes = lowering.AxesOf(x.parts);
  Shape lines = x.shape;
  lines[attributes.axis] = 1;
  const Store prefixes = lowering.Allocate(dtype, x.shape, axes);
  lowering.Emit({.kind = Stage::Kind::kScan,
                 .shape = x.shape,
                 .folded = AxisBit(attributes.axis),
                 .values = x.parts,
                 .stores = {prefixes},
                 .totals = {lowering.Allocate(dtype, lines, axes)},
                 .monoid = MonoidOf(attributes.scan),
                 .reverse = attributes.reverse,
                 .exclusive = attributes.exclusive});
  return {x.shape, {lowering.LoadFrom(prefixes)}};
}

struct Exponentials {
  TermId centred;  // x - max(x).
  TermId each;
  TermId sum;
};

Exponentials Exponentiate(Lowering& lowering, const Tensor& x, AxisSet axes) {
  Terms& terms = lowering.terms;
  const TermId highest = FoldOne(lowering, x.shape, axes, Monoid::kMax, x.term());
  const TermId centred = terms.Apply(Op::kSub, {x.term(), highest});
  const TermId each = terms.Make({TermKind::kSoftExp, terms[centred].dtype, {}, 0, {centred}});
  return {centred, each, FoldOne(lowering, x.shape, axes, Monoid::kAdd, each)};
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

Tensor Reduce(Lowering& lowering, const Tensor& x, const Node& node) {
  AxisSet axes = 0;
  Shape counted;
  for (const int axis : node.attributes.axes) {
    axes |= AxisBit(axis);
    counted.push_back(x.shape[axis]);
  }
  const bool is_mean = node.op != Op::kReduce;
  const Monoid monoid = is_mean ? Monoid::kAdd : static_cast<Monoid>(node.attributes.fold);
  TermId total = FoldOne(lowering, x.shape, axes, monoid, x.term());
  if (is_mean) {
    const TermId count = lowering.Count(ElementCount(counted), PartType(node.type.dtype));
    total = lowering.terms.Apply(Op::kDiv, {total, count});
  }
  return Collapse(lowering, total, x.shape, axes, node.type.shape);
}

Tensor ArgExtreme(Lowering& lowering, const Tensor& x, const Node& node) {
  Terms& terms = lowering.terms;
  const int axis = node.attributes.axis;
  const Extent& extent = x.shape[axis];
  const DType dtype = (INT32_MAX - extent).IsNonNegative() ? kI32 : kI64;
  const TermId position = terms.Cast(terms.ValueOf(terms.Axis(axis, extent)), dtype);
  const Monoid monoid = node.op == Op::kArgmax ? Monoid::kArgMax : Monoid::kArgMin;
  const TermId best = lowering.Fold(x.shape, AxisBit(axis), monoid, {x.term(), position})[1];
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
