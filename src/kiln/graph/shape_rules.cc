#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/graph/analysis.h"
#include "kiln/graph/node_checker.h"
#include "kiln/graph/size_limits.h"

namespace kiln {
namespace {

std::vector<int> AllAxes(size_t rank) {
  std::vector<int> axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Shape WithExtent(Shape shape, int axis, Extent extent) {
  shape[axis] = std::move(extent);
  return shape;
}

}  // namespace

Shape NodeChecker::InferShape() {
  using enum Op;
  if (IsElementwise(node_.op)) return ElementwiseShape();
  const bool keepdim = node_.attributes.keepdim;
  switch (node_.op) {
    case kSumAll:
    case kMaxAll:
    case kMinAll:
    case kMeanAll:
    case kReduce:
      return FoldShape(AxesOrAll(), keepdim);
    case kSumDim:
    case kMaxDim:
    case kMeanDim:
      return FoldShape({Axis()}, keepdim);
    case kReduceSumTo:
    case kReduceMaxTo:
      return FoldToShape();
    case kArgmax:
    case kArgmin: {
      const int axis = Axis();
      if (!Demand(ShapeOf(0)[axis] - 1, "the axis of an argmax or argmin is empty")) {
        Invalid("axis {} of {} is empty", axis, ShowOperand(0));
      }
      Shape shape = FoldShape({axis}, keepdim);
      node_.attributes.axes.clear();
      return shape;
    }
    case kPrefixScan:
    case kCumSum:
    case kSort:
    case kArgsort:
    case kFlip:
    case kRoll:
      Axis();
      return ShapeOf(0);
    case kTopK:
    case kArgTopK:
      return TopKShape();
    case kRandomBits:
      for (size_t i = 0; i < operands_.size(); ++i) {
        RequireBroadcast(ShapeOf(i), *spec_.shape, std::array{"seed", "offset", "stream"}[i]);
      }
      return NonNegative(*spec_.shape);
    case kMatMul:
      return MatMulShape();
    case kGroupedMatMul:
      return GroupedMatMulShape();
    case kScaledMatMul:
      return ScaledMatMulShape();
    case kLogSoftmaxLastDim:
    case kFused:
      return SoftmaxShape();
    case kTranspose:
    case kPermute:
      return PermuteShape();
    case kReshape:
      return ReshapeShape();
    case kBroadcastTo:
      RequireBroadcast(ShapeOf(0), *spec_.shape, "the operand");
      return NonNegative(*spec_.shape);
    case kUnsqueeze: {
      Shape shape = ShapeOf(0);
      node_.attributes.axis = ResolveAxis(*spec_.axis, shape.size() + 1, "axis");
      shape.insert(shape.begin() + node_.attributes.axis, 1);
      return shape;
    }
    case kSqueeze: {
      Shape shape = ShapeOf(0);
      const int axis = Axis();
      if (shape[axis] != 1) Invalid("axis {} of {} is not the constant 1", axis, ShowOperand(0));
      shape.erase(shape.begin() + axis);
      return shape;
    }
    case kSlice:
      return SliceShape();
    case kConcat:
      return ConcatShape();
    case kPad:
      return PadShape();
    case kTriu:
    case kTril:
      RequireRank(0, 2);
      return ShapeOf(0);
    case kUnfold:
      return UnfoldShape();
    case kIndexSelect:
    case kGather:
    case kIndexAdd:
    case kScatterAdd:
    case kScatter:
      return IndexedShape();
    case kConst:
    case kRuntimeScalar:
    case kScanPlaceholder:
      return NonNegative(spec_.shape.value_or(Shape{}));
    case kIota:
      node_.attributes.length = NonNegative(*spec_.length, "length");
      return {node_.attributes.length};
    case kReducedCount:
      node_.attributes.axes = AxesOrAll();
      return {};
    case kStopGradient:
      return ShapeOf(0);
    case kScan:
      return ScanShape();
    case kView:
      return {};  // It is typed like one of its scan's operands, which the assembler knows.
    default:
      Bug("an op has no shape rule");
  }
}

Shape NodeChecker::ElementwiseShape() const {
  Shape shape = ShapeOf(0);
  if (node_.op == Op::kMaskedFill) RequireBroadcast(ShapeOf(1), shape, "the mask");
  for (size_t i = 1; i < operands_.size(); ++i) {
    if (ShapeOf(i) != shape) shape = Broadcast(shape, ShapeOf(i));
  }
  return shape;
}

Shape NodeChecker::FoldShape(std::vector<int> axes, bool keepdim) {
  Shape shape;
  for (int axis = 0; axis < std::ssize(ShapeOf(0)); ++axis) {
    const bool folded = std::ranges::binary_search(axes, axis);
    if (!folded || keepdim) shape.push_back(folded ? 1 : ShapeOf(0)[axis]);
  }
  node_.attributes.axes = std::move(axes);
  return shape;
}

Shape NodeChecker::FoldToShape() {
  const Shape& from = ShapeOf(0);
  const Shape& to = *spec_.shape;
  RequireBroadcast(to, from, "'shape'");
  const int lacking = static_cast<int>(from.size() - to.size());
  for (int axis = 0; axis < std::ssize(from); ++axis) {
    if (axis < lacking || to[axis - lacking] != from[axis]) node_.attributes.axes.push_back(axis);
  }
  return to;
}

Shape NodeChecker::MatMulShape() const {
  RequireRank(0, 2);
  RequireRank(1, 2);
  const std::span<const Extent> a = ShapeOf(0);
  const std::span<const Extent> b = ShapeOf(1);
  if (a.back() != b[b.size() - 2]) {
    Invalid("the inner extents of {} and {} differ", ShowOperand(0), ShowOperand(1));
  }
  Shape shape = Broadcast(a.first(a.size() - 2), b.first(b.size() - 2));
  shape.insert(shape.end(), {a[a.size() - 2], b.back()});
  return shape;
}

Shape NodeChecker::GroupedMatMulShape() {
  const size_t rank = ShapeOf(1).size();
  if (ShapeOf(0).size() != 2 || (rank != 2 && rank != 3)) {
    Invalid("takes [m, k] by [groups, k, n] or by [k, n], not {} by {}", ShowOperand(0),
            ShowOperand(1));
  }
  if (ShapeOf(2).size() != 1) Invalid("the offsets, {}, must have one axis", ShowOperand(2));
  const Shape product = MatMulShape();
  const Extent& groups = ShapeOf(2)[0];
  if (!Demand(groups - 1, "a grouped product has no groups")) Invalid("needs at least one group");
  if (rank == 2) return {groups, product[0], product[1]};
  if (product[0] != groups) {
    Invalid("{} needs one offset for each of its matrices, not {}", ShowOperand(1), ShowOperand(2));
  }
  return {product[1], product[2]};
}

Shape NodeChecker::ScaledMatMulShape() const {
  for (size_t i = 0; i < operands_.size(); ++i) {
    if (ShapeOf(i).size() != 2) Invalid("{} must have two axes", ShowOperand(i));
  }
  for (const size_t side : {0, 1}) {
    for (const size_t axis : {0, 1}) {
      const Extent& extent = ShapeOf(side)[axis];
      const Extent& scales = ShapeOf(side + 2)[axis];
      const bool is_summed = axis != side;
      if (scales == 1 || (scales == extent && (!is_summed || extent == 0))) continue;
      const int64_t block =
          scales == 0 ? 0 : DivideExactly(extent, scales).value_or(0).AsConstant().value_or(0);
      if (block < 1) {
        Invalid("the scales, {}, must cut {} into equal blocks of a constant size",
                ShowOperand(side + 2), ShowOperand(side));
      }
      if (is_summed && block % kScaledTerms != 0) {
        Invalid(
            "each of the scales, {}, covers {} terms of the sum, but must cover all or a multiple "
            "of {}",
            ShowOperand(side + 2), block, kScaledTerms);
      }
    }
  }
  return MatMulShape();
}

Shape NodeChecker::SoftmaxShape() const {
  RequireRank(0, 1);
  if (operands_.size() == 2 && ShapeOf(0) != ShapeOf(1)) {
    Invalid("{} and {} must have one shape", ShowOperand(0), ShowOperand(1));
  }
  return ShapeOf(0);
}

Shape NodeChecker::PermuteShape() {
  const Shape& from = ShapeOf(0);
  std::vector<int>& perm = node_.attributes.perm;
  if (node_.op == Op::kTranspose) {
    RequireRank(0, 2);
    perm = AllAxes(from.size());
    std::swap(perm[from.size() - 2], perm.back());
  } else {
    if (spec_.perm->size() != from.size()) {
      Invalid("perm has {} entries for {}", spec_.perm->size(), ShowOperand(0));
    }
    perm = ResolveAxes(*spec_.perm, "perm");
  }
  Shape shape;
  for (const int axis : perm) shape.push_back(from[axis]);
  return shape;
}

Shape NodeChecker::ReshapeShape() {
  Shape shape = *spec_.shape;
  const Extent count = ElementCount(ShapeOf(0));
  const auto open = std::ranges::find(shape, Extent(-1));
  if (open != shape.end()) {
    if (std::ranges::count(shape, Extent(-1)) > 1) Invalid("shape has more than one -1");
    *open = 1;
    const std::optional<Extent> quotient = DivideExactly(count, ElementCount(NonNegative(shape)));
    if (!quotient) {
      Invalid("no one extent in place of -1 gives shape {} the {} elements of {}",
              Show(*spec_.shape), Show(count), ShowOperand(0));
    }
    *open = *quotient;
  }
  const Extent excess = ElementCount(NonNegative(shape)) - count;
  if (symbols_.HasDefined(excess)) {
    // Only a launch can tell whether a division is exact.
    for (const Extent& side : {excess, -excess})
      Demand(side, "a reshape changes the element count");
  } else if (excess != 0) {
    Invalid("shape {} does not hold the {} elements of {}", Show(shape), Show(count),
            ShowOperand(0));
  }
  return shape;
}

Shape NodeChecker::SliceShape() {
  Attributes& slice = node_.attributes;
  const Extent& extent = ShapeOf(0)[Axis()];
  const bool from_end = spec_.start->AsConstant().value_or(0) < 0;
  slice.start = from_end ? extent + *spec_.start : *spec_.start;
  slice.length = NonNegative(*spec_.length, "length");
  if (!Demand(slice.start, "a slice starts before its axis") ||
      !Demand(extent - slice.start, "a slice starts past the end of its axis")) {
    Invalid("start {} is outside axis {} of {}", Show(*spec_.start), slice.axis, ShowOperand(0));
  }
  if (slice.length != 0) {
    const Extent last = slice.start + (slice.length - 1) * slice.step;
    if (!Demand(extent - 1 - last, "a slice runs past the end of its axis")) {
      Invalid("start, length and step reach element {} on axis {} of {}", Show(last), slice.axis,
              ShowOperand(0));
    }
  }
  return WithExtent(ShapeOf(0), slice.axis, slice.length);
}

Shape NodeChecker::ConcatShape() {
  const int axis = Axis();
  Shape shape = ShapeOf(0);
  for (size_t i = 1; i < operands_.size(); ++i) {
    RequireMatchOffAxis(i, axis);
    shape[axis] += ShapeOf(i)[axis];
  }
  return shape;
}

Shape NodeChecker::PadShape() {
  Shape shape = ShapeOf(0);
  const Pads& pads = node_.attributes.pads = *spec_.pads;
  if (pads.size() != shape.size()) Invalid("pads has {} pairs for {}", pads.size(), ShowOperand(0));
  const PadMode mode = node_.attributes.mode;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    for (const Extent& pad : {pads[axis].first, pads[axis].second}) {
      if (NonNegative(pad, "a pad") == 0 || mode == PadMode::kConstant) continue;
      const bool reflects = mode == PadMode::kReflect;
      Extent room = shape[axis] - 1 - (reflects ? pad : 0);
      // A pad that may come to 0 at launch then demands nothing.
      if (!(pad - 1).IsNonNegative()) room *= pad;
      const char* reason = reflects ? "a reflecting pad is not below its axis's extent"
                                    : "a replicating pad has an empty axis";
      if (!Demand(room, reason)) {
        Invalid("{}: {} on axis {} of {}", reason, Show(pad), axis, ShowOperand(0));
      }
    }
    shape[axis] += pads[axis].first + pads[axis].second;
  }
  return shape;
}

Shape NodeChecker::UnfoldShape() {
  Attributes& unfold = node_.attributes;
  const std::optional<int64_t> extent = ShapeOf(0)[Axis()].AsConstant();
  if (!extent) Invalid("axis {} of {} must have a constant extent", unfold.axis, ShowOperand(0));
  unfold.length = *spec_.length;
  if (unfold.length.AsConstant().value_or(0) < 1) {
    Invalid("length is {}, but must be an integer of at least 1", Show(unfold.length));
  }
  const int64_t span = ((unfold.length - 1) * unfold.dilation + 1).constant();
  if (span > *extent) {
    Invalid("a window spans {}, more than axis {} of {}", span, unfold.axis, ShowOperand(0));
  }
  Shape shape = WithExtent(ShapeOf(0), unfold.axis, (*extent - span) / unfold.step + 1);
  shape.push_back(unfold.length);
  return shape;
}

Shape NodeChecker::IndexedShape() {
  const int axis = Axis();
  Shape shape = ShapeOf(0);
  const Shape& index = ShapeOf(1);
  if (node_.op == Op::kIndexSelect) {
    shape.insert(shape.erase(shape.begin() + axis), index.begin(), index.end());
  } else if (node_.op == Op::kIndexAdd) {
    if (index.size() != 1) Invalid("the index, {}, must have rank 1", ShowOperand(1));
    const Shape wanted = WithExtent(shape, axis, index[0]);
    if (ShapeOf(2) != wanted) Invalid("src, {}, must have shape {}", ShowOperand(2), Show(wanted));
  } else {
    RequireMatchOffAxis(1, axis);
    if (node_.op == Op::kGather) return index;
    RequireBroadcast(ShapeOf(2), index, "src");
  }
  return shape;
}

Shape NodeChecker::TopKShape() {
  Attributes& top = node_.attributes;
  top.k = NonNegative(*spec_.k, "k");
  if (!Demand(ShapeOf(0)[Axis()] - top.k, "a top_k's k is more than its axis holds")) {
    Invalid("k is {}, more than axis {} of {} holds", Show(top.k), top.axis, ShowOperand(0));
  }
  return WithExtent(ShapeOf(0), top.axis, top.k);
}

Shape NodeChecker::ScanShape() {
  Attributes& scan = node_.attributes;
  scan.bound = NonNegative(*spec_.bound, "bound");
  const int64_t axis = spec_.axis.value_or(0);
  constexpr auto kAxes = static_cast<int64_t>(kMaxRank);
  if (axis < -kAxes || axis >= kAxes) Invalid("axis {} is out of range for any rank", axis);
  scan.axis = static_cast<int>(axis);
  const size_t least_rank = axis < 0 ? -axis : axis + 1;
  for (int64_t x = scan.n_carries; x < scan.n_carries + scan.n_xs; ++x) {
    RequireRank(x, least_rank);
    const Extent& rows = ShapeOf(x)[StepAxis(scan, ShapeOf(x).size())];
    if (!Demand(rows - scan.bound, "one of a scan's xs has fewer rows than its bound")) {
      Invalid("{} has fewer rows than the bound, {}", ShowOperand(x), Show(scan.bound));
    }
  }
  const size_t stop = operands_.size() - (scan.early_exit ? 1 : 0);
  const size_t first_y = stop - scan.n_ys;
  for (int64_t init = 0; init < scan.n_carries; ++init) {
    const size_t next = first_y - scan.n_carries + init;
    if (operands_[next]->type != operands_[init]->type) {
      Invalid("next, {}, must be typed like init, {}", ShowOperand(next), ShowOperand(init));
    }
  }
  for (size_t y = first_y; y < stop; ++y) {
    if (ShapeOf(y).size() + 1 < least_rank) {
      Invalid("axis {} is out of range for a stack of y, {}", axis, ShowOperand(y));
    }
  }
  if (scan.early_exit && (DTypeOf(stop) != kU8 || ElementCount(ShapeOf(stop)) != 1)) {
    Invalid("stop, {}, must be a u8 mask of one element", ShowOperand(stop));
  }
  if (OwnSlot(scan) == scan.n_ys) return ShapeOf(0);
  node_.type.dtype = DTypeOf(first_y);
  return Stacked(scan, ShapeOf(first_y));
}

int NodeChecker::ResolveAxis(int64_t axis, size_t rank, std::string_view field) const {
  const auto count = static_cast<int64_t>(rank);
  if (axis < -count || axis >= count) {
    Invalid("{} {} is out of range for {}", field, axis, ShowOperand(0));
  }
  return static_cast<int>(axis < 0 ? axis + count : axis);
}

std::vector<int> NodeChecker::ResolveAxes(std::span<const int64_t> axes,
                                          std::string_view field) const {
  std::vector<int> resolved;
  for (const int64_t written : axes) {
    const int axis = ResolveAxis(written, ShapeOf(0).size(), field);
    if (std::ranges::count(resolved, axis) != 0) Invalid("{} lists axis {} twice", field, axis);
    resolved.push_back(axis);
  }
  return resolved;
}

std::vector<int> NodeChecker::AxesOrAll() const {
  if (!spec_.axes) return AllAxes(ShapeOf(0).size());
  std::vector<int> axes = ResolveAxes(*spec_.axes, "axes");
  std::ranges::sort(axes);
  return axes;
}

int NodeChecker::Axis() {
  return node_.attributes.axis = ResolveAxis(*spec_.axis, ShapeOf(0).size(), "axis");
}

void NodeChecker::RequireRank(size_t operand, size_t least) const {
  if (ShapeOf(operand).size() < least) {
    Invalid("{} must have a rank of at least {}", ShowOperand(operand), least);
  }
}

void NodeChecker::RequireBroadcast(const Shape& from, const Shape& to,
                                   std::string_view what) const {
  const auto stretches = [](const Extent& a, const Extent& b) { return a == b || a == 1; };
  if (from.size() > to.size() || !std::equal(from.rbegin(), from.rend(), to.rbegin(), stretches)) {
    Invalid("{}, {}, does not broadcast to {}", what, Show(from), Show(to));
  }
}

void NodeChecker::RequireMatchOffAxis(size_t operand, int axis) const {
  const Shape& shape = ShapeOf(operand);
  if (shape.size() != ShapeOf(0).size() || WithExtent(ShapeOf(0), axis, shape[axis]) != shape) {
    Invalid("{} and {} must match on every axis but {}", ShowOperand(0), ShowOperand(operand),
            axis);
  }
}

Shape NodeChecker::Broadcast(std::span<const Extent> a, std::span<const Extent> b) const {
  Shape shape(std::max(a.size(), b.size()), 1);
  std::ranges::copy_backward(a, shape.end());
  const std::span<Extent> tail = std::span(shape).last(b.size());
  for (size_t i = 0; i < b.size(); ++i) {
    if (tail[i] == 1) tail[i] = b[i];
    if (b[i] != 1 && b[i] != tail[i]) {
      Invalid("shapes {} and {} do not broadcast: {} does not match {}", Show(a), Show(b),
              Show(tail[i]), Show(b[i]));
    }
  }
  return shape;
}

Extent NodeChecker::NonNegative(const Extent& extent, std::string_view field) {
  if (!Demand(extent, kNegativeExtent)) Invalid("{} is negative: {}", field, Show(extent));
  return extent;
}

Shape NodeChecker::NonNegative(Shape shape) {
  CheckRank(shape.size());
  for (const Extent& extent : shape) NonNegative(extent, "an extent of shape");
  return shape;
}

bool NodeChecker::Demand(const Extent& extent, const char* reason) {
  if (extent.IsNonNegative()) return true;
  bounds_.push_back({extent, reason});
  return !extent.IsConstant();
}

}  // namespace kiln
