#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "kiln/graph/attribute_spec.h"
#include "kiln/graph/graph.h"

namespace kiln {

class GraphAssembler;

enum class KeepDim : uint8_t { kNo, kYes };
inline constexpr KeepDim kKeepDim = KeepDim::kYes;

// The ops as functions, which argument-dependent lookup finds. Each checks its node at once and
// throws kInvalid for a broken rule. Apply adds one node as docs/ops.md describes it. The others
// also promote their operands and know masks, as NumPy and PyTorch do.
namespace ops {

// A tensor in a graph that is being built. It is valid for as long as its builder is.
class Value {
 public:
  Value(GraphAssembler& graph, ValueId id, bool is_mask = false)
      : graph_(&graph), id_(id), is_mask_(is_mask) {}

  GraphAssembler& graph() const { return *graph_; }
  ValueId id() const { return id_; }
  const TensorType& type() const;
  DType dtype() const { return type().dtype; }
  const Shape& shape() const { return type().shape; }
  int rank() const { return static_cast<int>(shape().size()); }
  // A u8 of 0 and 1 that operators take as a bool. Where a dtype is asked for, kBool makes one.
  bool is_mask() const { return is_mask_; }

 private:
  GraphAssembler* graph_;
  ValueId id_;
  bool is_mask_;
};

// A value, or a number. That takes the dtype of the value beside it, unless its kind is higher.
struct Operand {
  Operand(Value value) : value(value) {}
  Operand(std::floating_point auto real) : number(static_cast<double>(real)) {}
  Operand(std::signed_integral auto integer) : number(static_cast<int64_t>(integer)) {}
  template <std::unsigned_integral T>
    requires(!std::same_as<T, bool>)
  Operand(T natural) : number(static_cast<uint64_t>(natural)) {}
  Operand(std::same_as<bool> auto truth) : number(int64_t{truth}), is_bool(true) {}

  std::optional<Value> value;
  Number number;
  bool is_bool = false;
};

// One axis, a list of them, or by default all.
struct Axes {
  Axes() = default;
  Axes(int64_t axis) : list(std::vector{axis}) {}
  Axes(std::initializer_list<int64_t> axes) : list(axes) {}
  Axes(std::vector<int64_t> axes) : list(std::move(axes)) {}
  Axes(const std::vector<int>& axes) : list(std::in_place, axes.begin(), axes.end()) {}

  std::optional<std::vector<int64_t>> list;
};

// Any op that has operands, such as Apply(Op::kRoll, {x}, {.axis = 0, .shift = 1}).
Value Apply(Op op, const std::vector<Value>& operands, const AttributeSpec& spec = {});
// In arithmetic, a number or an integer beside a narrow float keeps the precision of f32.
Value ApplyBinary(Op op, const Operand& a, const Operand& b);
// The operands in their common dtype. `any` gives the graph.
std::vector<Value> Promoted(const std::vector<Operand>& operands, Value any);
Value Constant(GraphAssembler& graph, const Number& value, DType dtype, Shape shape = {});
// A constant in `like`'s graph and dtype.
Value Full(Value like, const Number& value, Shape shape = {});

Value Cast(Value x, DType dtype);
// Casts only if the dtype differs, so it never rounds a value that already has it.
Value As(Value x, DType dtype);
inline Value Widen(Value x) { return As(x, ComputeType(x.dtype())); }
inline Value Inexact(Value x) { return IsInteger(x.dtype()) ? Cast(x, kF32) : x; }

Value Neg(Value x);
inline Value Abs(Value x) { return x.is_mask() ? x : Apply(Op::kAbs, {x}); }
inline Value Sqr(Value x) { return Apply(Op::kSqr, {x}); }
inline Value Sqrt(Value x) { return Apply(Op::kSqrt, {Inexact(x)}); }
inline Value Rsqrt(Value x) { return Apply(Op::kRsqrt, {Inexact(x)}); }
inline Value Recip(Value x) { return Apply(Op::kRecip, {Inexact(x)}); }
inline Value Exp(Value x) { return Apply(Op::kExp, {Inexact(x)}); }
inline Value Log(Value x) { return Apply(Op::kLog, {Inexact(x)}); }
inline Value Expm1(Value x) { return Apply(Op::kExpm1, {Inexact(x)}); }
inline Value Log1p(Value x) { return Apply(Op::kLog1p, {Inexact(x)}); }
inline Value Sin(Value x) { return Apply(Op::kSin, {Inexact(x)}); }
inline Value Cos(Value x) { return Apply(Op::kCos, {Inexact(x)}); }
inline Value Tanh(Value x) { return Apply(Op::kTanh, {Inexact(x)}); }
inline Value Erf(Value x) { return Apply(Op::kErf, {Inexact(x)}); }
inline Value Atan(Value x) { return Apply(Op::kAtan, {Inexact(x)}); }
inline Value Lgamma(Value x) { return Apply(Op::kLgamma, {Inexact(x)}); }
inline Value Sigmoid(Value x) { return Apply(Op::kSigmoid, {Inexact(x)}); }
inline Value Silu(Value x) { return Apply(Op::kSilu, {Inexact(x)}); }
inline Value Gelu(Value x) { return Apply(Op::kGelu, {Inexact(x)}); }
inline Value GeluTanh(Value x) { return Apply(Op::kGeluTanh, {Inexact(x)}); }
inline Value Relu(Value x) { return Apply(Op::kRelu, {x}); }
inline Value Step(Value x) { return Apply(Op::kStep, {x}); }
inline Value Sign(Value x) { return Apply(Op::kSign, {x}); }
inline Value Floor(Value x) { return IsInteger(x.dtype()) ? x : Apply(Op::kFloor, {x}); }
inline Value Ceil(Value x) { return IsInteger(x.dtype()) ? x : Apply(Op::kCeil, {x}); }
inline Value Trunc(Value x) { return IsInteger(x.dtype()) ? x : Apply(Op::kTrunc, {x}); }
inline Value Round(Value x) { return IsInteger(x.dtype()) ? x : Apply(Op::kRound, {x}); }
Value BitNot(Value x);
inline Value Popcount(Value x) { return Apply(Op::kPopcount, {x}); }
inline Value Clz(Value x) { return Apply(Op::kClz, {x}); }
inline Value Ctz(Value x) { return Apply(Op::kCtz, {x}); }
inline Value Real(Value x) { return Apply(Op::kReal, {x}); }
inline Value Imag(Value x) { return Apply(Op::kImag, {x}); }
Value Conj(Value x);  // A real value is its own.
inline Value PowI(Value x, int64_t n) { return Apply(Op::kPowI, {x}, {.exponent = n}); }
Value PowI(Value x, std::floating_point auto n) = delete;  // Use Pow.
Value Clamp(Value x, std::optional<Number> min, std::optional<Number> max);

inline Value Add(Operand a, Operand b) { return ApplyBinary(Op::kAdd, a, b); }
inline Value Sub(Operand a, Operand b) { return ApplyBinary(Op::kSub, a, b); }
inline Value Mul(Operand a, Operand b) { return ApplyBinary(Op::kMul, a, b); }
// Div truncates a quotient of integers, as the op does. With / it is an f32.
inline Value Div(Operand a, Operand b) { return ApplyBinary(Op::kDiv, a, b); }
Value FloorDiv(Operand a, Operand b);
inline Value Fmod(Operand a, Operand b) { return ApplyBinary(Op::kFmod, a, b); }
inline Value Rem(Operand a, Operand b) { return ApplyBinary(Op::kRem, a, b); }
inline Value Pow(Operand a, Operand b) { return ApplyBinary(Op::kPow, a, b); }
inline Value Maximum(Operand a, Operand b) { return ApplyBinary(Op::kMaximum, a, b); }
inline Value Minimum(Operand a, Operand b) { return ApplyBinary(Op::kMinimum, a, b); }
inline Value Fmax(Operand a, Operand b) { return ApplyBinary(Op::kFmax, a, b); }
inline Value Fmin(Operand a, Operand b) { return ApplyBinary(Op::kFmin, a, b); }
inline Value Atan2(Operand a, Operand b) { return ApplyBinary(Op::kAtan2, a, b); }
inline Value Hypot(Operand a, Operand b) { return ApplyBinary(Op::kHypot, a, b); }
inline Value Copysign(Operand a, Operand b) { return ApplyBinary(Op::kCopysign, a, b); }
inline Value Nextafter(Operand a, Operand b) { return ApplyBinary(Op::kNextafter, a, b); }
inline Value BitAnd(Operand a, Operand b) { return ApplyBinary(Op::kBitAnd, a, b); }
inline Value BitOr(Operand a, Operand b) { return ApplyBinary(Op::kBitOr, a, b); }
inline Value BitXor(Operand a, Operand b) { return ApplyBinary(Op::kBitXor, a, b); }
inline Value Shl(Operand a, Operand b) { return ApplyBinary(Op::kShl, a, b); }
inline Value Shr(Operand a, Operand b) { return ApplyBinary(Op::kShr, a, b); }
inline Value Equal(Operand a, Operand b) { return ApplyBinary(Op::kEqual, a, b); }
inline Value Ne(Operand a, Operand b) { return ApplyBinary(Op::kNe, a, b); }
inline Value Lt(Operand a, Operand b) { return ApplyBinary(Op::kLt, a, b); }
inline Value Le(Operand a, Operand b) { return ApplyBinary(Op::kLe, a, b); }
inline Value Gt(Operand a, Operand b) { return ApplyBinary(Op::kGt, a, b); }
inline Value Ge(Operand a, Operand b) { return ApplyBinary(Op::kGe, a, b); }
inline Value Complex(Operand a, Operand b) { return ApplyBinary(Op::kComplex, a, b); }
Value Where(Value mask, const Operand& a, const Operand& b);
Value MaskedFill(Value x, Value mask, const Number& value);

inline Value operator-(Value x) { return Neg(x); }
Value operator~(Value x);
inline Value operator+(Operand a, Operand b) { return Add(a, b); }
inline Value operator-(Operand a, Operand b) { return Sub(a, b); }
inline Value operator*(Operand a, Operand b) { return Mul(a, b); }
Value operator/(Operand a, Operand b);
inline Value operator%(Operand a, Operand b) { return Rem(a, b); }
inline Value operator&(Operand a, Operand b) { return BitAnd(a, b); }
inline Value operator|(Operand a, Operand b) { return BitOr(a, b); }
inline Value operator^(Operand a, Operand b) { return BitXor(a, b); }
inline Value operator<<(Operand a, Operand b) { return Shl(a, b); }
inline Value operator>>(Operand a, Operand b) { return Shr(a, b); }
inline Value operator<(Operand a, Operand b) { return Lt(a, b); }
inline Value operator<=(Operand a, Operand b) { return Le(a, b); }
inline Value operator>(Operand a, Operand b) { return Gt(a, b); }
inline Value operator>=(Operand a, Operand b) { return Ge(a, b); }

// Sums and products of masks and integers, running ones too, are i64 or u64. Their mean is f64.
Value Reduce(FoldKind kind, Value x, const Axes& axes = {}, KeepDim keep = {});
Value Sum(Value x, const Axes& axes = {}, KeepDim keep = {});
Value Max(Value x, const Axes& axes = {}, KeepDim keep = {});
Value Min(Value x, const Axes& axes = {}, KeepDim keep = {});
Value Mean(Value x, const Axes& axes = {}, KeepDim keep = {});
Value ReduceSumTo(Value x, Shape shape);
Value ReduceMaxTo(Value x, Shape shape);
Value Argmax(Value x, int64_t axis, KeepDim keep = {});
Value Argmin(Value x, int64_t axis, KeepDim keep = {});
Value ReducedCount(Value x, const Axes& axes = {}, std::optional<DType> dtype = {});

struct PrefixScanOptions {
  bool reverse = false;
  bool exclusive = false;
};
Value PrefixScan(ScanKind kind, Value x, int64_t axis, PrefixScanOptions options = {});
inline Value CumSum(Value x, int64_t axis) { return PrefixScan(ScanKind::kCumsum, x, axis); }
Value Sort(Value x, int64_t axis, bool descending = false);
Value Argsort(Value x, int64_t axis, bool descending = false);
Value TopK(Value x, Extent k, int64_t axis = -1, bool largest = true);
Value ArgTopK(Value x, Extent k, int64_t axis = -1, bool largest = true);
Value MatMul(Value a, Value b);
// Group i ends at offsets[i]: among a's rows if b is [groups, k, n], or else among the sum's terms.
Value GroupedMatMul(Value a, Value b, Value offsets);
// Of fp8 matrices, whose f32 scales each cover a block. The result is f32.
Value ScaledMatMul(Value a, Value b, Value a_scales, Value b_scales);
Value Softmax(Value x, int64_t axis = -1);
Value LogSoftmax(Value x, int64_t axis = -1);
Value SoftmaxBackward(Value y, Value g);

inline Value StopGradient(Value x) { return Apply(Op::kStopGradient, {x}); }
inline Value Transpose(Value x) { return Apply(Op::kTranspose, {x}); }
Value Permute(Value x, std::vector<int64_t> perm);
Value SwapAxes(Value x, int64_t a, int64_t b);
Value Reshape(Value x, Shape shape);
Value BroadcastTo(Value x, Shape shape);
Value Unsqueeze(Value x, int64_t axis);
Value Squeeze(Value x, int64_t axis);
Value Slice(Value x, int64_t axis, Extent start, Extent length, int64_t step = 1);
Value Concat(const std::vector<Value>& parts, int64_t axis);
Value Flip(Value x, int64_t axis);
Value Roll(Value x, int64_t axis, int64_t shift);
Value Pad(Value x, Pads pads, PadMode mode = PadMode::kConstant, const Number& value = 0.0);
Value Triu(Value x, int64_t diagonal = 0);
Value Tril(Value x, int64_t diagonal = 0);
Value Unfold(Value x, int64_t axis, int64_t length, int64_t step = 1, int64_t dilation = 1);

Value IndexSelect(Value x, Value index, int64_t axis, OutOfBounds oob = {});
Value Gather(Value x, Value index, int64_t axis, OutOfBounds oob = {});
Value IndexAdd(Value base, Value index, Value src, int64_t axis, OutOfBounds oob = {});
Value ScatterAdd(Value base, Value index, Value src, int64_t axis, OutOfBounds oob = {});
Value Scatter(ScatterKind kind, Value base, Value index, Value src, int64_t axis,
              OutOfBounds oob = {});

// Where random numbers come from. Each is a number or an integer value, taken as u64. One step of
// the offset is four words, and draws that differ in seed or stream are independent.
struct RandomState {
  Value seed;
  Operand offset = 0;
  Operand stream = 0;
};
Value RandomBits(const RandomState& state, Shape shape);
// f32 multiples of 2^-24 in [0, 1).
Value Uniform(const RandomState& state, Shape shape);
// Multiplies each element by 0 with probability p, and otherwise by 1 / (1 - p).
Value Dropout(Value x, const Operand& p, const RandomState& state);

// What one step of a recurrence gives. A true `stop` makes that step the last.
struct ScanStep {
  Value next;
  Value y;
  std::optional<Value> stop;
};
struct ScanResult {
  Value ys;
  Value carry;
};
using ScanBody = std::function<ScanStep(Value carry, const std::vector<Value>& rows)>;
struct ScanOptions {
  int64_t axis = 0;  // Of the xs and the stacked ys.
  bool reverse = false;
};
// Calls `body` once, with placeholders for the carry and for a row of each of `xs`.
ScanResult Scan(Value init, const std::vector<Value>& xs, const Extent& bound, const ScanBody& body,
                ScanOptions options = {});

// The same, with one or more carries and any number of ys.
struct ScanManyStep {
  std::vector<Value> nexts;
  std::vector<Value> ys;
  std::optional<Value> stop;
};
struct ScanManyResult {
  std::vector<Value> ys;
  std::vector<Value> carries;
};
using ScanManyBody =
    std::function<ScanManyStep(const std::vector<Value>& carries, const std::vector<Value>& rows)>;
ScanManyResult ScanMany(const std::vector<Value>& inits, const std::vector<Value>& xs,
                        const Extent& bound, const ScanManyBody& body, ScanOptions options = {});

// The parts that a scan is made of.
Value ScanPlaceholder(GraphAssembler& graph, ScanRole role, int64_t index, const TensorType& type);
ScanManyResult ScanNode(const std::vector<Value>& inits, const std::vector<Value>& xs,
                        const Extent& bound, const ScanManyStep& step, ScanOptions options = {});

}  // namespace ops
}  // namespace kiln
