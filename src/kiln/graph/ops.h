#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "kiln/base/dtype.h"

namespace kiln {

// A hash holds these numbers, and those of the attributes, so new ones go last.
enum class Op : uint8_t {
  kNeg,
  kAbs,
  kSqr,
  kSqrt,
  kRsqrt,
  kRecip,
  kExp,
  kLog,
  kExpm1,
  kLog1p,
  kSin,
  kCos,
  kTanh,
  kErf,
  kAtan,
  kLgamma,
  kSigmoid,
  kSilu,
  kGelu,
  kGeluTanh,
  kRelu,
  kStep,
  kSign,
  kFloor,
  kCeil,
  kTrunc,
  kRound,
  kAddScalar,
  kMulScalar,
  kPowI,
  kClamp,
  kBitNot,
  kPopcount,
  kClz,
  kCtz,
  kReal,
  kImag,
  kCast,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kFmod,
  kRem,
  kPow,
  kMaximum,
  kMinimum,
  kFmax,
  kFmin,
  kAtan2,
  kHypot,
  kCopysign,
  kNextafter,
  kBitAnd,
  kBitOr,
  kBitXor,
  kShl,
  kShr,
  kEqual,
  kNe,
  kLt,
  kLe,
  kGt,
  kGe,
  kComplex,
  kWhere,
  kMaskedFill,
  kSumAll,
  kMaxAll,
  kMinAll,
  kMeanAll,
  kSumDim,
  kMaxDim,
  kMeanDim,
  kReduce,
  kReduceSumTo,
  kReduceMaxTo,
  kArgmax,
  kArgmin,
  kPrefixScan,
  kCumSum,
  kSort,
  kArgsort,
  kMatMul,
  kLogSoftmaxLastDim,
  kFused,
  kTranspose,
  kPermute,
  kReshape,
  kBroadcastTo,
  kUnsqueeze,
  kSqueeze,
  kSlice,
  kConcat,
  kFlip,
  kRoll,
  kPad,
  kTriu,
  kTril,
  kUnfold,
  kIndexSelect,
  kGather,
  kIndexAdd,
  kScatterAdd,
  kScatter,
  kConst,
  kRuntimeScalar,
  kIota,
  kReducedCount,
  kScanPlaceholder,
  kScan,
  kView,
  kStopGradient,
  kTopK,
  kArgTopK,
  kRandomBits,
  kGroupedMatMul,
  kScaledMatMul,
};
inline constexpr int kOpCount = static_cast<int>(Op::kScaledMatMul) + 1;

// Every attribute that some op has.
enum class Attribute : uint8_t {
  kKind,
  kRole,
  kAxis,
  kAxes,
  kPerm,
  kKeepdim,
  kReverse,
  kExclusive,
  kDescending,
  kStart,
  kLength,
  kStep,
  kDilation,
  kShift,
  kDiagonal,
  kExponent,
  kPads,
  kMode,
  kOob,
  kValue,
  kMin,
  kMax,
  kSlot,
  kIndex,
  kNXs,
  kBound,
  kEmit,
  kEarlyExit,
  kDType,
  kShape,
  kNCarries,
  kNYs,
  kK,
  kLargest,
};
inline constexpr int kAttributeCount = static_cast<int>(Attribute::kLargest) + 1;

enum class AttributeType : uint8_t {
  kFlag,
  kInteger,
  kIntegers,
  kNumber,
  kWord,
  kExtent,
  kShape,
  kPads
};

// A set of the values of an enum that has at most 64.
template <typename Enum>
class EnumSet {
 public:
  constexpr EnumSet() = default;
  constexpr EnumSet(std::initializer_list<Enum> values) {
    for (const Enum value : values) Insert(value);
  }
  constexpr void Insert(Enum value) { bits_ |= uint64_t{1} << static_cast<int>(value); }
  constexpr bool Contains(Enum value) const { return (bits_ >> static_cast<int>(value) & 1) != 0; }
  constexpr EnumSet operator|(EnumSet other) const {
    other.bits_ |= bits_;
    return other;
  }
  constexpr bool operator==(const EnumSet&) const = default;

 private:
  uint64_t bits_ = 0;
};
using DTypeSet = EnumSet<DType>;
using AttributeSet = EnumSet<Attribute>;

enum class OpCategory : uint8_t {
  kElementwise,
  kAnalytic,
  kStructural,
  kReduction,
  kContraction,
  kIndexing,
  kDynamic,
  kHost
};

// How the result's dtype follows from the operands'. Masks and indices stand apart from it.
enum class DTypePolicy : uint8_t {
  kSameAny,
  kSameNumeric,
  kSameFloat,
  kSameFloatOrComplex,
  kAbsToReal,
  kCompareToBool,
  kBoolSelect,
  kConvert,
  kShape,
  kConstant
};

inline constexpr uint8_t kVariadic = 255;

struct PrimitiveOpDescriptor {
  Op kind{};
  std::string_view name;
  OpCategory category{};
  DTypePolicy dtype_policy{};
  uint8_t min_inputs = 0;
  uint8_t max_inputs = 0;  // Inclusive, or kVariadic.
  bool host_only = false;  // The value is known before any kernel runs.
  DTypeSet dtypes;         // Of the data operands; of the result if there are none.
  AttributeSet required;
  AttributeSet optional;
  bool has_tag = false;  // One of Fuel's 80, so it has a wire form.
  std::string_view summary;

  bool Has(Attribute attribute) const { return (required | optional).Contains(attribute); }
};

std::span<const PrimitiveOpDescriptor> AllOps();
const PrimitiveOpDescriptor& Describe(Op op);
std::optional<Op> FindOp(std::string_view name);
// These throw kInvalid for an unknown name, and suggest the nearest one.
Op ParseOp(std::string_view name);
Op ParseTag(std::string_view tag);
// The op's name in CamelCase, as Fuel spells it.
std::string TagOf(Op op);

std::optional<Attribute> FindAttribute(std::string_view name);
AttributeType TypeOf(Attribute attribute);

std::string_view NameOf(Op op);
std::string_view NameOf(Attribute attribute);
std::string_view NameOf(OpCategory category);
std::string_view NameOf(DTypePolicy policy);
// Such as "float, integer" or "f32, f64".
std::string ToString(DTypeSet dtypes);

constexpr bool IsContraction(Op op) {
  return op == Op::kMatMul || op == Op::kGroupedMatMul || op == Op::kScaledMatMul;
}
// A scale of scaled_mat_mul covers the whole sum, or a multiple of so many terms.
inline constexpr int kScaledTerms = 128;

// True if each element of the result depends only on the operands' elements at its position, after
// broadcasting.
constexpr bool IsElementwise(Op op) { return op <= Op::kMaskedFill; }

}  // namespace kiln
