#include "kiln/graph/wire/kiss_ops.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/graph/assembler.h"
#include "kiln/graph/size_limits.h"
#include "kiln/graph/wire/byte_reader.h"
#include "kiln/graph/wire/fuel.h"
#include "kiln/graph/wire/kiss_elementwise.h"

namespace kiln {
namespace {

using ops::Value;
using Values = std::vector<Value>;
using AxisList = std::vector<int64_t>;

constexpr uint16_t kAllAxes = 0xffff;
constexpr uint16_t kLastAxis = 0xfffe;

struct Fold {
  AxisList axes;
  KeepDim keep = kKeepDim;
};

// Sliding windows over the last axes: each list has an entry for each of them.
struct Windows {
  std::vector<uint32_t> sizes;
  std::vector<uint32_t> strides;
  std::vector<uint32_t> dilations;
  std::vector<uint32_t> padding;

  int count() const { return static_cast<int>(sizes.size()); }
};

AxisList Range(int64_t first, int64_t count) {
  AxisList axes(count);
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Number Lowest(DType dtype) {
  if (IsSigned(dtype)) return INT64_MIN >> (64 - BitsOf(dtype));
  return IsUnsigned(dtype) ? 0.0 : -HUGE_VAL;
}

// KISS's integer folds wrap, where the builder's would widen.
Value ReduceInOwnDType(FoldKind kind, Value x, const AxisList& axes, KeepDim keep = {}) {
  return ops::Apply(Op::kReduce, {x}, {.kind = kind, .axes = axes, .keepdim = keep == kKeepDim});
}

Value ScanInOwnDType(ScanKind kind, Value x, int64_t axis, bool exclusive = false) {
  return ops::Apply(Op::kPrefixScan, {x}, {.kind = kind, .axis = axis, .exclusive = exclusive});
}

Value Total(Value x, const Fold& fold) {
  return ReduceInOwnDType(FoldKind::kAdd, x, fold.axes, fold.keep);
}

Value PadFor(const Windows& windows, Value x, const Number& fill) {
  if (std::ranges::count(windows.padding, 0) == windows.count()) return x;
  Pads pads(x.rank() - windows.count());
  for (const uint32_t pad : windows.padding) pads.emplace_back(pad, pad);
  return Pad(x, std::move(pads), PadMode::kConstant, fill);
}

Value UnfoldAxis(const Windows& windows, Value x, int first, int i) {
  return Unfold(x, first + i, windows.sizes[i], windows.strides[i], windows.dilations[i]);
}

// Folds all the taps at once, unless they would pass the limit on rank.
Value Pool(FoldKind kind, const Windows& windows, Value padded) {
  const int rank = padded.rank();
  Value x = padded;
  for (int i = 0; i < windows.count(); ++i) {
    x = UnfoldAxis(windows, x, rank - windows.count(), i);
    if (x.rank() == kMaxRank || i + 1 == windows.count())
      x = ReduceInOwnDType(kind, x, Range(rank, x.rank() - rank));
  }
  return x;
}

Value Average(Value x, const Fold& fold) {
  if (IsFloat(x.dtype())) return Mean(x, fold.axes, fold.keep);
  return Div(Total(x, fold), ReducedCount(x, fold.axes));
}

// `x`, shaped to broadcast along `axis` of a tensor of this rank, if it is a vector.
Value AlongAxis(Value x, int axis, int rank) {
  if (x.rank() != 1 || axis >= rank - 1) return x;
  Shape shape(rank - axis, 1);
  shape[0] = x.shape()[0];
  return Reshape(x, shape);
}

class KissDecoder {
 public:
  explicit KissDecoder(KissCall& call) : call_(call), blob_(call.blob), extract_(call.extract) {}

  KissOperand Decode() {
    KissOperand result{.leaf = Leaf()};
    if (!result.leaf) result.value = Operation();
    if (result.leaf) RequireArity(0);
    if (blob_.remaining() != 0) Invalid("its blob has {} bytes left over", blob_.remaining());
    if (extract_) Invalid("an extract reaches it, but it has no use for a scalar");
    return result;
  }

 private:
  bool Is(std::string_view op) const { return call_.op == op; }

  std::function<Value(DType)> Leaf() {
    const Value first = call_.first_input;
    if (Is("const")) {
      return [first, bits = blob_.Read<uint64_t>("the blob's value")](DType dtype) {
        const AttributeSpec spec{.value = DecodeConstBits(bits, dtype), .dtype = dtype};
        return Value(first.graph(), first.graph().AddNode(Op::kConst, {}, spec));
      };
    }
    if (Is("runtime_scalar")) {
      return [first, slot = blob_.Read<uint32_t>("the blob's slot")](DType dtype) {
        return Scalar(first, slot, dtype);
      };
    }
    if (Is("reduced_count")) {
      return [first, axis = blob_.Read<int64_t>("the blob's axis")](DType dtype) {
        return ReducedCount(first, axis, dtype);
      };
    }
    return nullptr;
  }

  Value Operation() {
    if (const KissElementwise* op = FindKissElementwise(call_.op)) return Elementwise(*op);
    if (Is("select")) return Select();
    if (Is("matmul")) return Apply(Op::kMatMul, Operands(2));
    if (Is("reduce")) return Reduction();
    if (Is("prefix_scan")) return Prefixes();
    if (Is("cumsum")) return ScanInOwnDType(ScanKind::kCumsum, Only(), -1);
    if (Is("cumprod")) return ScanInOwnDType(ScanKind::kCumprod, Only(), -1);
    if (Is("cummax")) return ScanInOwnDType(ScanKind::kCummax, Only(), -1);
    if (Is("argmax")) return Argmax(Only(), -1, kKeepDim);
    if (Is("any") || Is("all")) return Quantifier();
    if (Is("reduce_mean") || Is("reduce_norm2") || Is("logsumexp")) return Statistic();
    if (Is("reduce_var") || Is("reduce_std")) return Variance();
    if (Is("softmax")) return Softmax(NoInteger(Only()), ReadAxis());
    if (Is("log_softmax")) return LogSoftmax(NoInteger(Only()), ReadAxis());
    if (Is("rms_norm") || Is("layer_norm")) return Norm();
    if (Is("sort_network")) return Sorted();
    if (Is("gather") || Is("index_select") || Is("embedding")) return IndexedRead();
    if (Is("scatter") || Is("scatter_add")) return IndexedWrite();
    if (Is("avg_pool")) return AveragePool();
    if (Is("max_pool")) return MaxPool();
    if (Is("im2col")) return ImageToColumns();
    Invalid("a region has no such op");
  }

  Value Elementwise(const KissElementwise& op) {
    if (!extract_ || op.arity != 2 || call_.operands.size() != 1)
      return op.spell(Operands(op.arity));
    const Value x = Only();
    return op.spell({x, Scalar(x, *std::exchange(extract_, {}), x.dtype())});
  }

  Value Select() {
    const Values x = Operands(3, 0);
    return Apply(Op::kWhere, Values{Ne(x[0], 0), x[1], x[2]});
  }

  Value Reduction() {
    const Value x = Only();
    const FoldKind kind = ReadMonoid();
    const Fold fold = ReadFold(x);
    return As(ReduceInOwnDType(kind, Accumulator(x, kind), fold.axes, fold.keep), x.dtype());
  }

  Value Prefixes() {
    const Value x = Only();
    const FoldKind kind = ReadMonoid();
    const auto code = blob_.Read<uint16_t>("the blob's axes");
    const AxisList axes = AxesOf(code, x);
    if (code == kAllAxes || axes.size() != 1) Invalid("axes {:#06x} is not one axis", code);
    const bool exclusive = blob_.ReadCode(1, 2, "the blob's exclusivity") == 2;
    constexpr ScanKind kByFold[] = {ScanKind::kCumsum, ScanKind::kCumprod, ScanKind::kCummin,
                                    ScanKind::kCummax};
    const ScanKind scan = kByFold[static_cast<int>(kind)];
    return As(ScanInOwnDType(scan, Accumulator(x, kind), axes[0], exclusive), x.dtype());
  }

  Value Quantifier() {
    const Value x = Only();
    const Fold fold = ReadFoldOrLastAxis(x);
    const FoldKind kind = Is("any") ? FoldKind::kMax : FoldKind::kMin;
    // An empty minimum is 255.
    return As(Ne(ReduceInOwnDType(kind, Ne(x, 0), fold.axes, fold.keep), 0), x.dtype());
  }

  Value Statistic() {
    const Value narrow = Only();
    const Value x = Widen(narrow);
    const Fold fold = ReadFoldOrLastAxis(x);
    if (Is("reduce_mean")) return As(Average(x, fold), narrow.dtype());
    NoInteger(x);
    if (Is("reduce_norm2")) return As(Sqrt(Sum(Sqr(x), fold.axes, fold.keep)), narrow.dtype());
    const Value largest = Max(x, fold.axes, kKeepDim);
    const Value shift = Where(Abs(largest) < HUGE_VAL, largest, 0);
    const Value sum = Sum(Exp(x - shift), fold.axes, fold.keep);
    return As(Reshape(shift, sum.shape()) + Log(sum), narrow.dtype());
  }

  Value Variance() {
    const Value narrow = Only();
    const Value x = Widen(narrow);
    const Fold fold = ReadFold(x);
    const Value squares = Sqr(x - Average(x, {fold.axes, kKeepDim}));
    const Value variance = blob_.ReadFlag("the blob's Bessel flag")
                               ? Div(Total(squares, fold), ReducedCount(x, fold.axes) - 1)
                               : Average(squares, fold);
    return As(Is("reduce_std") ? Sqrt(NoInteger(variance)) : variance, narrow.dtype());
  }

  Value Norm() {
    const bool centres = Is("layer_norm");
    const Values operands = Operands(centres ? 3 : 2);
    const DType dtype = operands[0].dtype();
    const int axis = ReadAxis();
    Value x = Widen(NoInteger(operands[0]));
    const auto parameter = [&](Value value) {
      if (value.dtype() != dtype) Invalid("its operands differ in dtype");
      return AlongAxis(Widen(value), axis, x.rank());
    };
    if (centres) x = x - Mean(x, axis, kKeepDim);
    const Value eps = Scalar(x, std::exchange(extract_, {}).value_or(0), x.dtype());
    const Value scaled = x * Rsqrt(Mean(Sqr(x), axis, kKeepDim) + eps) * parameter(operands[1]);
    return As(centres ? scaled + parameter(operands[2]) : scaled, dtype);
  }

  Value Sorted() {
    const int axis = ReadAxis();
    const bool descending = blob_.ReadCode(1, 2, "the blob's direction") == 2;
    blob_.ReadFlag("the blob's stable flag");
    return Sort(Only(), axis, descending);
  }

  Value IndexedRead() {
    using enum OutOfBounds;
    const int axis = ReadAxis();
    OutOfBounds oob = Is("embedding") ? kZero : kError;
    if (Is("gather")) oob = ReadChoice({kSkip, kClamp, kZero}, "the blob's oob");
    const bool has_base = oob == kSkip && call_.operands.size() == 3;
    const auto [data, index] = IndexedOperands(has_base ? 3 : 2);
    if (!has_base) return IndexSelect(data[0], index, axis, oob == kSkip ? kError : oob);

    const Value read = IndexSelect(data[0], index, axis, kZero);
    const Value position = As(index, kI64);
    Value inside = (position >= 0) & (position < ReducedCount(data[0], axis, kI64));
    for (int later = axis + 1; later < data[0].rank(); ++later) inside = Unsqueeze(inside, -1);
    return Apply(Op::kWhere, Values{inside, read, BroadcastTo(data[1], read.shape())});
  }

  Value IndexedWrite() {
    using enum ScatterKind;
    constexpr OutOfBounds kSkip = OutOfBounds::kSkip;
    const int axis = ReadAxis();
    ScatterKind kind = kAdd;
    if (Is("scatter")) {
      kind = ReadChoice({kAssign, kAdd, kMax, kMin}, "the blob's combine");
      blob_.ReadCode(1, 1, "the blob's oob");
    }
    const auto [data, index] = IndexedOperands(3);
    const Value dest = data[0];
    if (index.rank() != 1 || axis >= dest.rank())
      return Scatter(kind, dest, index, data[1], axis, kSkip);
    Shape slices = dest.shape();
    slices[axis] = index.shape()[0];
    if (kind == kAdd) return IndexAdd(dest, index, BroadcastTo(data[1], slices), axis, kSkip);
    const Value spread = BroadcastTo(AlongAxis(index, axis, dest.rank()), slices);
    return Scatter(kind, dest, spread, data[1], axis, kSkip);
  }

  Value AveragePool() {
    const Value narrow = Only();
    const Value x = Widen(narrow);
    const Windows windows = ReadWindows(x.rank());
    const bool counts_padding = blob_.ReadFlag("the blob's count_include_pad");
    const Value padded = PadFor(windows, x, 0.0);
    const Value sums = Pool(FoldKind::kAdd, windows, padded);
    if (counts_padding || padded.id() == x.id()) {
      const Extent taps = ElementCount(Shape(windows.sizes.begin(), windows.sizes.end()));
      return As(Div(sums, taps.constant()), narrow.dtype());
    }
    const Value ones = Full(x, 1.0, Shape(x.shape().end() - windows.count(), x.shape().end()));
    return As(Div(sums, Pool(FoldKind::kAdd, windows, PadFor(windows, ones, 0.0))), narrow.dtype());
  }

  Value MaxPool() {
    const Value x = Only();
    const Windows windows = ReadWindows(x.rank());
    return Pool(FoldKind::kMax, windows, PadFor(windows, x, Lowest(x.dtype())));
  }

  Value ImageToColumns() {
    const Value image = Only();
    const Windows windows = ReadWindows(image.rank() - 1);
    const bool tap_major = blob_.ReadCode(1, 2, "the blob's ordering") == 2;
    const int n = windows.count();
    const int first = image.rank() - n;
    Value x = PadFor(windows, image, 0.0);
    for (int i = 0; i < n; ++i) x = UnfoldAxis(windows, x, first, i);

    const std::span<const Extent> unfolded = x.shape();  // [..., C, windows..., taps...]
    Shape shape(unfolded.begin(), unfolded.begin() + first);
    shape.back() *= ElementCount(unfolded.last(n));
    shape.push_back(ElementCount(unfolded.subspan(first, n)));
    AxisList perm = Range(0, x.rank());
    std::rotate(perm.begin() + first - (tap_major ? 1 : 0), perm.end() - n, perm.end());
    return Reshape(Permute(x, perm), shape);
  }

  static Value Scalar(Value any, uint32_t slot, DType dtype) {
    return {any.graph(),
            any.graph().AddNode(Op::kRuntimeScalar, {}, {.slot = slot, .dtype = dtype})};
  }

  void RequireArity(size_t count) const {
    if (call_.operands.size() != count)
      Invalid("it takes {} operands, not {}", count, call_.operands.size());
  }

  // Leaves take the dtype of the first operand that is not a leaf, nor the condition or index that
  // stands at `apart`.
  Values Operands(size_t count, std::optional<size_t> apart = {}) {
    RequireArity(count);
    DType dtype = call_.first_input.dtype();
    for (size_t i = count; i-- > 0;) {
      if (call_.operands[i].value && i != apart) dtype = call_.operands[i].value->dtype();
    }
    Values values;
    for (KissOperand& operand : call_.operands) {
      if (!operand.value) operand.value = operand.leaf(dtype);
      values.push_back(*operand.value);
    }
    return values;
  }

  Value Only() { return Operands(1)[0]; }

  // Reads index_operand and index_dtype, and parts the index from the other operands.
  std::pair<Values, Value> IndexedOperands(int count) {
    RequireArity(count);
    const int position = blob_.ReadCode(0, count - 1, "the blob's index_operand");
    const DType dtype = ReadChoice({kU32, kI32, kI64}, "the blob's index_dtype");
    if (!call_.operands[position].value) Invalid("a leaf cannot be an index");
    Values data = Operands(count, position);
    const Value index = data[position];
    if (index.dtype() != dtype)
      Invalid("index_dtype is {}, but the index is {}", NameOf(dtype), NameOf(index.dtype()));
    data.erase(data.begin() + position);
    return {data, index};
  }

  // Codes count from 1.
  template <typename T>
  T ReadChoice(std::initializer_list<T> choices, std::string_view field) {
    return choices.begin()[blob_.ReadCode(1, choices.size(), field) - 1];
  }

  int ReadAxis() { return blob_.ReadCode(0, kMaxRank - 1, "the blob's axis"); }

  FoldKind ReadMonoid() {
    using enum FoldKind;
    return ReadChoice({kAdd, kMul, kMax, kMin}, "the blob's monoid");
  }

  static AxisList AxesOf(uint16_t code, Value x) {
    if (code == kAllAxes) return Range(0, x.rank());
    if (code == kLastAxis) return {-1};
    if (code == 0 || code > 0xff) Invalid("axes {:#06x} is not a code for axes", code);
    AxisList axes = Range(0, kMaxRank);
    std::erase_if(axes, [code](int64_t axis) { return (code >> axis & 1) == 0; });
    return axes;
  }

  Fold ReadFold(Value x) {
    return {AxesOf(blob_.Read<uint16_t>("the blob's axes"), x),
            blob_.ReadFlag("the blob's keepdim") ? kKeepDim : KeepDim::kNo};
  }

  Fold ReadFoldOrLastAxis(Value x) { return blob_.remaining() == 0 ? Fold{{-1}} : ReadFold(x); }

  // Reads the optional accumulator and precision, and gives `x` in the dtype to fold in.
  Value Accumulator(Value x, FoldKind kind) {
    if (blob_.remaining() == 0) return x;
    const int code = blob_.ReadCode(0, 4, "the blob's accumulator");
    blob_.ReadCode(1, 2, "the blob's precision");
    if (code != 0 && !(IsFloat(x.dtype()) && kind <= FoldKind::kMul)) {
      Invalid("only a float sum or product takes an accumulator");
    }
    return code == 4 ? As(x, kF64) : x;
  }

  Windows ReadWindows(int most_axes) {
    Windows windows;
    for (auto* list : {&windows.sizes, &windows.strides, &windows.dilations, &windows.padding}) {
      *list = blob_.ReadList<uint8_t, uint32_t>("a vec of the blob");
      if (list->size() != windows.sizes.size()) Invalid("its vecs differ in length");
    }
    if (windows.count() < 1 || windows.count() > most_axes) {
      Invalid("its vecs have {} entries, but must have from 1 to {}", windows.count(), most_axes);
    }
    return windows;
  }

  KissCall& call_;
  ByteReader blob_;
  std::optional<uint32_t> extract_;  // Until an op takes it.
};

}  // namespace

KissOperand DecodeKissOp(KissCall& call) { return KissDecoder(call).Decode(); }

}  // namespace kiln
