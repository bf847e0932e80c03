#include "kiln/graph/expression.h"

#include <numeric>

#include "kiln/base/error.h"
#include "kiln/graph/assembler.h"
#include "kiln/graph/context.h"

namespace kiln::ops {
namespace {

Value AddNode(GraphAssembler& graph, Op op, std::vector<ValueId> operands,
              const AttributeSpec& spec) {
  return {graph, InContext([&] { return NameOf(op); },
                           [&] { return graph.AddNode(op, std::move(operands), spec); })};
}

std::vector<Value> Resolve(const Operand& a, const Operand& b) {
  if (!a.value && !b.value) Invalid("one of two operands must be a tensor, to give the dtype");
  return {a.value ? *a.value : Full(*b.value, a.number),
          b.value ? *b.value : Full(*a.value, b.number)};
}

// add_scalar or mul_scalar, where that gives just what `op` would.
std::optional<Value> AsScalarOp(Op op, const Operand& a, const Operand& b) {
  if (a.value.has_value() == b.value.has_value()) return std::nullopt;
  const Value x = a.value ? *a.value : *b.value;
  const Number& number = a.value ? b.number : a.number;
  if (IsComplex(x.dtype())) return std::nullopt;
  if (op == Op::kAdd) return Apply(Op::kAddScalar, {x}, {.value = number});
  if (op == Op::kMul) return Apply(Op::kMulScalar, {x}, {.value = number});
  if (op != Op::kSub || !IsFloat(x.dtype())) return std::nullopt;
  if (a.value) return Apply(Op::kAddScalar, {x}, {.value = -ToDouble(number)});
  return Apply(Op::kAddScalar, {Neg(x)}, {.value = number});
}

Value AlongLastAxis(Op op, Value x, int64_t axis, const AttributeSpec& spec) {
  if (axis == -1 || axis == x.rank() - 1) return Apply(op, {x}, spec);
  return SwapAxes(Apply(op, {SwapAxes(x, axis, -1)}, spec), axis, -1);
}

}  // namespace

const TensorType& Value::type() const { return graph_->TypeOf(id_); }

Value Apply(Op op, const std::vector<Value>& operands, const AttributeSpec& spec) {
  if (operands.empty()) Invalid("{}: it has no operands", NameOf(op));
  GraphAssembler& graph = operands[0].graph();
  std::vector<ValueId> ids;
  for (const Value& operand : operands) {
    if (&operand.graph() != &graph) Invalid("{}: its operands are of two graphs", NameOf(op));
    ids.push_back(operand.id());
  }
  return AddNode(graph, op, std::move(ids), spec);
}

Value ApplyBinary(Op op, const Operand& a, const Operand& b) {
  const std::optional<Value> result = AsScalarOp(op, a, b);
  return result ? *result : Apply(op, Resolve(a, b));
}

Value Full(Value like, const Number& value, Shape shape) {
  return AddNode(like.graph(), Op::kConst, {},
                 {.value = value, .dtype = like.dtype(), .shape = std::move(shape)});
}

Value Clamp(Value x, std::optional<Number> min, std::optional<Number> max) {
  return Apply(Op::kClamp, {x}, {.min = min, .max = max});
}

Value Where(Value mask, const Operand& a, const Operand& b) {
  const std::vector<Value> sides = Resolve(a, b);
  return Apply(Op::kWhere, {mask, sides[0], sides[1]});
}

Value MaskedFill(Value x, Value mask, const Number& value) {
  return Apply(Op::kMaskedFill, {x, mask}, {.value = value});
}

Value Reduce(FoldKind kind, Value x, const Axes& axes, KeepDim keep) {
  return Apply(Op::kReduce, {x}, {.kind = kind, .axes = axes.list, .keepdim = keep == kKeepDim});
}

Value Sum(Value x, const Axes& axes, KeepDim keep) { return Reduce(FoldKind::kAdd, x, axes, keep); }
Value Max(Value x, const Axes& axes, KeepDim keep) { return Reduce(FoldKind::kMax, x, axes, keep); }
Value Min(Value x, const Axes& axes, KeepDim keep) { return Reduce(FoldKind::kMin, x, axes, keep); }

Value Mean(Value x, const Axes& axes, KeepDim keep) {
  if (axes.list && axes.list->size() == 1) {
    return Apply(Op::kMeanDim, {x}, {.axis = axes.list->front(), .keepdim = keep == kKeepDim});
  }
  if (!axes.list && keep != kKeepDim) return Apply(Op::kMeanAll, {x});
  if (!IsFloat(x.dtype())) Invalid("a mean needs floats, not {}", NameOf(x.dtype()));
  const Value wide = Widen(x);
  const Value sum = Sum(wide, axes, keep);
  return As(sum / ReducedCount(wide, axes), x.dtype());
}

Value ReduceSumTo(Value x, Shape shape) {
  return Apply(Op::kReduceSumTo, {x}, {.shape = std::move(shape)});
}

Value ReduceMaxTo(Value x, Shape shape) {
  return Apply(Op::kReduceMaxTo, {x}, {.shape = std::move(shape)});
}

Value Argmax(Value x, int64_t axis, KeepDim keep) {
  return Apply(Op::kArgmax, {x}, {.axis = axis, .keepdim = keep == kKeepDim});
}

Value Argmin(Value x, int64_t axis, KeepDim keep) {
  return Apply(Op::kArgmin, {x}, {.axis = axis, .keepdim = keep == kKeepDim});
}

Value ReducedCount(Value x, const Axes& axes, std::optional<DType> dtype) {
  return Apply(Op::kReducedCount, {x}, {.axes = axes.list, .dtype = dtype});
}

Value PrefixScan(ScanKind kind, Value x, int64_t axis, PrefixScanOptions options) {
  return Apply(
      Op::kPrefixScan, {x},
      {.kind = kind, .axis = axis, .reverse = options.reverse, .exclusive = options.exclusive});
}

Value Sort(Value x, int64_t axis, bool descending) {
  return Apply(Op::kSort, {x}, {.axis = axis, .descending = descending});
}

Value Argsort(Value x, int64_t axis, bool descending) {
  return Apply(Op::kArgsort, {x}, {.axis = axis, .descending = descending});
}

Value Softmax(Value x, int64_t axis) {
  return AlongLastAxis(Op::kFused, x, axis, {.kind = FusedKind::kSoftmaxLastDim});
}

Value LogSoftmax(Value x, int64_t axis) {
  return AlongLastAxis(Op::kLogSoftmaxLastDim, x, axis, {});
}

Value SoftmaxBackward(Value y, Value g) {
  return Apply(Op::kFused, {y, g}, {.kind = FusedKind::kSoftmaxLastDimBackward});
}

Value Permute(Value x, std::vector<int64_t> perm) {
  return Apply(Op::kPermute, {x}, {.perm = std::move(perm)});
}

Value SwapAxes(Value x, int64_t a, int64_t b) {
  std::vector<int64_t> perm(x.rank());
  std::iota(perm.begin(), perm.end(), 0);
  const auto entry = [&](int64_t axis) -> int64_t& {
    if (axis < -x.rank() || axis >= x.rank())
      Invalid("axis {} is out of range for rank {}", axis, x.rank());
    return perm[(axis + x.rank()) % x.rank()];
  };
  std::swap(entry(a), entry(b));
  return Permute(x, std::move(perm));
}

Value Reshape(Value x, Shape shape) {
  return Apply(Op::kReshape, {x}, {.shape = std::move(shape)});
}

Value BroadcastTo(Value x, Shape shape) {
  return Apply(Op::kBroadcastTo, {x}, {.shape = std::move(shape)});
}

Value Unsqueeze(Value x, int64_t axis) { return Apply(Op::kUnsqueeze, {x}, {.axis = axis}); }
Value Squeeze(Value x, int64_t axis) { return Apply(Op::kSqueeze, {x}, {.axis = axis}); }

Value Slice(Value x, int64_t axis, Extent start, Extent length, int64_t step) {
  return Apply(
      Op::kSlice, {x},
      {.axis = axis, .start = std::move(start), .length = std::move(length), .step = step});
}

Value Concat(const std::vector<Value>& parts, int64_t axis) {
  return Apply(Op::kConcat, parts, {.axis = axis});
}

Value Flip(Value x, int64_t axis) { return Apply(Op::kFlip, {x}, {.axis = axis}); }

Value Roll(Value x, int64_t axis, int64_t shift) {
  return Apply(Op::kRoll, {x}, {.axis = axis, .shift = shift});
}

Value Pad(Value x, Pads pads, PadMode mode, const Number& value) {
  return Apply(Op::kPad, {x}, {.pads = std::move(pads), .mode = mode, .value = value});
}

Value Triu(Value x, int64_t diagonal) { return Apply(Op::kTriu, {x}, {.diagonal = diagonal}); }
Value Tril(Value x, int64_t diagonal) { return Apply(Op::kTril, {x}, {.diagonal = diagonal}); }

Value Unfold(Value x, int64_t axis, int64_t length, int64_t step, int64_t dilation) {
  return Apply(Op::kUnfold, {x},
               {.axis = axis, .length = length, .step = step, .dilation = dilation});
}

Value IndexSelect(Value x, Value index, int64_t axis, OutOfBounds oob) {
  return Apply(Op::kIndexSelect, {x, index}, {.axis = axis, .oob = oob});
}

Value Gather(Value x, Value index, int64_t axis, OutOfBounds oob) {
  return Apply(Op::kGather, {x, index}, {.axis = axis, .oob = oob});
}

Value IndexAdd(Value base, Value index, Value src, int64_t axis, OutOfBounds oob) {
  return Apply(Op::kIndexAdd, {base, index, src}, {.axis = axis, .oob = oob});
}

Value ScatterAdd(Value base, Value index, Value src, int64_t axis, OutOfBounds oob) {
  return Apply(Op::kScatterAdd, {base, index, src}, {.axis = axis, .oob = oob});
}

Value Scatter(ScatterKind kind, Value base, Value index, Value src, int64_t axis, OutOfBounds oob) {
  return Apply(Op::kScatter, {base, index, src}, {.kind = kind, .axis = axis, .oob = oob});
}

ScanResult Scan(Value init, const std::vector<Value>& xs, const Extent& bound,
                const ScanBody& body) {
  std::vector<Value> rows;
  for (const Value& x : xs) {
    if (x.rank() == 0) Invalid("scan: xs[{}] has rank 0, and so no rows", rows.size());
    const TensorType row{x.dtype(), {x.shape().begin() + 1, x.shape().end()}};
    rows.push_back(ScanPlaceholder(init.graph(), ScanRole::kElem, std::ssize(rows), row));
  }
  const Value carry = ScanPlaceholder(init.graph(), ScanRole::kCarry, 0, init.type());
  const Value scan = ScanNode(init, xs, bound, body(carry, rows));
  return {scan, Apply(Op::kView, {scan}, {.slot = 1})};
}

Value ScanPlaceholder(GraphAssembler& graph, ScanRole role, int64_t index, const TensorType& type) {
  return AddNode(graph, Op::kScanPlaceholder, {},
                 {.role = role, .index = index, .dtype = type.dtype, .shape = type.shape});
}

Value ScanNode(Value init, const std::vector<Value>& xs, const Extent& bound, const ScanStep& step,
               ScanEmit emit) {
  std::vector<Value> operands = {init};
  operands.insert(operands.end(), xs.begin(), xs.end());
  operands.insert(operands.end(), {step.next, step.y});
  if (step.stop) operands.push_back(*step.stop);
  return Apply(
      Op::kScan, operands,
      {.n_xs = std::ssize(xs), .bound = bound, .emit = emit, .early_exit = step.stop.has_value()});
}

}  // namespace kiln::ops
