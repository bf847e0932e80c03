#include <algorithm>
#include <numeric>

#include "kiln/base/error.h"
#include "kiln/graph/grad/rules.h"

namespace kiln::grad {
namespace {

using enum OutOfBounds;

Value Iota(Value x, int axis) { return Reshape(Positions(x, axis), {x.shape()[axis]}); }

// Adds up `g`, whose axes from `axis` on are those of `index`, in an axis of this extent.
Value AddSlices(Value g, Value index, int axis, const Extent& extent, OutOfBounds oob = kSkip) {
  const Extent count = ElementCount(index.shape());
  Shape shape = g.shape();
  shape.insert(shape.erase(shape.begin() + axis, shape.begin() + axis + index.rank()), count);
  const Value slices = Reshape(g, shape);
  shape[axis] = extent;
  return IndexAdd(Full(g, 0.0, shape), Reshape(index, {count}), slices, axis, oob);
}

Value SliceAdjoint(Value g, Value x, const Attributes& slice) {
  if (slice.step == 1) {
    Pads pads(x.rank());
    pads[slice.axis] = {slice.start, x.shape()[slice.axis] - slice.start - slice.length};
    return Pad(g, pads);
  }
  const Value distance = Iota(x, slice.axis) - ValueOf(slice.start, x, kI64);
  const Value source = Where(Equal(Fmod(distance, slice.step), 0), Div(distance, slice.step), -1);
  return IndexSelect(g, source, slice.axis, kZero);
}

Value PadAdjoint(Value g, Value x, const Attributes& pad) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    const auto& [before, after] = pad.pads[axis];
    if (before == 0 && after == 0) continue;
    const Extent& extent = x.shape()[axis];
    g = pad.mode == PadMode::kConstant
            ? Slice(g, axis, before, extent)
            : AddSlices(g, Pad(Iota(x, axis), {pad.pads[axis]}, pad.mode), axis, extent);
  }
  return g;
}

Value UnfoldAdjoint(Value g, Value x, const Attributes& unfold) {
  const Value sources =
      Unfold(Iota(x, unfold.axis), 0, unfold.length.constant(), unfold.step, unfold.dilation);
  std::vector<int64_t> taps_after_windows(g.rank());
  std::iota(taps_after_windows.begin(), taps_after_windows.end(), 0);
  std::rotate(taps_after_windows.begin() + unfold.axis + 1, taps_after_windows.end() - 1,
              taps_after_windows.end());
  return AddSlices(Permute(g, taps_after_windows), sources, unfold.axis, x.shape()[unfold.axis]);
}

Value ReadAdjoint(const Site& site, Value g) {
  const Attributes& read = site.attributes();
  const Shape& shape = site.operand(0).shape();
  Value index = site.operand(1);
  if (read.oob == kClamp)
    index = Minimum(Relu(As(index, kI64)), ValueOf(shape[read.axis], g, kI64) - 1);
  const OutOfBounds oob = read.oob == kError ? kError : kSkip;
  if (site.node().op == Op::kIndexSelect)
    return AddSlices(g, index, read.axis, shape[read.axis], oob);
  return ScatterAdd(Full(g, 0.0, shape), index, g, read.axis, oob);
}

Adjoint WriteAdjoint(const Site& site, Value g, bool by_base) {
  const Attributes& write = site.attributes();
  const Value index = site.operand(1);
  const Value src = site.operand(2);
  const OutOfBounds oob = write.oob == kError ? kError : kZero;
  if (site.node().op == Op::kIndexAdd) return by_base ? g : IndexSelect(g, index, write.axis, oob);

  const auto read = [&](Value x) { return Gather(x, index, write.axis, oob); };
  const auto to_src = [&](Value spread) { return ReduceSumTo(spread, src.shape()); };
  if (write.scatter == ScatterKind::kAdd) return by_base ? g : to_src(read(g));
  if (write.scatter == ScatterKind::kAssign) {
    const Value writers = Positions(index, write.axis);
    const Value nobody = Filled(g, -1.0, kI64, g.shape());
    const Value last = Scatter(ScatterKind::kMax, nobody, index, writers, write.axis, write.oob);
    return by_base ? Where(last < 0, g, 0) : to_src(Where(Equal(read(last), writers), read(g), 0));
  }
  const Value base_hits = Attains(site.operand(0), site.result);
  const Value src_hits = Attains(src, read(site.result));
  const Value share = g / ScatterAdd(Cast(base_hits, g.dtype()), index, Cast(src_hits, g.dtype()),
                                     write.axis, write.oob);
  return by_base ? Where(base_hits, share, 0) : to_src(Where(src_hits, read(share), 0));
}

std::vector<int64_t> Inverse(const std::vector<int>& perm) {
  std::vector<int64_t> inverse(perm.size());
  for (int axis = 0; axis < std::ssize(perm); ++axis) inverse[perm[axis]] = axis;
  return inverse;
}

}  // namespace

Adjoint MovementAdjoint(const Site& site, size_t operand, const Extent& offset) {
  using enum Op;
  const Attributes& attributes = site.attributes();
  const int axis = attributes.axis;
  const Value x = site.operand(operand);
  if (site.node().op == kBroadcastTo) return site.adjoint.SumTo(site.result.shape(), x.shape());
  const Value g = site.Expanded();
  switch (site.node().op) {
    case kPermute:
      return Permute(g, Inverse(attributes.perm));
    case kReshape:
      return Reshape(g, x.shape());
    case kUnsqueeze:
      return Squeeze(g, axis);
    case kSqueeze:
      return Unsqueeze(g, axis);
    case kSlice:
      return SliceAdjoint(g, x, attributes);
    case kConcat:
      return Slice(g, axis, offset, x.shape()[axis]);
    case kFlip:
      return Flip(g, axis);
    case kRoll:
      if (attributes.shift == INT64_MIN) return Roll(Roll(g, axis, INT64_MAX), axis, 1);
      return Roll(g, axis, -attributes.shift);
    case kPad:
      return PadAdjoint(g, x, attributes);
    case kTriu:
      return Triu(g, attributes.diagonal);
    case kTril:
      return Tril(g, attributes.diagonal);
    case kUnfold:
      return UnfoldAdjoint(g, x, attributes);
    case kIndexSelect:
    case kGather:
      return ReadAdjoint(site, g);
    case kIndexAdd:
    case kScatterAdd:
    case kScatter:
      return WriteAdjoint(site, g, operand == 0);
    default:
      Bug("a layout op has no derivative");
  }
}

}  // namespace kiln::grad
