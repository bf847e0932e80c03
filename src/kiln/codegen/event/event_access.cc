#include "kiln/codegen/event/event_access.h"

#include <algorithm>

namespace kiln::event {
namespace {

using ir::Value;

constexpr int kPrefetchBytes = 1024;

template <typename Function>
Value Permute(std::initializer_list<Value> sources, int lanes, const Function& source_lane) {
  std::vector<int> order(lanes);
  for (int lane = 0; lane < lanes; ++lane) order[lane] = source_lane(lane);
  return ir::Shuffle(sources, std::move(order));
}

int PartsOf(DType dtype) { return IsComplex(dtype) ? 2 : 1; }

Column MakeColumn(BufferId buffer, const TensorType& type, const Shape& strides) {
  Column column{buffer, type.dtype, strides.empty() ? DenseStrides(type.shape) : strides};
  column.strides.resize(3);
  return column;
}

// Neither operand is NaN. Of two zeros, the minimum has either's sign bit and the maximum both's.
Value OrderedExtreme(FoldKind kind, Value a, Value b) {
  const DType bits = a.dtype() == kF64 ? kU64 : kU32;
  const Value x = ir::Bitcast(a, bits);
  const Value y = ir::Bitcast(b, bits);
  const bool is_min = kind == FoldKind::kMin;
  return ir::Select(ir::Eq(a, b), ir::Bitcast(is_min ? x | y : x & y, a.dtype()),
                    is_min ? ir::Min(a, b) : ir::Max(a, b));
}

}  // namespace

Columns DeclareColumns(PlanBuilder& plan, const EventKernel& kernel) {
  Columns columns;
  for (const Input& input : kernel.inputs) {
    const BufferId buffer = plan.AddInput(input.type, input.strides);
    columns.inputs.push_back(MakeColumn(buffer, input.type, input.strides));
  }
  for (const EventOutput& output : kernel.outputs) {
    const TensorType type = kernel.TypeOf(output);
    columns.outputs.push_back(MakeColumn(plan.AddOutput(type), type, {}));
  }
  return columns;
}

EventWindow::EventWindow(KernelBuilder& kernel, Value first, int lanes, Value end)
    : kernel_(kernel), first_(first), lanes_(lanes), end_(end) {
  if (!end) return;
  mask_ = lanes == 1
              ? first < end
              : kernel.LaneIndex({kI32, lanes}) < ir::Convert(ir::Min(end - first, lanes), kI32);
}

EventWindow EventWindow::MovedTo(Value first) const {
  EventWindow moved = *this;
  moved.first_ = first;
  return moved;
}

Value EventWindow::Wide(ir::Operand index) const {
  return index.value ? ir::Convert(index.value, kI64) : kernel_.Constant(kI64, index.number);
}

Value EventWindow::LaneOffsets(Value offset, Value stride) const {
  return kernel_.LaneIndex({kI64, lanes_}) * stride + offset;
}

// For all lanes' parts, side by side.
ir::Access EventWindow::DenseAccess(DType dtype) const {
  if (lanes_ == 1) return {mask_, kernel_.target().is_cuda() ? SizeOf(dtype) : 0};
  if (!mask_ || !IsComplex(dtype)) return {mask_};
  return {Permute({mask_}, 2 * lanes_, [](int lane) { return lane / 2; })};
}

// Each element of an event asks for its share of a later window's bytes, so that together they
// sweep it from start to end.
void EventWindow::Prefetch(const Column& column, Value offset_in_event) const {
  if (!column.strides[0].IsConstant()) return;
  const int parts = PartsOf(column.dtype);
  const int part_bytes = SizeOf(ComponentType(column.dtype));
  // These count parts.
  const int64_t stride = std::max<int64_t>(1, column.strides[0].constant()) * parts;
  const int64_t window = stride * lanes_;
  const int64_t distance = std::max<int64_t>(1, kPrefetchBytes / part_bytes / window) * window;
  const Value start = first_ * stride + offset_in_event * lanes_;
  for (int part = 0; part < parts * lanes_; part += kLineBytes / part_bytes) {
    kernel_.Prefetch(kernel_.Bind(column.buffer), start + (distance + part));
  }
}

ir::ComplexValue EventWindow::Load(const Column& column, DType dtype, ir::Operand row,
                                   ir::Operand col) const {
  const ir::MemoryId memory = kernel_.Bind(column.buffer);
  const int parts = PartsOf(column.dtype);
  const auto stride = [&](int axis) { return kernel_.Int(column.strides[axis] * parts); };
  const Value within = Wide(row) * stride(1) + Wide(col) * stride(2);
  const Value offset = first_ * stride(0) + within;
  if (lanes_ > 1) Prefetch(column, within);

  Value loaded;
  if (lanes_ == 1 || column.strides[0] == 1) {
    loaded = kernel_.Load(memory, offset, lanes_ * parts, DenseAccess(column.dtype));
  } else if (parts == 1) {
    loaded = kernel_.Load(memory, LaneOffsets(offset, stride(0)), lanes_, {mask_});
  } else {
    // A load for each event is several times as fast as two gathers.
    std::vector<Value> pairs;
    for (int lane = 0; lane < lanes_; ++lane) {
      const Value event = end_ ? ir::Min(first_ + lane, end_ - 1) : first_ + lane;
      pairs.push_back(kernel_.Load(memory, event * stride(0) + within, 2));
    }
    loaded = ir::Concat(pairs);
  }
  if (parts == 1) return {ir::Convert(loaded, dtype)};
  const auto part = [&](int which) {
    return ir::Convert(Permute({loaded}, lanes_, [&](int lane) { return 2 * lane + which; }),
                       dtype);
  };
  return {part(0), part(1)};
}

void EventWindow::Store(const Column& column, ir::Operand element,
                        const ir::ComplexValue& value) const {
  const ir::MemoryId memory = kernel_.Bind(column.buffer);
  const int parts = PartsOf(column.dtype);
  const Value stride = kernel_.Int(column.strides[0] * parts);
  const Value offset = first_ * stride + Wide(element) * parts;
  if (lanes_ > 1 && column.strides[0] != 1) {
    kernel_.Store(memory, LaneOffsets(offset, stride), value.re, {mask_});
    if (parts == 2) kernel_.Store(memory, LaneOffsets(offset + 1, stride), value.im, {mask_});
    return;
  }
  const auto interleave = [&](int lane) { return lane / 2 + lane % 2 * lanes_; };
  const Value dense = parts == 1 ? value.re : Permute({value.re, value.im}, 2 * lanes_, interleave);
  kernel_.Store(memory, offset, dense, DenseAccess(column.dtype));
}

Value EventWindow::Neighbour(Value value, int distance) const {
  if (kernel_.target().is_cuda()) return ir::WarpShuffle(value, kernel_.LaneOfWarp() ^ distance);
  return Permute({value}, lanes_, [&](int lane) { return lane ^ distance; });
}

Value EventWindow::SubgroupReduce(SubgroupReduceOp op, int width, Value value) const {
  const SubgroupReduceInfo& info = InfoOf(op);
  const bool is_float = IsFloat(value.dtype());
  const bool skips_nan =
      is_float && (info.combine == FoldKind::kMin || info.combine == FoldKind::kMax);
  const Value identity = kernel_.Constant(
      value.type(), is_float ? Number(*info.float_identity) : Number(uint64_t{info.u32_identity}));
  const Value counts = ir::Both(mask_, skips_nan ? ir::Eq(value, value) : Value());
  if (counts) value = ir::Select(counts, value, identity);
  // Every combine commutes, so all lanes of a group end with the same bits.
  for (int distance = 1; distance < width; distance *= 2) {
    const Value other = Neighbour(value, distance);
    value = skips_nan ? OrderedExtreme(info.combine, value, other)
                      : ir::FoldCombine(info.combine, value, other);
  }
  return value;
}

}  // namespace kiln::event
