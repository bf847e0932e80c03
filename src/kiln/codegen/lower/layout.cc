// Layout ops and indexed reads: each says where an element of its result comes from.

#include <algorithm>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/codegen/choose/storing.h"
#include "kiln/codegen/lower/lowering.h"
#include "kiln/codegen/memory_order.h"

namespace kiln {
namespace {

// The piece, placed from `start` along `axis` in a tensor of `shape`, and unspecified elsewhere.
Tensor Piece(Lowering& lowering, const Tensor& piece, const Shape& shape, int axis,
             const Extent& start) {
  Terms& terms = lowering.terms;
  Point point = terms.Axes(shape);
  point[axis] = point[axis] - start;
  const TermId inside =
      terms.And(terms.Holds(point[axis]), terms.Less(point[axis], piece.shape[axis]));
  return lowering.Reindex(piece, shape, point, inside);
}

Tensor SelectPieces(Lowering& lowering, Operands pieces, const Shape& shape, int axis) {
  const Index position = lowering.terms.Axis(axis, shape[axis]);
  Tensor result = Piece(lowering, pieces[0], shape, axis, 0);
  Extent start = pieces[0].shape[axis];
  for (const Tensor& piece : pieces.subspan(1)) {
    result = lowering.Select(lowering.terms.Less(position, start), result,
                             Piece(lowering, piece, shape, axis, start));
    start += piece.shape[axis];
  }
  return result;
}

// `length` elements from `start`, `step` apart.
Tensor Slice(Lowering& lowering, const Tensor& x, int axis, const Extent& start,
             const Extent& length, int64_t step = 1) {
  Shape shape = x.shape;
  shape[axis] = length;
  Point point = lowering.terms.Axes(shape);
  point[axis] = point[axis] * step + start;
  return lowering.Reindex(x, shape, point);
}

Tensor Roll(Lowering& lowering, const Tensor& x, int axis, int64_t shift) {
  PlanBuilder& plan = lowering.plan;
  const Extent& extent = x.shape[axis];
  const auto modulo = [&](int64_t value) { return value - extent * plan.FloorDiv(value, extent); };
  // A negative shift goes through its complement, since the lowest i64 has no negation.
  const Extent moved = plan.Max(shift >= 0 ? modulo(shift) : extent - 1 - modulo(~shift), 0);
  if (IsBelow(CountAlong(x.shape, ~(AxisBit(axis + 1) - 1)), kShortestRun)) {
    // Two runs of adjacent elements load faster than one that wraps around.
    const std::array pieces = {Slice(lowering, x, axis, extent - moved, moved),
                               Slice(lowering, x, axis, 0, extent - moved)};
    return SelectPieces(lowering, pieces, x.shape, axis);
  }
  Point point = lowering.terms.Axes(x.shape);
  point[axis] = lowering.terms.Mod(point[axis] + extent - moved, extent);
  return lowering.Reindex(x, x.shape, point);
}

Tensor PadAxis(Lowering& lowering, const Tensor& x, const Node& node, int axis) {
  Terms& terms = lowering.terms;
  const auto& [before, after] = node.attributes.pads[axis];
  const Extent& extent = x.shape[axis];
  const PadMode mode = node.attributes.mode;
  Shape shape = x.shape;
  shape[axis] = node.type.shape[axis];

  if (mode != PadMode::kConstant && static_cast<size_t>(axis) + 1 < shape.size()) {
    Point point = terms.Axes(shape);
    const Index inner = point[axis] - before;
    TermId source = terms.ValueOf(inner);
    if (mode == PadMode::kReflect) {
      source = terms.Select(terms.Less(inner, extent), source,
                            terms.ValueOf(Index(extent * 2 - 2) - inner));
      source = terms.Select(terms.Holds(inner), source, terms.ValueOf(inner * -1));
    }
    point[axis] = terms.Clamp(source, extent);
    return lowering.Reindex(x, shape, point);
  }
  const auto margin = [&](const Extent& length, const Extent& mirrored, const Extent& edge) {
    if (mode == PadMode::kReflect) return Slice(lowering, x, axis, mirrored, length, -1);
    if (mode == PadMode::kReplicate) return Slice(lowering, x, axis, edge, length, 0);
    Shape margin_shape = x.shape;
    margin_shape[axis] = length;
    return lowering.Fill({node.type.dtype, margin_shape}, node.attributes.value.value_or(0.0));
  };
  const std::array pieces = {margin(before, before, 0), x, margin(after, extent - 2, extent - 1)};
  return SelectPieces(lowering, pieces, shape, axis);
}

Tensor Triangle(Lowering& lowering, const Tensor& x, const Node& node) {
  // No extent comes near this, and the sums below cannot overflow with it.
  constexpr int64_t kFarthest = int64_t{1} << 50;
  Terms& terms = lowering.terms;
  const Point point = terms.Axes(x.shape);
  const Index above = point.back() - point[point.size() - 2] -
                      std::clamp(node.attributes.diagonal, -kFarthest, kFarthest);
  const TermId kept = terms.Holds(node.op == Op::kTriu ? above : above * -1);
  return lowering.Select(kept, x, lowering.Fill(node.type, int64_t{0}));
}

}  // namespace

Tensor CopyPieces(Lowering& lowering, Operands pieces, const TensorType& type, int axis) {
  Terms& terms = lowering.terms;
  AxisSet axes = 0;
  bool is_narrow = true;
  for (const Tensor& piece : pieces) {
    axes |= lowering.AxesOf(piece.parts);
    is_narrow = is_narrow && terms[Narrowest(terms, piece.term())].dtype == type.dtype;
  }
  const DType dtype = is_narrow ? type.dtype : PartType(type.dtype);
  Tensor result{type.shape};
  for (size_t part = 0; part < pieces[0].parts.size(); ++part) {
    const Store whole = lowering.Allocate(dtype, type.shape, axes);
    Extent start;
    for (const Tensor& piece : pieces) {
      Point point = terms.Axes(piece.shape);
      point[axis] = point[axis] + start;
      const Index offset = Rewriter(terms, Substitution::Of(point))(whole.offset);
      lowering.Emit({.shape = piece.shape,
                     .values = {terms.Cast(piece.parts[part], dtype)},
                     .stores = {{whole.buffer, offset}}});
      start += piece.shape[axis];
    }
    result.parts.push_back(lowering.LoadFrom(whole));
  }
  return result;
}

Tensor LowerLayout(Lowering& lowering, const Node& node, Operands operands) {
  const Attributes& attributes = node.attributes;
  const Shape& shape = node.type.shape;
  const Tensor& x = operands[0];
  const int axis = attributes.axis;
  const Point point = lowering.terms.Axes(shape);
  switch (node.op) {
    case Op::kPermute: {
      Point source(point.size());
      for (size_t i = 0; i < point.size(); ++i) source[attributes.perm[i]] = point[i];
      return lowering.Reindex(x, shape, source);
    }
    case Op::kReshape:
    case Op::kUnsqueeze:
    case Op::kSqueeze:
      return lowering.Reshape(x, shape);
    case Op::kBroadcastTo:
      return lowering.Broadcast(x, shape);
    case Op::kSlice:
      return Slice(lowering, x, axis, attributes.start, shape[axis], attributes.step);
    case Op::kFlip:
      return Slice(lowering, x, axis, shape[axis] - 1, shape[axis], -1);
    case Op::kRoll:
      return Roll(lowering, x, axis, attributes.shift);
    case Op::kConcat:
      if (!IsWorthSelecting(operands.size()))
        return CopyPieces(lowering, operands, node.type, axis);
      return SelectPieces(lowering, operands, shape, axis);
    case Op::kPad: {
      Tensor padded = x;
      for (size_t i = shape.size(); i-- > 0;) {
        if (padded.shape[i] != shape[i]) padded = PadAxis(lowering, padded, node, i);
      }
      return padded;
    }
    case Op::kTriu:
    case Op::kTril:
      return Triangle(lowering, x, node);
    case Op::kUnfold: {
      Point source(point.begin(), point.end() - 1);
      source[axis] = point[axis] * attributes.step + point.back() * attributes.dilation;
      return lowering.Reindex(x, shape, source);
    }
    default:
      Bug("not a canonical layout op");
  }
}

TermId InRange(Terms& terms, TermId index, const Extent& extent) {
  if (const Term& position = terms[index]; position.kind == TermKind::kIndex) {
    return terms.And(terms.Holds(position.index), terms.Less(position.index, extent));
  }
  return terms.Apply(Op::kLt, {terms.Cast(index, kU64), terms.Cast(terms.ValueOf(extent), kU64)});
}

Tensor LowerIndexedRead(Lowering& lowering, const Node& node, Operands operands) {
  Terms& terms = lowering.terms;
  const Shape& shape = node.type.shape;
  const Tensor& x = operands[0];
  const int axis = node.attributes.axis;
  const Extent& extent = x.shape[axis];

  Point source = terms.Axes(shape);
  TermId index = operands[1].term();
  if (node.op == Op::kIndexSelect) {
    const auto first = source.begin() + axis;
    const auto last = first + operands[1].shape.size();
    // Along the last axis, every row would work out all the indices again.
    const Extent uses = last == source.end() ? CountAlong(x.shape, ~AxisBit(axis)) : 1;
    index = lowering.Reindex(lowering.Repeated(operands[1], uses), shape, {first, last}).term();
    source.emplace(source.erase(first, last));
  }
  index = terms.Cast(index, kI64);
  // Clamping keeps every access inside the tensor with no branch, unless the axis is empty.
  source[axis] = terms.Clamp(index, extent);
  const TermId has_elements = terms.Less(0, extent);
  Tensor result = lowering.Reindex(x, shape, source, has_elements);

  const OutOfBounds oob = node.attributes.oob;
  const TermId found = oob == OutOfBounds::kClamp ? has_elements : InRange(terms, index, extent);
  if (oob == OutOfBounds::kZero) {
    return lowering.Select(found, result, lowering.Fill(node.type, int64_t{0}));
  }
  for (TermId& part : result.parts) part = terms.Check(part, terms.Not(found));
  return result;
}

}  // namespace kiln
