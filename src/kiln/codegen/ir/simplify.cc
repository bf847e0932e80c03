#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "kiln/codegen/ir/rules.h"

namespace kiln::ir {
namespace {

using enum Opcode;

// Operands are extended to 64 bits by their signedness. The caller keeps the low bits.
std::optional<uint64_t> FoldIntegers(Opcode opcode, DType dtype, uint64_t a, uint64_t b) {
  const bool is_signed = IsSigned(dtype);
  const auto signed_a = static_cast<int64_t>(a);
  const auto signed_b = static_cast<int64_t>(b);
  const bool less = is_signed ? signed_a < signed_b : a < b;
  if (opcode == kDiv || opcode == kRem) {
    if (b == 0 || (is_signed && signed_b == -1)) return std::nullopt;
  }
  // clang-format off
  switch (opcode) {
    case kAdd: return a + b;
    case kSub: return a - b;
    case kMul: return a * b;
    case kDiv: return is_signed ? signed_a / signed_b : a / b;
    case kRem: return is_signed ? signed_a % signed_b : a % b;
    case kMin: return less ? a : b;
    case kMax: return less ? b : a;
    case kNeg: return -a;
    case kAbs: return is_signed && signed_a < 0 ? -a : a;
    case kAnd: return a & b;
    case kOr: return a | b;
    case kXor: return a ^ b;
    case kNot: return ~a;
    case kShl: return a << (b % 64);
    case kShr: return is_signed ? signed_a >> (b % 64) : a >> (b % 64);
    case kEq: return a == b;
    case kNe: return a != b;
    case kLt: return less;
    case kLe: return less || a == b;
    default: return std::nullopt;
  }
  // clang-format on
}

bool Commutes(Opcode opcode) {
  return opcode == kAdd || opcode == kMul || opcode == kAnd || opcode == kOr || opcode == kXor ||
         opcode == kMin || opcode == kMax || opcode == kEq || opcode == kNe;
}

class Simplifier {
 public:
  Simplifier(Builder& builder, const Instruction& instruction)
      : builder_(builder), instruction_(instruction), type_(instruction.type) {}

  Value Run() const {
    const Opcode opcode = instruction_.opcode;
    if (IsLeaf(opcode)) return {};
    if (opcode == kShuffle) return SimplifyShuffle();
    if (opcode == kBitcast) return SimplifyBitcast();
    if (opcode == kAnyLane) return ScalarOf(Operand(0));
    if (opcode == kSplat) return Is(Operand(0), kConstant) ? Bits(BitsIn(Operand(0))) : Value();
    if (const Value once = ComputeOnceForAllLanes()) return once;
    if (opcode == kSelect) return SimplifySelect();
    if (opcode == kConvert) return SimplifyConvert();
    return IsFloat(Operand(0).dtype()) ? Value() : SimplifyIntegers();
  }

 private:
  Value Operand(size_t i) const { return {&builder_, instruction_.operands[i]}; }
  bool Is(Value value, Opcode opcode) const { return builder_.Definition(value).opcode == opcode; }
  uint64_t BitsIn(Value constant) const { return builder_.Definition(constant).immediate; }
  Value Bits(uint64_t bits) const { return builder_.Bits(type_, bits); }

  Value OperandOf(Value value, size_t i) const {
    return {&builder_, builder_.Definition(value).operands[i]};
  }

  bool IsUniform(Value value) const {
    return value.lanes() == 1 || Is(value, kSplat) || Is(value, kConstant);
  }

  // The scalar that every lane holds, if one is known.
  Value ScalarOf(Value value) const {
    if (value.lanes() == 1) return value;
    if (Is(value, kSplat)) return OperandOf(value, 0);
    return Is(value, kConstant) ? builder_.Bits({value.dtype()}, BitsIn(value)) : Value();
  }

  Value ComputeOnceForAllLanes() const {
    const auto uniform = [&](Id id) { return IsUniform({&builder_, id}); };
    if (type_.lanes == 1 || !std::ranges::all_of(instruction_.operands, uniform)) return {};
    Instruction scalar = instruction_;
    scalar.type.lanes = 1;
    for (Id& operand : scalar.operands) operand = ScalarOf({&builder_, operand}).id();
    return Splat(builder_.Emit(std::move(scalar)), type_.lanes);
  }

  Value SimplifySelect() const {
    const Value condition = Operand(0);
    if (const auto known = AsInteger(condition)) return Operand(*known != 0 ? 1 : 2);
    if (Operand(1).id() == Operand(2).id()) return Operand(1);
    if (Is(condition, kSplat)) return Select(OperandOf(condition, 0), Operand(1), Operand(2));
    if (Is(condition, kNot)) return Select(OperandOf(condition, 0), Operand(2), Operand(1));
    return {};
  }

  Value SimplifyConvert() const {
    const Value a = Operand(0);
    if (a.type() == type_) return a;
    if (a.dtype() == kBool) return Select(a, builder_.Constant(type_, int64_t{1}), 0);
    if (const auto known = AsInteger(a); known && IsInteger(type_.dtype)) return Bits(*known);
    if (a.dtype() == kF32 && Is(a, kConstant) && IsFloat(type_.dtype)) {
      return builder_.Constant(type_, double{std::bit_cast<float>(uint32_t(BitsIn(a)))});
    }
    // Widening and narrowing again changes nothing.
    if (Is(a, kConvert) && OperandOf(a, 0).type() == type_ &&
        IsFloat(a.dtype()) == IsFloat(type_.dtype) && SizeOf(a.dtype()) >= SizeOf(type_.dtype)) {
      return OperandOf(a, 0);
    }
    return {};
  }

  Value SimplifyBitcast() const {
    const Value a = Operand(0);
    if (Is(a, kBitcast)) return Bitcast(OperandOf(a, 0), type_.dtype);
    if (a.lanes() != type_.lanes) return {};
    if (Is(a, kConstant)) return Bits(BitsIn(a));
    return Is(a, kSplat) ? Splat(Bitcast(OperandOf(a, 0), type_.dtype), type_.lanes) : Value();
  }

  Value SimplifyShuffle() const {
    // Renumbers the lanes over the distinct sources that are used, in order of first use.
    const int width = Operand(0).lanes();
    std::vector<Value> sources;
    std::vector<int> lanes;
    for (const int lane : instruction_.lanes) {
      const Value source = Operand(lane / width);
      const auto position = std::ranges::find(sources, source.id(), &Value::id) - sources.begin();
      if (position == std::ssize(sources)) sources.push_back(source);
      lanes.push_back(static_cast<int>(position) * width + lane % width);
    }
    if (sources.size() < instruction_.operands.size()) return Shuffle(sources, std::move(lanes));
    if (sources.size() > 1) return {};

    const Value source = sources[0];
    if (IsUniform(source)) return Splat(ScalarOf(source), type_.lanes);
    if (type_.lanes == width &&
        std::ranges::adjacent_find(lanes, std::greater_equal()) == lanes.end()) {
      return source;
    }
    if (Is(source, kLaneIndex) && type_.lanes == 1)
      return builder_.Constant(type_, int64_t{lanes[0]});
    if (!Is(source, kShuffle)) return {};
    Instruction composed = builder_.Definition(source);
    for (int& lane : lanes) lane = composed.lanes[lane];
    composed.type = type_;
    composed.lanes = std::move(lanes);
    return builder_.Emit(std::move(composed));
  }

  Value SimplifyIntegers() const {
    const Opcode opcode = instruction_.opcode;
    if (opcode == kCall) return {};
    if (opcode == kMulAdd) return Operand(0) * Operand(1) + Operand(2);
    const Value a = Operand(0);
    const Value b = Operand(instruction_.operands.size() - 1);
    const std::optional<int64_t> left = AsInteger(a);
    const std::optional<int64_t> right = AsInteger(b);
    if (left && right) {
      const std::optional<uint64_t> folded = FoldIntegers(opcode, a.dtype(), *left, *right);
      return folded ? Bits(*folded) : Value();
    }
    if (opcode == kNot && Is(a, kNot)) return OperandOf(a, 0);
    if (opcode == kAbs && IsUnsigned(type_.dtype)) return a;
    if (instruction_.operands.size() == 1) return {};
    if (left && Commutes(opcode)) return builder_.Emit({opcode, type_, {b.id(), a.id()}});
    if (right) return SimplifyWithConstant(a, b);
    if (a.id() == b.id()) return SimplifyWithItself(a);
    // Constants move outward, so that unrolled accesses share a base.
    if (opcode == kAdd && AddsConstant(a)) return (OperandOf(a, 0) + b) + OperandOf(a, 1);
    if (opcode == kAdd && AddsConstant(b)) return (a + OperandOf(b, 0)) + OperandOf(b, 1);
    return {};
  }

  bool AddsConstant(Value a) const {
    return a.lanes() == 1 && Is(a, kAdd) && Is(OperandOf(a, 1), kConstant);
  }

  Value SimplifyWithConstant(Value a, Value constant) const {
    const bool zero = BitsIn(constant) == 0;
    const bool one = BitsIn(constant) == 1;
    const bool all_ones = BitsIn(constant) == AllOnes(a.dtype());
    switch (instruction_.opcode) {
      case kAdd:
        if (zero) return a;
        return AddsConstant(a) ? OperandOf(a, 0) + (OperandOf(a, 1) + constant) : Value();
      case kSub:
        return a + -constant;
      case kMul:
        if (zero || one) return zero ? constant : a;
        return AddsConstant(a) ? OperandOf(a, 0) * constant + OperandOf(a, 1) * constant : Value();
      case kDiv:
        return one ? a : Value();
      case kRem:
        return one ? Bits(0) : Value();
      case kAnd:
        if (zero) return constant;
        return all_ones ? a : Value();
      case kOr:
        if (all_ones) return constant;
        [[fallthrough]];
      case kXor:
      case kShl:
      case kShr:
        return zero ? a : Value();
      default:
        return {};
    }
  }

  Value SimplifyWithItself(Value a) const {
    const Opcode opcode = instruction_.opcode;
    if (opcode == kAnd || opcode == kOr || opcode == kMin || opcode == kMax) return a;
    if (opcode == kSub || opcode == kXor || opcode == kNe || opcode == kLt) return Bits(0);
    return opcode == kEq || opcode == kLe ? Bits(1) : Value();
  }

  Builder& builder_;
  const Instruction& instruction_;
  Type type_;
};

}  // namespace

Value Simplify(Builder& builder, const Instruction& instruction) {
  return Simplifier(builder, instruction).Run();
}

}  // namespace kiln::ir
