#include <algorithm>
#include <bit>

#include "kiln/base/error.h"
#include "kiln/codegen/ir/rules.h"

namespace kiln::ir {
namespace {

using enum Opcode;

constexpr int kMaxLanes = 64;

bool IsReal(DType dtype) { return dtype == kF32 || dtype == kF64; }
bool IsNumber(DType dtype) { return IsReal(dtype) || IsInteger(dtype); }
bool IsBits(DType dtype) { return IsInteger(dtype) || dtype == kBool; }

class TypeChecker {
 public:
  TypeChecker(Builder& builder, const Instruction& instruction)
      : builder_(builder), instruction_(instruction), type_(instruction.type) {}

  void Check() const {
    KILN_CHECK(!IsComplex(type_.dtype));
    KILN_CHECK(std::has_single_bit(static_cast<unsigned>(type_.lanes)) && type_.lanes <= kMaxLanes);
    if (IsLeaf(instruction_.opcode)) {
      CheckLeaf();
    } else if (IsPure(instruction_.opcode)) {
      CheckPure();
    } else {
      CheckEffect();
    }
  }

 private:
  const Instruction& Operand(size_t i) const {
    KILN_CHECK(i < instruction_.operands.size());
    return builder_.Definition({&builder_, instruction_.operands[i]});
  }

  Type TypeOf(size_t i) const { return Operand(i).type; }
  bool IsCuda() const { return builder_.target().is_cuda(); }

  // There are `count` operands, all of `type`.
  bool Takes(size_t count, Type type) const {
    for (size_t i = 0; i < count; ++i) {
      if (TypeOf(i) != type) return false;
    }
    return instruction_.operands.size() == count;
  }

  bool IsMask(Type mask) const {
    return mask.dtype == kBool && (mask.lanes == 1 || mask.lanes == type_.lanes);
  }

  void CheckLeaf() const {
    const Opcode opcode = instruction_.opcode;
    KILN_CHECK(instruction_.operands.empty());
    if (opcode == kArgument) KILN_CHECK(type_.lanes == 1 && type_.dtype != kBool);
    if (opcode == kLaneIndex) KILN_CHECK(IsNumber(type_.dtype));
    if (opcode == kFirstTask || opcode == kLastTask) KILN_CHECK(!IsCuda());
    if (opcode == kTensorMap || opcode == kThread || opcode == kBlock) KILN_CHECK(IsCuda());
  }

  void CheckPure() const {
    const DType dtype = type_.dtype;
    const size_t count = instruction_.operands.size();
    // clang-format off
    switch (instruction_.opcode) {
      case kAdd: case kSub: case kMul: case kDiv: case kMin: case kMax:
        return KILN_CHECK(Takes(2, type_) && IsNumber(dtype));
      case kMulAdd:
        return KILN_CHECK(Takes(3, type_) && IsNumber(dtype));
      case kNeg: case kAbs:
        return KILN_CHECK(Takes(1, type_) && IsNumber(dtype));
      case kSqrt: case kFloor: case kCeil: case kTrunc: case kRound:
        return KILN_CHECK(Takes(1, type_) && IsReal(dtype));
      case kAnd: case kOr: case kXor:
        return KILN_CHECK(Takes(2, type_) && IsBits(dtype));
      case kNot:
        return KILN_CHECK(Takes(1, type_) && IsBits(dtype));
      case kRem: case kShl: case kShr:
        return KILN_CHECK(Takes(2, type_) && IsInteger(dtype));
      case kPopcount: case kClz: case kCtz:
        return KILN_CHECK(Takes(1, type_) && IsInteger(dtype));
      case kEq: case kNe: case kLt: case kLe:
        return KILN_CHECK(Takes(2, TypeOf(0)) && !IsNarrow(TypeOf(0).dtype));
      case kSelect:
        return KILN_CHECK(IsMask(TypeOf(0)) && TypeOf(1) == type_ && TypeOf(2) == type_);
      case kConvert:
        return KILN_CHECK(TypeOf(0).lanes == type_.lanes && dtype != kBool);
      case kConvertInRange:
        return KILN_CHECK(IsReal(TypeOf(0).dtype) && IsInteger(dtype));
      case kBitcast:
        KILN_CHECK(dtype != kBool && TypeOf(0).dtype != kBool);
        return KILN_CHECK(SizeOf(TypeOf(0).dtype) * TypeOf(0).lanes == SizeOf(dtype) * type_.lanes);
      case kCall:
        return KILN_CHECK(Takes(count, type_) && IsNumber(dtype));
      case kSplat:
        return KILN_CHECK(Takes(1, {dtype}));
      case kShuffle:
        KILN_CHECK(Takes(count, TypeOf(0)) && std::ranges::min(instruction_.lanes) >= 0);
        return KILN_CHECK(std::ranges::max(instruction_.lanes) < std::ssize(instruction_.operands) * TypeOf(0).lanes);
      default:
        return KILN_CHECK(instruction_.opcode == kAnyLane && TypeOf(0).dtype == kBool);
    }
    // clang-format on
  }

  void CheckEffect() const {
    if (instruction_.memory >= 0) {
      KILN_CHECK(IsInteger(TypeOf(0).dtype));
      KILN_CHECK(TypeOf(0).lanes == 1 || TypeOf(0).lanes == type_.lanes);
      KILN_CHECK(std::popcount(static_cast<unsigned>(instruction_.alignment)) <= 1);
    }
    switch (instruction_.opcode) {
      case kLoad:
      case kStore:
        return KILN_CHECK(MaskOf(instruction_) < 0 ||
                          IsMask(TypeOf(instruction_.operands.size() - 1)));
      case kAtomicAdd:
        return KILN_CHECK(IsInteger(type_.dtype) && SizeOf(type_.dtype) >= 4 && type_.lanes == 1);
      case kRead:
        return KILN_CHECK(Operand(0).opcode == kVariable);
      case kWrite:
        return KILN_CHECK(Operand(0).opcode == kVariable && Takes(2, type_));
      case kFor:
        return KILN_CHECK(Takes(3, {type_.dtype}) && IsInteger(type_.dtype));
      case kIf:
      case kBreakIf:
        return KILN_CHECK(Takes(1, {kBool}));
      case kBarrier:
      case kAssembly:
        return KILN_CHECK(IsCuda());
      case kWarpShuffle:
        return KILN_CHECK(IsCuda() && TypeOf(1) == Type{kI32});
      default:
        if (IsMatrixInstruction(instruction_.opcode)) CheckMatrices();
    }
  }

  void CheckMatrices() const {
    constexpr Type kFourWords{kU32, 4};
    constexpr Type kWord{kU32};
    const Matrices& matrices = instruction_.matrices;
    const DType element = matrices.right.dtype;
    const Type sums{element == kF64 ? kF64 : IsFloat(element) ? kF32 : kI32, 4};
    const size_t updated = instruction_.immediate;
    std::vector<Type> types;
    for (size_t i = 0; i < instruction_.operands.size(); ++i) {
      KILN_CHECK(i >= updated || Operand(i).opcode == kVariable);
      types.push_back(TypeOf(i));
    }
    KILN_CHECK(IsCuda() && SizeOf(matrices.left.dtype) == SizeOf(element));
    switch (instruction_.opcode) {
      case kLoadMatrices:
        return KILN_CHECK(updated == 1 && types == (std::vector{kFourWords, kWord}));
      case kStoreMatrices:
        return KILN_CHECK(updated == 0 && types == (std::vector{kWord, kFourWords}));
      case kMultiplyFragments:
        return KILN_CHECK(updated == 1 &&
                          types == (element == kF64 ? std::vector{sums, {kF64, 2}, {kF64}}
                                                    : std::vector{sums, kFourWords, {kU32, 2}}));
      case kMultiplyTiles: {
        KILN_CHECK(types.size() > updated + 1);
        std::vector<Type> wanted(updated, sums);
        wanted.push_back(kWord);
        wanted.resize(types.size(), matrices.left.panel_bytes > 0 ? kWord : kFourWords);
        return KILN_CHECK(types == wanted);
      }
      default:
        return KILN_CHECK(types.size() == updated);
    }
  }

  Builder& builder_;
  const Instruction& instruction_;
  Type type_;
};

}  // namespace

void CheckTypes(Builder& builder, const Instruction& instruction) {
  TypeChecker(builder, instruction).Check();
}

}  // namespace kiln::ir
