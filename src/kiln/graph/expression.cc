#include "kiln/graph/expression.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "kiln/base/error.h"
#include "kiln/graph/analysis.h"
#include "kiln/graph/assembler.h"
#include "kiln/graph/context.h"

namespace kiln::ops {
namespace {

Value AddNode(GraphAssembler& graph, Op op, std::vector<ValueId> operands,
              const AttributeSpec& spec) {
  return {graph, InContext([&] { return NameOf(op); },
                           [&] { return graph.AddNode(op, std::move(operands), spec); })};
}

bool GivesMask(Op op, std::span<const Value> operands) {
  using enum Op;
  if (op >= kEqual && op <= kGe) return true;
  if (op == kWhere) operands = operands.subspan(1);
  if (op == kIndexSelect || op == kGather) operands = operands.first(1);
  const bool only_moves = (op >= kTranspose && op <= kGather && op != kPad) || op == kStopGradient;
  const bool only_selects = (op >= kBitAnd && op <= kBitXor) || op == kMaximum || op == kMinimum ||
                            op == kWhere || op == kSort || op == kTopK;
  return (only_moves || only_selects) && std::ranges::all_of(operands, &Value::is_mask);
}

// Marks `y`, which holds only values of `x`, as a mask if that is one.
Value Like(Value x, Value y) { return {y.graph(), y.id(), x.is_mask()}; }

// Makes a mask of `y` if `x` is one.
Value TruthIfMask(Value x, Value y) { return x.is_mask() ? As(y, kBool) : y; }

Value Condition(Value x) { return x.dtype() == kU8 ? x : As(x, kBool); }

Value Fold(Op op, bool accumulates, Value x, const AttributeSpec& spec) {
  if (accumulates && IsInteger(x.dtype()) && x.dtype() != kU64) x = As(x, kI64);
  return TruthIfMask(x, Apply(op, {x}, spec));  // The fold of no masks may be 255.
}

Value AlongLastAxis(Op op, Value x, int64_t axis, const AttributeSpec& spec) {
  x = Inexact(x);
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
  const Value result = AddNode(graph, op, std::move(ids), spec);
  return {graph, result.id(), GivesMask(op, operands)};
}

Value Constant(GraphAssembler& graph, const Number& value, DType dtype, Shape shape) {
  if (dtype == kBool) {
    const int64_t truth = ToDouble(value) != 0 ? 1 : 0;
    return {graph, Constant(graph, truth, kU8, std::move(shape)).id(), /*is_mask=*/true};
  }
  return AddNode(graph, Op::kConst, {},
                 {.value = value, .dtype = dtype, .shape = std::move(shape)});
}

Value Full(Value like, const Number& value, Shape shape) {
  return Constant(like.graph(), value, like.dtype(), std::move(shape));
}

Value Cast(Value x, DType dtype) {
  return dtype == kBool ? Ne(x, 0) : Apply(Op::kCast, {x}, {.dtype = dtype});
}

Value As(Value x, DType dtype) {
  if (dtype == kBool && x.is_mask()) return x;
  return x.dtype() == dtype ? Value(x.graph(), x.id()) : Cast(x, dtype);
}

Value Conj(Value x) { return IsComplex(x.dtype()) ? Complex(Real(x), -Imag(x)) : x; }

Value Clamp(Value x, std::optional<Number> min, std::optional<Number> max) {
  for (const std::optional<Number>& bound : {min, max}) {
    if (bound && std::holds_alternative<double>(*bound)) x = Inexact(x);
  }
  return Apply(Op::kClamp, {x}, {.min = min, .max = max});
}

Value Where(Value mask, const Operand& a, const Operand& b) {
  const std::vector<Value> sides = Promoted({a, b}, mask);
  return Apply(Op::kWhere, {Condition(mask), sides[0], sides[1]});
}

Value MaskedFill(Value x, Value mask, const Number& value) {
  return TruthIfMask(x, Apply(Op::kMaskedFill, {x, Condition(mask)}, {.value = value}));
}

Value Reduce(FoldKind kind, Value x, const Axes& axes, KeepDim keep) {
  return Fold(Op::kReduce, kind == FoldKind::kAdd || kind == FoldKind::kMul, x,
              {.kind = kind, .axes = axes.list, .keepdim = keep == kKeepDim});
}

Value Sum(Value x, const Axes& axes, KeepDim keep) { return Reduce(FoldKind::kAdd, x, axes, keep); }
Value Max(Value x, const Axes& axes, KeepDim keep) { return Reduce(FoldKind::kMax, x, axes, keep); }
Value Min(Value x, const Axes& axes, KeepDim keep) { return Reduce(FoldKind::kMin, x, axes, keep); }

Value Mean(Value x, const Axes& axes, KeepDim keep) {
  if (IsInteger(x.dtype())) x = Cast(x, kF64);
  if (axes.list && axes.list->size() == 1) {
    return Apply(Op::kMeanDim, {x}, {.axis = axes.list->front(), .keepdim = keep == kKeepDim});
  }
  if (!axes.list && keep != kKeepDim) return Apply(Op::kMeanAll, {x});
  const Value wide = Widen(x);
  const Value sum = Sum(wide, axes, keep);
  return As(sum / ReducedCount(wide, axes, ComponentType(wide.dtype())), x.dtype());
}

Value ReduceSumTo(Value x, Shape shape) {
  return Fold(Op::kReduceSumTo, /*accumulates=*/true, x, {.shape = std::move(shape)});
}

Value ReduceMaxTo(Value x, Shape shape) {
  return Fold(Op::kReduceMaxTo, /*accumulates=*/false, x, {.shape = std::move(shape)});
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
  return Fold(
      Op::kPrefixScan, kind == ScanKind::kCumsum || kind == ScanKind::kCumprod, x,
      {.kind = kind, .axis = axis, .reverse = options.reverse, .exclusive = options.exclusive});
}

Value Sort(Value x, int64_t axis, bool descending) {
  return Apply(Op::kSort, {x}, {.axis = axis, .descending = descending});
}

Value Argsort(Value x, int64_t axis, bool descending) {
  return Apply(Op::kArgsort, {x}, {.axis = axis, .descending = descending});
}

Value TopK(Value x, Extent k, int64_t axis, bool largest) {
  return Apply(Op::kTopK, {x}, {.axis = axis, .k = std::move(k), .largest = largest});
}

Value ArgTopK(Value x, Extent k, int64_t axis, bool largest) {
  return Apply(Op::kArgTopK, {x}, {.axis = axis, .k = std::move(k), .largest = largest});
}

Value MatMul(Value a, Value b) {
  if (a.is_mask() && b.is_mask()) return As(MatMul(Inexact(a), Inexact(b)), kBool);
  return Apply(Op::kMatMul, Promoted({a, b}, a));
}

Value GroupedMatMul(Value a, Value b, Value offsets) {
  std::vector<Value> operands = Promoted({a, b}, a);
  operands.push_back(offsets);
  return Apply(Op::kGroupedMatMul, operands);
}

Value ScaledMatMul(Value a, Value b, Value a_scales, Value b_scales) {
  return Apply(Op::kScaledMatMul, {a, b, a_scales, b_scales});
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
  if (parts.empty()) Invalid("concat: it has no operands");
  return Apply(Op::kConcat, Promoted({parts.begin(), parts.end()}, parts[0]), {.axis = axis});
}

Value Flip(Value x, int64_t axis) { return Apply(Op::kFlip, {x}, {.axis = axis}); }

Value Roll(Value x, int64_t axis, int64_t shift) {
  return Apply(Op::kRoll, {x}, {.axis = axis, .shift = shift});
}

Value Pad(Value x, Pads pads, PadMode mode, const Number& value) {
  return TruthIfMask(x,
                     Apply(Op::kPad, {x}, {.pads = std::move(pads), .mode = mode, .value = value}));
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
  if (base.is_mask() && src.is_mask()) {
    return As(IndexAdd(Cast(base, kI64), index, Cast(src, kI64), axis, oob), kBool);
  }
  return Apply(Op::kIndexAdd, {base, index, src}, {.axis = axis, .oob = oob});
}

Value ScatterAdd(Value base, Value index, Value src, int64_t axis, OutOfBounds oob) {
  if (base.is_mask()) return Scatter(ScatterKind::kAdd, base, index, src, axis, oob);
  return Apply(Op::kScatterAdd, {base, index, src}, {.axis = axis, .oob = oob});
}

Value Scatter(ScatterKind kind, Value base, Value index, Value src, int64_t axis, OutOfBounds oob) {
  if (base.is_mask() && kind == ScatterKind::kAdd) kind = ScatterKind::kMax;
  return TruthIfMask(
      base, Apply(Op::kScatter, {base, index, src}, {.kind = kind, .axis = axis, .oob = oob}));
}

Value RandomBits(const RandomState& state, Shape shape) {
  std::vector<Value> words;
  for (const Operand& x : {Operand(state.seed), state.offset, state.stream}) {
    if (x.value && !IsInteger(x.value->dtype())) {
      Invalid("random_bits: a seed, offset or stream is an integer, not {}",
              NameOf(x.value->dtype()));
    }
    words.push_back(x.value ? As(*x.value, kU64) : Constant(state.seed.graph(), x.number, kU64));
  }
  return Apply(Op::kRandomBits, words, {.shape = std::move(shape)});
}

Value Uniform(const RandomState& state, Shape shape) {
  return Cast(Cast(RandomBits(state, std::move(shape)) >> 8, kI32), kF32) * 0x1p-24;
}

Value Dropout(Value x, const Operand& p, const RandomState& state) {
  if (!p.value && !(ToDouble(p.number) >= 0 && ToDouble(p.number) <= 1)) {
    Invalid("dropout: p is {}, but must be from 0 to 1", ToString(p.number));
  }
  x = Inexact(x);
  const Value wide = Widen(x);
  const DType real = ComponentType(wide.dtype());
  const Value chance = p.value ? As(*p.value, real) : Constant(x.graph(), p.number, real);
  return As(wide * Where(Uniform(state, x.shape()) >= chance, Recip(1 - chance), 0), x.dtype());
}

ScanResult Scan(Value init, const std::vector<Value>& xs, const Extent& bound, const ScanBody& body,
                ScanOptions options) {
  const auto one_of_each = [&](const std::vector<Value>& carries, const std::vector<Value>& rows) {
    const auto [next, y, stop] = body(carries[0], rows);
    return ScanManyStep{{next}, {y}, stop};
  };
  const auto [ys, carries] = ScanMany({init}, xs, bound, one_of_each, options);
  return {ys[0], carries[0]};
}

ScanManyResult ScanMany(const std::vector<Value>& inits, const std::vector<Value>& xs,
                        const Extent& bound, const ScanManyBody& body, ScanOptions options) {
  std::vector<Value> rows;
  for (const Value& x : xs) {
    if (options.axis < -x.rank() || options.axis >= x.rank()) {
      Invalid("scan: xs[{}] has rank {}, and so no axis {}", rows.size(), x.rank(), options.axis);
    }
    const TensorType row{x.dtype(), RowOf({.axis = static_cast<int>(options.axis)}, x.shape())};
    rows.push_back(Like(x, ScanPlaceholder(x.graph(), ScanRole::kElem, std::ssize(rows), row)));
  }
  std::vector<Value> carries;
  carries.reserve(inits.size());
  for (const Value& init : inits) {
    carries.push_back(Like(
        init, ScanPlaceholder(init.graph(), ScanRole::kCarry, std::ssize(carries), init.type())));
  }
  return ScanNode(inits, xs, bound, body(carries, rows), options);
}

Value ScanPlaceholder(GraphAssembler& graph, ScanRole role, int64_t index, const TensorType& type) {
  return AddNode(graph, Op::kScanPlaceholder, {},
                 {.role = role, .index = index, .dtype = type.dtype, .shape = type.shape});
}

ScanManyResult ScanNode(const std::vector<Value>& inits, const std::vector<Value>& xs,
                        const Extent& bound, const ScanManyStep& step, ScanOptions options) {
  if (step.nexts.size() != inits.size()) {
    Invalid("scan: it has {} carries, but a step gives {}", inits.size(), step.nexts.size());
  }
  for (size_t i = 0; i < inits.size(); ++i) {
    if (!inits[i].is_mask() || step.nexts[i].is_mask()) continue;
    Invalid("scan: the carry starts as a mask, but a step gives {}; cast one",
            NameOf(step.nexts[i].dtype()));
  }
  std::vector<Value> operands;
  for (const std::vector<Value>* part : {&inits, &xs, &step.nexts, &step.ys}) {
    operands.insert(operands.end(), part->begin(), part->end());
  }
  if (step.stop) operands.push_back(*step.stop);
  const Value scan = Apply(Op::kScan, operands,
                           {.axis = options.axis,
                            .reverse = options.reverse,
                            .n_xs = std::ssize(xs),
                            .bound = bound,
                            .early_exit = step.stop.has_value(),
                            .n_carries = std::ssize(inits),
                            .n_ys = std::ssize(step.ys)});
  ScanManyResult result;
  const auto next_slot = [&](Value like) {
    const int64_t slot = std::ssize(result.ys) + std::ssize(result.carries);
    return Like(like, slot == 0 ? scan : Apply(Op::kView, {scan}, {.slot = slot}));
  };
  for (const Value& y : step.ys) result.ys.push_back(next_slot(y));
  for (const Value& init : inits) result.carries.push_back(next_slot(init));
  return result;
}

}  // namespace kiln::ops
