#include "kiln/graph/wire/fuel.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/graph/context.h"
#include "kiln/graph/float_format.h"
#include "kiln/graph/wire/byte_reader.h"

namespace kiln {
namespace {

AttributeSet SideFieldsOf(Op tag) {
  using enum Attribute;
  switch (tag) {
    case Op::kScan:
      return {kNXs, kBound, kEmit, kEarlyExit};
    case Op::kView:
    case Op::kAddScalar:
    case Op::kMulScalar:
      return {kSlot};
    case Op::kFused:
      return {kKind};
    case Op::kScanPlaceholder:
    case Op::kConst:
      return {kDType, kShape};
    case Op::kRuntimeScalar:
    case Op::kReducedCount:
      return {kDType};
    case Op::kIota:
      return {kDType, kLength};
    case Op::kSlice:
      return {kStep, kLength};
    case Op::kIndexSelect:
    case Op::kGather:
    case Op::kIndexAdd:
    case Op::kScatterAdd:
      return {kOob};
    case Op::kReshape:
    case Op::kBroadcastTo:
    case Op::kReduceSumTo:
    case Op::kReduceMaxTo:
      return {kShape};
    default:
      return {};
  }
}

// A symbol in a side field replaces the blob's number, and an integer must equal it.
Extent Reconcile(int64_t in_blob, const std::optional<Extent>& side, std::string_view field) {
  if (in_blob < 0) Invalid("{} is negative, or 2^63 or more", field);
  if (side && side->IsConstant() && *side != in_blob) {
    Invalid("{} is {}, but its side field says {}", field, in_blob, side->constant());
  }
  return side.value_or(in_blob);
}

// Fills in an AttributeSpec that starts as the side fields.
class BlobDecoder {
 public:
  BlobDecoder(std::string_view blob, std::vector<size_t> operand_ranks, AttributeSpec& spec)
      : bytes_(blob), ranks_(std::move(operand_ranks)), spec_(spec) {}

  void Decode(Op tag) {
    const auto length = bytes_.Read<uint32_t>("the length prefix");
    if (length != bytes_.remaining()) {
      Invalid("its prefix says {} bytes, but {} follow", length, bytes_.remaining());
    }
    DecodeBody(tag);
    bytes_.ExpectEnd();
  }

 private:
  void DecodeBody(Op tag) {
    using enum Op;
    switch (tag) {
      case kAddScalar:
      case kMulScalar:
        return DecodeScalar();
      case kPowI:
        return DecodeExponent();
      case kClamp: {
        const auto bounds = Entries<double>(2, "min and max");
        spec_.min = bounds[0];
        spec_.max = bounds[1];
        return;
      }
      case kMaskedFill:
        spec_.value = Entries<double>(1, "value")[0];
        if (const auto name = bytes_.ReadString<uint32_t>("dtype"); !name.empty()) DTypeNamed(name);
        return;
      case kSumDim:
      case kMaxDim:
      case kMeanDim:
        spec_.axis = bytes_.Read<int64_t>("axis");
        spec_.keepdim = bytes_.ReadFlag("keepdim");
        return;
      case kCumSum:
        spec_.axis = bytes_.Read<int64_t>("axis");
        bytes_.ReadFlag("the flag");
        return;
      case kReshape:
      case kBroadcastTo:
      case kReduceSumTo:
      case kReduceMaxTo:
        return DecodeShape();
      case kIota:
        spec_.length = Reconcile(Entries<int64_t>(1, "length")[0], spec_.length, "length");
        return;
      case kPermute: {
        const auto perm = bytes_.ReadList<uint32_t, uint32_t>("perm");
        spec_.perm.emplace(perm.begin(), perm.end());
        return;
      }
      case kTranspose:
        return DecodeTranspose();
      case kUnsqueeze:
      case kSqueeze:
        spec_.axis = Entries<uint32_t>(1, "axis")[0];
        return;
      case kSlice:
        spec_.axis = bytes_.Read<uint32_t>("axis");
        spec_.start = ReadExtent("start");
        spec_.length = Reconcile(bytes_.Read<int64_t>("length"), spec_.length, "length");
        return;
      case kConcat:
      case kFlip:
      case kIndexSelect:
      case kGather:
      case kIndexAdd:
      case kScatterAdd:
        spec_.axis = bytes_.Read<int64_t>("axis");
        return;
      case kTriu:
      case kTril:
        spec_.diagonal = bytes_.Read<int64_t>("diagonal");
        return;
      case kRoll:
        spec_.axis = bytes_.Read<int64_t>("axis");
        spec_.shift = bytes_.Read<int64_t>("shift");
        return;
      case kPad:
        return DecodePad();
      case kCast:
        spec_.dtype = DTypeNamed(bytes_.ReadString<uint32_t>("dtype"));
        return;
      case kMatMul:
        return DecodeRoles();
      case kConst: {
        const auto bits = bytes_.Read<uint64_t>("value");
        if (spec_.dtype) spec_.value = DecodeConstBits(bits, *spec_.dtype);
        return;
      }
      case kRuntimeScalar:
        spec_.slot = bytes_.Read<uint32_t>("slot");
        return;
      case kReducedCount:
        spec_.axes = std::vector{bytes_.Read<int64_t>("axis")};
        return;
      case kScanPlaceholder:
        spec_.role = static_cast<ScanRole>(bytes_.ReadCode(0, 1, "role"));
        spec_.index = bytes_.Read<uint32_t>("index");
        return;
      default:
        return;
    }
  }

  void DecodeScalar() {
    const auto values = bytes_.ReadList<uint32_t, double>("value");
    if (values.size() > 1) Invalid("value has {} entries, not 1 or none", values.size());
    if (values.empty() && !spec_.slot)
      Invalid("it has no value, so the side field 'slot' is needed");
    if (values.empty()) return;
    if (spec_.slot) Invalid("it has a value, so the side field 'slot' is not allowed");
    spec_.value = values[0];
  }

  void DecodeExponent() {
    const double exponent = Entries<double>(1, "exponent")[0];
    const std::optional<uint64_t> bits = ToIntegerBits(exponent, kI32);
    if (!bits) Invalid("exponent {} is not a whole number that fits i32", exponent);
    spec_.exponent = static_cast<int64_t>(*bits);
  }

  void DecodeShape() {
    const auto extents = bytes_.ReadList<uint32_t, int64_t>("shape");
    Shape shape = spec_.shape.value_or(Shape(extents.begin(), extents.end()));
    if (shape.size() != extents.size()) {
      Invalid("shape has rank {}, but its side field has rank {}", extents.size(), shape.size());
    }
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      Reconcile(extents[axis], shape[axis], "an extent of shape");
    }
    spec_.shape = std::move(shape);
  }

  void DecodeTranspose() {
    const auto order = bytes_.ReadList<uint32_t, uint32_t>("the order");
    if (order.empty() || ranks_.empty()) return;
    std::vector<uint32_t> wanted(std::max<size_t>(ranks_[0], 2));
    std::iota(wanted.begin(), wanted.end(), 0);
    std::swap(wanted[wanted.size() - 2], wanted.back());
    if (order != wanted) Invalid("the order is not the swap of the last two of {} axes", ranks_[0]);
  }

  void DecodePad() {
    spec_.pads.emplace(bytes_.ReadCount<uint32_t>(16, "pads"));
    for (auto& [before, after] : *spec_.pads) {
      before = ReadExtent("a pad");
      after = ReadExtent("a pad");
    }
    spec_.mode = static_cast<PadMode>(bytes_.ReadCode(0, 2, "mode"));
    const auto value = bytes_.Read<double>("value");
    if (spec_.mode == PadMode::kConstant) spec_.value = value;
  }

  void DecodeRoles() {
    if (bytes_.remaining() == 0) return;
    for (const std::string_view tail : {"\1\3", "\3\2"}) {
      const std::string_view roles = bytes_.ReadString<uint32_t>("the roles");
      const bool fits = std::ranges::count(ranks_, roles.size()) == std::ssize(ranks_);
      if (!fits || !roles.ends_with(tail) || roles.find_first_not_of('\0') != roles.size() - 2) {
        Invalid("the roles must be 0..0 1 3 and 0..0 3 2, each as long as both operands' rank");
      }
    }
  }

  template <typename T>
  std::vector<T> Entries(size_t count, std::string_view field) {
    std::vector<T> entries = bytes_.ReadList<uint32_t, T>(field);
    if (entries.size() != count) Invalid("{} has {} entries, not {}", field, entries.size(), count);
    return entries;
  }

  Extent ReadExtent(std::string_view field) {
    return Reconcile(bytes_.Read<int64_t>(field), std::nullopt, field);
  }

  static DType DTypeNamed(std::string_view name) {
    if (name == "bool") return kBool;
    return name == "f8e4m3" ? kF8E4M3FN : ParseWord<DType>(name);
  }

  ByteReader bytes_;
  std::vector<size_t> ranks_;
  AttributeSpec& spec_;
};

// The scalar is converted to the compute type, so a narrow operand goes there and back.
ValueId AddOpenSlot(GraphAssembler& assembler, Op tag, ValueId x, int64_t slot) {
  const DType dtype = assembler.TypeOf(x).dtype;
  if (IsComplex(dtype)) Invalid("does not take the dtype {}", NameOf(dtype));
  const DType compute = ComputeType(dtype);
  if (compute != dtype) x = assembler.AddNode(Op::kCast, {x}, {.dtype = compute});
  const ValueId scalar =
      assembler.AddNode(Op::kRuntimeScalar, {}, {.slot = slot, .dtype = compute});
  const ValueId y = assembler.AddNode(tag == Op::kAddScalar ? Op::kAdd : Op::kMul, {x, scalar});
  return compute == dtype ? y : assembler.AddNode(Op::kCast, {y}, {.dtype = dtype});
}

}  // namespace

ValueId AddFuelNode(GraphAssembler& assembler, Op tag, std::vector<ValueId> operands,
                    std::string_view blob, const AttributeSpec& side_fields) {
  ForEachField(side_fields, [allowed = SideFieldsOf(tag), tag](Attribute name, const auto& field) {
    if (field && !allowed.Contains(name)) {
      Invalid("'{}' is not a side field of {}", NameOf(name), TagOf(tag));
    }
  });
  if (tag == Op::kConst && !side_fields.dtype) Invalid("the side field 'dtype' is missing");
  std::vector<size_t> ranks;
  ranks.reserve(operands.size());
  for (const ValueId operand : operands) ranks.push_back(assembler.TypeOf(operand).shape.size());
  AttributeSpec spec = side_fields;
  InContext([] { return "blob"; }, [&] { BlobDecoder(blob, ranks, spec).Decode(tag); });

  if (operands.size() == 1 && spec.slot && tag != Op::kView && tag != Op::kRuntimeScalar) {
    return AddOpenSlot(assembler, tag, operands[0], *spec.slot);
  }
  if (operands.size() == 1 && tag == Op::kCast && spec.dtype == kBool) {
    const DType dtype = assembler.TypeOf(operands[0]).dtype;
    operands.push_back(assembler.AddNode(Op::kConst, {}, {.value = 0.0, .dtype = dtype}));
    return assembler.AddNode(Op::kNe, std::move(operands));
  }
  return assembler.AddNode(tag, std::move(operands), spec);
}

Number DecodeConstBits(uint64_t bits, DType dtype) {
  if (IsComplex(dtype)) Invalid("a constant's bits cannot hold a {}", NameOf(dtype));
  const int spare = 64 - BitsOf(dtype);
  if (bits << spare >> spare != bits) Invalid("bits are set above the width of {}", NameOf(dtype));
  if (IsFloat(dtype)) return DecodeFloatBits(bits, dtype);
  if (IsUnsigned(dtype)) return bits;
  return static_cast<int64_t>(bits << spare) >> spare;
}

}  // namespace kiln
