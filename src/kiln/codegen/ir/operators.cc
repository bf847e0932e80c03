#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/codegen/ir/builder.h"

namespace kiln::ir {
namespace {

using enum Opcode;

// Gives the operands one type, with at least `lanes` lanes.
template <size_t kCount>
std::array<Value, kCount> Unify(const std::array<Operand, kCount>& operands, int lanes = 1) {
  Value model;
  for (const Operand& operand : operands) {
    if (!operand.value) continue;
    model = operand.value;
    lanes = std::max(lanes, model.lanes());
  }
  const Type type{model.dtype(), lanes};
  std::array<Value, kCount> values;
  for (size_t i = 0; i < kCount; ++i) {
    values[i] = operands[i].value ? Splat(operands[i].value, lanes)
                                  : model.builder().Constant(type, operands[i].number);
    KILN_CHECK(&values[i].builder() == &model.builder());
  }
  return values;
}

Value Binary(Opcode opcode, Operand a, Operand b) {
  const auto [x, y] = Unify<2>({a, b});
  return x.builder().Emit({opcode, x.type(), {x.id(), y.id()}});
}

Value Compare(Opcode opcode, Operand a, Operand b) {
  const auto [x, y] = Unify<2>({a, b});
  return x.builder().Emit({opcode, {kBool, x.lanes()}, {x.id(), y.id()}});
}

std::vector<int> Sequence(int first, int count) {
  std::vector<int> lanes(count);
  std::iota(lanes.begin(), lanes.end(), first);
  return lanes;
}

}  // namespace

Value operator+(Operand a, Operand b) { return Binary(kAdd, a, b); }
Value operator-(Operand a, Operand b) { return Binary(kSub, a, b); }
Value operator*(Operand a, Operand b) { return Binary(kMul, a, b); }
Value operator/(Operand a, Operand b) { return Binary(kDiv, a, b); }
Value operator%(Operand a, Operand b) { return Binary(kRem, a, b); }
Value operator&(Operand a, Operand b) { return Binary(kAnd, a, b); }
Value operator|(Operand a, Operand b) { return Binary(kOr, a, b); }
Value operator^(Operand a, Operand b) { return Binary(kXor, a, b); }
Value operator<<(Operand a, Operand b) { return Binary(kShl, a, b); }
Value operator>>(Operand a, Operand b) { return Binary(kShr, a, b); }
Value operator<(Operand a, Operand b) { return Compare(kLt, a, b); }
Value operator<=(Operand a, Operand b) { return Compare(kLe, a, b); }
Value operator>(Operand a, Operand b) { return Compare(kLt, b, a); }
Value operator>=(Operand a, Operand b) { return Compare(kLe, b, a); }
Value operator-(Value a) { return Unary(kNeg, a); }
Value operator~(Value a) { return Unary(kNot, a); }
Value Eq(Operand a, Operand b) { return Compare(kEq, a, b); }
Value Ne(Operand a, Operand b) { return Compare(kNe, a, b); }
Value Min(Operand a, Operand b) { return Binary(kMin, a, b); }
Value Max(Operand a, Operand b) { return Binary(kMax, a, b); }

Value MulAdd(Operand a, Operand b, Operand c) {
  const auto [x, y, z] = Unify<3>({a, b, c});
  return x.builder().Emit({kMulAdd, x.type(), {x.id(), y.id(), z.id()}});
}

Value Select(Value condition, Operand then, Operand otherwise) {
  const auto [x, y] = Unify<2>({then, otherwise}, condition ? condition.lanes() : 1);
  if (!condition) return x;
  return x.builder().Emit({kSelect, x.type(), {condition.id(), x.id(), y.id()}});
}

Value Unary(Opcode opcode, Value a) {
  const Type type = a.type();
  return a.builder().Emit({opcode, type, {a.id()}});
}

Value Convert(Value a, DType dtype) {
  if (a.dtype() == dtype) return a;
  return a.builder().Emit({kConvert, {dtype, a.lanes()}, {a.id()}});
}

Value ConvertInRange(Value a, DType dtype) {
  if (SizeOf(dtype) < 4) return Convert(ConvertInRange(a, kI32), dtype);
  return a.builder().Emit({kConvertInRange, {dtype, a.lanes()}, {a.id()}});
}

Value Bitcast(Value a, DType dtype) {
  if (a.dtype() == dtype) return a;
  const int lanes = a.lanes() * SizeOf(a.dtype()) / SizeOf(dtype);
  return a.builder().Emit({kBitcast, {dtype, lanes}, {a.id()}});
}

Value Call(std::string function, std::span<const Value> operands) {
  KILN_CHECK(!operands.empty());
  Instruction call{.opcode = kCall, .type = operands[0].type(), .text = std::move(function)};
  for (const Value& operand : operands)
    call.type.lanes = std::max(call.type.lanes, operand.lanes());
  for (const Value& operand : operands) {
    call.operands.push_back(Splat(operand, call.type.lanes).id());
  }
  return operands[0].builder().Emit(std::move(call));
}

std::optional<int64_t> AsInteger(Value a) {
  const Instruction& definition = a.builder().Definition(a);
  if (definition.opcode != kConstant || IsFloat(definition.type.dtype)) return std::nullopt;
  return IntegerOf(definition);
}

Value Both(Value a, Value b) {
  if (a && b) return a & b;
  return a ? a : b;
}

Value Splat(Value a, int lanes) {
  if (a.lanes() == lanes) return a;
  return a.builder().Emit({kSplat, {a.dtype(), lanes}, {a.id()}});
}

Value Shuffle(std::span<const Value> sources, std::vector<int> lanes) {
  KILN_CHECK(!sources.empty());
  Instruction shuffle{kShuffle, {sources[0].dtype(), static_cast<int>(lanes.size())}};
  for (const Value& source : sources) shuffle.operands.push_back(source.id());
  shuffle.lanes = std::move(lanes);
  return sources[0].builder().Emit(std::move(shuffle));
}

Value Lane(Value a, int lane) { return Lanes(a, lane, 1); }

Value Lanes(Value a, int first, int count) { return Shuffle({&a, 1}, Sequence(first, count)); }

Value Concat(std::span<const Value> parts) {
  KILN_CHECK(!parts.empty());
  return Shuffle(parts, Sequence(0, static_cast<int>(parts.size()) * parts[0].lanes()));
}

Value AnyLane(Value predicate) {
  if (predicate.lanes() == 1) return predicate;
  return predicate.builder().Emit({kAnyLane, {kBool}, {predicate.id()}});
}

Value WarpShuffle(Value a, Operand source_lane) {
  Builder& builder = a.builder();
  const Value lane = source_lane.value ? Convert(source_lane.value, kI32)
                                       : builder.Constant(kI32, source_lane.number);
  return builder.Emit({kWarpShuffle, a.type(), {a.id(), lane.id()}});
}

}  // namespace kiln::ir
