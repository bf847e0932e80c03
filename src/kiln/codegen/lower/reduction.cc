// Folds, prefix scans, and the ops that are spelled with them.

#include <array>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/codegen/lower/lowering.h"
#include "kiln/codegen/match/softmax.h"

namespace kiln {
namespace {

AxisSet LastAxis(const Tensor& x) { return AxisBit(x.shape.size() - 1); }

TermId FoldOne(Lowering& lowering, const Shape& shape, AxisSet axes, Monoid monoid, TermId value) {
  return lowering.Fold(shape, axes, monoid, {value})[0];
}

// Folded parts as a tensor of `result`, which may lack the folded axes.
Tensor Collapse(Lowering& lowering, std::vector<TermId> parts, const Shape& shape, AxisSet folded,
                const Shape& result) {
  return lowering.Reshape({Restrict(shape, ~folded), std::move(parts)}, result);
}

Monoid OnParts(Monoid monoid, const Tensor& x) {
  return monoid == Monoid::kMul && x.parts.size() == 2 ? Monoid::kComplexMul : monoid;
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
             .monoid = OnParts(MonoidOf(attributes.scan), x),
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

TermId Centred(Lowering& lowering, const Tensor& x) {
  const TermId highest = FoldOne(lowering, x.shape, LastAxis(x), Monoid::kMax, x.term());
  return lowering.terms.Apply(Op::kSub, {x.term(), highest});
}

TermId SoftExp(Terms& terms, TermId centred) {
  return terms.Make({TermKind::kSoftExp, terms[centred].dtype, {}, 0, {centred}});
}

// Of values from which their maximum has been taken.
TermId Softmax(Lowering& lowering, const Shape& shape, AxisSet axes, TermId centred) {
  Terms& terms = lowering.terms;
  const TermId each = SoftExp(terms, centred);
  const TermId sum = FoldOne(lowering, shape, axes, Monoid::kAdd, each);
  return terms.Apply(Op::kMul, {each, terms.Apply(Op::kRecip, {sum})});
}

Tensor LogSoftmax(Lowering& lowering, const Tensor& x) {
  Terms& terms = lowering.terms;
  const TermId centred = Centred(lowering, x);
  const TermId sum = FoldOne(lowering, x.shape, LastAxis(x), Monoid::kAdd, SoftExp(terms, centred));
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
  for (const int axis : node.attributes.axes) axes |= AxisBit(axis);
  const bool is_mean = node.op != Op::kReduce;
  const Monoid monoid = is_mean ? Monoid::kAdd : static_cast<Monoid>(node.attributes.fold);
  std::vector<TermId> total = lowering.Fold(x.shape, axes, OnParts(monoid, x), x.parts);
  if (is_mean) {
    const TermId count = lowering.Count(CountAlong(x.shape, axes), PartType(node.type.dtype));
    total[0] = lowering.terms.Apply(Op::kDiv, {total[0], count});
  }
  return Collapse(lowering, std::move(total), x.shape, axes, node.type.shape);
}

Tensor ArgExtreme(Lowering& lowering, const Tensor& x, const Node& node) {
  Terms& terms = lowering.terms;
  const int axis = node.attributes.axis;
  const TermId position = terms.ValueOf(terms.Axis(axis, x.shape[axis]));
  const Monoid monoid = node.op == Op::kArgmax ? Monoid::kArgMax : Monoid::kArgMin;
  const TermId best = lowering.Fold(x.shape, AxisBit(axis), monoid, {x.term(), position})[1];
  return Collapse(lowering, {best}, x.shape, AxisBit(axis), node.type.shape);
}

}  // namespace

Tensor RespellSoftmax(Lowering& lowering, const Tensor& tensor) {
  Terms& terms = lowering.terms;
  const std::optional<Exponentials> found =
      MatchSoftmax(lowering.producers(), tensor.term(), tensor.shape);
  if (!found) return tensor;
  const TermId centred = terms.Apply(Op::kSub, {found->x, found->highest});
  const Shape varying = Restrict(tensor.shape, terms.AxesOf(centred));
  return {tensor.shape, {Softmax(lowering, varying, found->axes, centred)}};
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
      return {x.shape, {Softmax(lowering, x.shape, LastAxis(x), Centred(lowering, x))}};
    default:
      Bug("not a canonical reduction");
  }
}

}  // namespace kiln
