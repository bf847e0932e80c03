#include "kiln/graph/node_checker.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/graph/size_limits.h"

namespace kiln {
namespace {

bool ReadsByIndex(Op op) { return op == Op::kIndexSelect || op == Op::kGather; }
bool WritesByIndex(Op op) {
  return op == Op::kIndexAdd || op == Op::kScatterAdd || op == Op::kScatter;
}

bool GivesPositions(Op op) {
  return op == Op::kArgmax || op == Op::kArgmin || op == Op::kArgsort || op == Op::kArgTopK;
}

bool Compares(const Attributes& attributes) {
  return attributes.fold == FoldKind::kMin || attributes.fold == FoldKind::kMax ||
         attributes.scan == ScanKind::kCummin || attributes.scan == ScanKind::kCummax ||
         attributes.scatter == ScatterKind::kMin || attributes.scatter == ScatterKind::kMax;
}

// False for a mask, an index, offsets, and all but the first operand of a scan or of a scaled
// product.
bool IsData(Op op, size_t operand) {
  if (op == Op::kWhere) return operand != 0;
  if (op == Op::kScan || op == Op::kScaledMatMul) return operand == 0;
  if (op == Op::kGroupedMatMul) return operand != 2;
  return operand != 1 || !(op == Op::kMaskedFill || ReadsByIndex(op) || WritesByIndex(op));
}

void RequireWithin(int64_t value, int64_t least, int64_t most, std::string_view field) {
  if (value < least) Invalid("{} is {}, but must be at least {}", field, value, least);
  if (value > most) Invalid("{} is {}, but must be at most {}", field, value, most);
}

// One representation for each value: a double for a float, else an integer of the dtype's sign.
Number CheckNumber(const Number& number, DType dtype, std::string_view field) {
  if (!IsInteger(dtype)) {
    const double real = ToDouble(number);
    return std::isnan(real) ? std::numeric_limits<double>::quiet_NaN() : real;
  }
  const std::optional<uint64_t> bits = ToIntegerBits(number, dtype);
  if (!bits) {
    Invalid("{} {} is not a whole number that fits {}", field, ToString(number), NameOf(dtype));
  }
  return IsSigned(dtype) ? Number(static_cast<int64_t>(*bits)) : Number(*bits);
}

template <typename Kind>
void TakeKind(const std::optional<OpKind>& kind, Kind& field) {
  if (kind && std::holds_alternative<Kind>(*kind)) field = std::get<Kind>(*kind);
}

}  // namespace

void CheckRank(size_t rank) {
  if (rank > kMaxRank) Invalid("rank {} is above the limit of {}", rank, kMaxRank);
}

void CheckShapeLimits(const Shape& shape) {
  CheckRank(shape.size());
  const std::optional<int64_t> count = ElementCount(shape).AsConstant();
  if (count && *count > kMaxElements) {
    Invalid("shape {} has 2^48 elements or more", ToString(shape));
  }
}

std::vector<LaunchDemands::Bound> NodeChecker::Check() && {
  CheckArity();
  CheckPresence();
  CopyAttributes();
  node_.type.dtype = InferDType();
  CheckDTypeRules();
  CheckNumbers();
  node_.type.shape = InferShape();
  if (operands_.empty() || node_.type.shape != ShapeOf(0)) CheckShapeLimits(node_.type.shape);
  return std::move(bounds_);
}

void NodeChecker::CheckArity() const {
  const PrimitiveOpDescriptor& op = Describe(node_.op);
  size_t least = op.min_inputs;
  if (node_.op == Op::kFused && spec_.kind == OpKind(FusedKind::kSoftmaxLastDimBackward)) least = 2;
  const bool variadic = op.max_inputs == kVariadic;
  if (operands_.size() == least || (variadic && operands_.size() > least)) return;
  Invalid("takes {}{} operand{} in 'inputs', not {}", variadic ? "at least " : "", least,
          least == 1 ? "" : "s", operands_.size());
}

void NodeChecker::CheckPresence() const {
  const PrimitiveOpDescriptor& op = Describe(node_.op);
  ForEachField(spec_, [&](Attribute attribute, const auto& field) {
    if (field && !op.Has(attribute)) Invalid("has no attribute '{}'", NameOf(attribute));
    if (!field && op.required.Contains(attribute)) {
      Invalid("the attribute '{}' is missing", NameOf(attribute));
    }
  });
  if (spec_.kind && spec_.kind->index() != AnyKindOf(node_.op).index()) {
    Invalid("its 'kind' belongs to another op");
  }
}

// Axes, extents and numbers are left out: their checks need the operands' types.
void NodeChecker::CopyAttributes() {
  Attributes& to = node_.attributes;
  const auto copy = [](const auto& given, auto& field) { field = given.value_or(field); };
  TakeKind(spec_.kind, to.fold);
  TakeKind(spec_.kind, to.scan);
  TakeKind(spec_.kind, to.scatter);
  TakeKind(spec_.kind, to.fused);
  copy(spec_.role, to.role);
  copy(spec_.keepdim, to.keepdim);
  copy(spec_.reverse, to.reverse);
  copy(spec_.exclusive, to.exclusive);
  copy(spec_.descending, to.descending);
  copy(spec_.step, to.step);
  copy(spec_.dilation, to.dilation);
  copy(spec_.shift, to.shift);
  copy(spec_.diagonal, to.diagonal);
  copy(spec_.exponent, to.exponent);
  copy(spec_.mode, to.mode);
  copy(spec_.oob, to.oob);
  copy(spec_.slot, to.slot);
  copy(spec_.index, to.index);
  copy(spec_.n_xs, to.n_xs);
  copy(spec_.n_carries, to.n_carries);
  copy(spec_.n_ys, to.n_ys);
  copy(spec_.largest, to.largest);
  copy(spec_.emit, to.emit);
  copy(spec_.early_exit, to.early_exit);

  const Op op = node_.op;
  if (op == Op::kMaxAll || op == Op::kMaxDim || op == Op::kReduceMaxTo) to.fold = FoldKind::kMax;
  if (op == Op::kMinAll) to.fold = FoldKind::kMin;

  RequireWithin(to.step, 1, INT64_MAX, "step");
  RequireWithin(to.dilation, 1, INT64_MAX, "dilation");
  RequireWithin(to.exponent, INT32_MIN, INT32_MAX, "exponent");
  RequireWithin(to.slot, 0, kMaxScalars - 1, "slot");
  RequireWithin(to.index, 0, INT64_MAX, "index");
  RequireWithin(to.n_xs, 0, UINT32_MAX, "n_xs");
  RequireWithin(to.n_carries, 1, UINT32_MAX, "n_carries");
  RequireWithin(to.n_ys, 0, UINT32_MAX, "n_ys");
  const int64_t needed = 2 * to.n_carries + to.n_xs + to.n_ys + (to.early_exit ? 1 : 0);
  if (op == Op::kScan && std::ssize(operands_) < needed) {
    Invalid(
        "{} operands are too few for {} inits and nexts (n_carries), {} xs (n_xs), {} ys (n_ys){}",
        operands_.size(), to.n_carries, to.n_xs, to.n_ys, to.early_exit ? " and stop" : "");
  }
}

// The dtype that the data operands share, or a source's own.
DType NodeChecker::DataDType() const {
  const size_t first = node_.op == Op::kWhere ? 1 : 0;
  const DType dtype = operands_.empty() ? spec_.dtype.value_or(kF32) : DTypeOf(first);
  for (size_t i = first + 1; i < operands_.size(); ++i) {
    if (IsData(node_.op, i) && DTypeOf(i) != dtype) {
      Invalid("{} and {} differ in dtype; nothing is promoted, so cast one", ShowOperand(first),
              ShowOperand(i));
    }
  }
  const DTypeSet accepted = Describe(node_.op).dtypes;
  if (!accepted.Contains(dtype)) {
    Invalid("does not take the dtype {}, only: {}; cast the operand first", NameOf(dtype),
            ToString(accepted));
  }
  return dtype;
}

DType NodeChecker::InferDType() const {
  if (spec_.dtype == kBool) Invalid("no tensor has the dtype bool; a mask is u8");
  if (node_.op == Op::kWhere) RequireMask(0);
  if (node_.op == Op::kMaskedFill) RequireMask(1);
  const DType data = DataDType();
  if (node_.op == Op::kComplex) return data == kF32 ? kC64 : kC128;
  if (node_.op == Op::kRandomBits) return kU32;
  if (node_.op == Op::kScaledMatMul) return kF32;
  if (GivesPositions(node_.op)) return kI64;
  const DTypePolicy policy = Describe(node_.op).dtype_policy;
  if (policy == DTypePolicy::kCompareToBool) return kU8;
  if (policy == DTypePolicy::kAbsToReal) return ComponentType(data);
  return spec_.dtype.value_or(data);
}

void NodeChecker::CheckDTypeRules() const {
  const Attributes& attributes = node_.attributes;
  const DType dtype = node_.type.dtype;
  if (attributes.exponent < 0 && IsInteger(dtype)) {
    Invalid("exponent {} is negative, which {} cannot take", attributes.exponent, NameOf(dtype));
  }
  if (attributes.fold >= FoldKind::kAnd && !IsInteger(dtype)) {
    Invalid("kind '{}' needs integers, not {}", WordOf(attributes.fold), NameOf(dtype));
  }
  if (attributes.scan == ScanKind::kLogCumsumExp && !IsFloat(dtype)) {
    Invalid("kind 'log_cumsum_exp' needs floats, not {}", NameOf(dtype));
  }
  if (IsComplex(dtype) && Compares(attributes)) {
    Invalid("kind '{}' needs an order, which {} lacks; use real, imag or abs",
            std::visit([](auto kind) { return WordOf(kind); }, *spec_.kind), NameOf(dtype));
  }
  if (node_.op == Op::kCast && IsComplex(DTypeOf(0)) && !IsComplex(dtype)) {
    Invalid("cannot cast {} to {}; use real, imag or abs", NameOf(DTypeOf(0)), NameOf(dtype));
  }
  if (node_.op == Op::kReducedCount && IsComplex(dtype)) {
    Invalid("its dtype must be a float or an integer, not {}", NameOf(dtype));
  }
  if (node_.op == Op::kScaledMatMul) {
    if (!Describe(node_.op).dtypes.Contains(DTypeOf(1))) Invalid("{} must be fp8", ShowOperand(1));
    for (const size_t scales : {2, 3}) {
      if (DTypeOf(scales) != kF32) Invalid("the scales, {}, must be f32", ShowOperand(scales));
    }
  }
  constexpr DTypeSet kIndices{kI32, kI64, kU32};
  if (node_.op == Op::kGroupedMatMul && !kIndices.Contains(DTypeOf(2))) {
    Invalid("the offsets, {}, must be i32, i64 or u32", ShowOperand(2));
  }
  if (!ReadsByIndex(node_.op) && !WritesByIndex(node_.op)) return;

  if (!kIndices.Contains(DTypeOf(1))) {
    Invalid("the index, {}, must be i32, i64 or u32", ShowOperand(1));
  }
  const bool reads = ReadsByIndex(node_.op);
  if (attributes.oob != OutOfBounds::kError && reads == (attributes.oob == OutOfBounds::kSkip)) {
    Invalid("oob is '{}', but a {}", WordOf(attributes.oob),
            reads ? "read takes error, clamp or zero" : "write takes error or skip");
  }
}

void NodeChecker::CheckNumbers() {
  Attributes& to = node_.attributes;
  const DType dtype = node_.type.dtype;
  if (spec_.value) to.value = CheckNumber(*spec_.value, dtype, "value");
  if (spec_.min) to.min = CheckNumber(*spec_.min, dtype, "min");
  if (spec_.max) to.max = CheckNumber(*spec_.max, dtype, "max");
  if (node_.op == Op::kPad && (!to.value || to.mode != PadMode::kConstant)) {
    to.value = CheckNumber(0.0, dtype, "value");
  }
}

void NodeChecker::RequireMask(size_t operand) const {
  if (DTypeOf(operand) != kU8) Invalid("the mask, {}, must be u8", ShowOperand(operand));
}

std::string NodeChecker::ShowOperand(size_t operand) const {
  const std::string& name = operands_[operand]->name;
  return Format("{} ({} {})", name.empty() ? Format("operand {}", operand) : Quote(name),
                NameOf(DTypeOf(operand)), Show(ShapeOf(operand)));
}

}  // namespace kiln
