#include <llvm/Analysis/VectorUtils.h>

#include <algorithm>

#include "kiln/base/error.h"
#include "kiln/codegen/host/emit_llvm.h"
#include "kiln/codegen/host/emitter.h"

namespace kiln::host {
namespace {

using enum ir::Opcode;
namespace intrinsic = llvm::Intrinsic;

constexpr int kCurrentRounding = 4;
// vgetmant's immediate: a result in [0.75, 1.5), without its sign, or NaN for a negative number.
constexpr int kMantissaAroundOne = 0b1111;

llvm::Value* ImportSlot(llvm::Module& module, const std::string& function) {
  const std::string name = std::string(kImportPrefix) + function;
  if (llvm::GlobalVariable* existing = module.getNamedGlobal(name)) return existing;
  auto* type = llvm::PointerType::get(module.getContext(), 0);
  auto* slot = llvm::cast<llvm::GlobalVariable>(module.getOrInsertGlobal(name, type));
  slot->setInitializer(llvm::ConstantPointerNull::get(type));
  slot->setExternallyInitialized(true);
  slot->setVisibility(llvm::GlobalValue::HiddenVisibility);
  return slot;
}

}  // namespace

llvm::Value* Emitter::FloatArithmetic(const ir::Instruction& instruction) {
  llvm::Value* a = Operand(instruction, 0);
  llvm::Value* b = instruction.operands.size() > 1 ? Operand(instruction, 1) : nullptr;
  // Arm's own minimum and maximum differ from the IR's only where `a` is a zero or NaN.
  const auto* constant = llvm::dyn_cast<llvm::Constant>(a);
  const bool is_limit = target_.is_arm() && constant != nullptr && constant->isFiniteNonZeroFP();
  // clang-format off
  switch (instruction.opcode) {
    case kAdd: return builder_.CreateFAdd(a, b);
    case kSub: return builder_.CreateFSub(a, b);
    case kMul: return builder_.CreateFMul(a, b);
    case kDiv: return builder_.CreateFDiv(a, b);
    case kMin: return is_limit ? builder_.CreateMinimum(a, b)
                               : builder_.CreateSelect(builder_.CreateFCmpOLT(a, b), a, b);
    case kMax: return is_limit ? builder_.CreateMaximum(a, b)
                               : builder_.CreateSelect(builder_.CreateFCmpOGT(a, b), a, b);
    case kMulAdd: return builder_.CreateFMA(a, b, Operand(instruction, 2));
    case kNeg: return builder_.CreateFNeg(a);
    case kAbs: return builder_.CreateUnaryIntrinsic(intrinsic::fabs, a);
    case kSqrt: return builder_.CreateUnaryIntrinsic(intrinsic::sqrt, a);
    case kFloor: return builder_.CreateUnaryIntrinsic(intrinsic::floor, a);
    case kCeil: return builder_.CreateUnaryIntrinsic(intrinsic::ceil, a);
    case kTrunc: return builder_.CreateUnaryIntrinsic(intrinsic::trunc, a);
    case kRound: return builder_.CreateUnaryIntrinsic(intrinsic::roundeven, a);
    case kEq: return builder_.CreateFCmpOEQ(a, b);
    case kNe: return a == b ? builder_.CreateFCmpUNO(a, b) : builder_.CreateFCmpUNE(a, b);
    case kLt: return builder_.CreateFCmpOLT(a, b);
    case kLe: return builder_.CreateFCmpOLE(a, b);
    default: Bug("not a float instruction");
  }
  // clang-format on
}

llvm::Value* Emitter::IntegerArithmetic(const ir::Instruction& instruction) {
  llvm::Value* a = Operand(instruction, 0);
  llvm::Value* b = instruction.operands.size() > 1 ? Operand(instruction, 1) : nullptr;
  const bool is_signed = IsSigned(OperandType(instruction, 0).dtype);
  const auto call = [&](intrinsic::ID id) { return builder_.CreateBinaryIntrinsic(id, a, b); };
  // These take a flag that would make an edge case undefined.
  const auto total = [&](intrinsic::ID id) {
    return builder_.CreateBinaryIntrinsic(id, a, builder_.getFalse());
  };
  // clang-format off
  switch (instruction.opcode) {
    case kAdd: return builder_.CreateAdd(a, b);
    case kSub: return builder_.CreateSub(a, b);
    case kMul: return builder_.CreateMul(a, b);
    case kDiv: return is_signed ? builder_.CreateSDiv(a, b) : builder_.CreateUDiv(a, b);
    case kRem: return is_signed ? builder_.CreateSRem(a, b) : builder_.CreateURem(a, b);
    case kMin: return call(is_signed ? intrinsic::smin : intrinsic::umin);
    case kMax: return call(is_signed ? intrinsic::smax : intrinsic::umax);
    case kNeg: return builder_.CreateNeg(a);
    case kAbs: return total(intrinsic::abs);
    case kAnd: return builder_.CreateAnd(a, b);
    case kOr: return builder_.CreateOr(a, b);
    case kXor: return builder_.CreateXor(a, b);
    case kNot: return builder_.CreateNot(a);
    case kShl: return builder_.CreateShl(a, b);
    case kShr: return is_signed ? builder_.CreateAShr(a, b) : builder_.CreateLShr(a, b);
    case kPopcount: return builder_.CreateUnaryIntrinsic(intrinsic::ctpop, a);
    case kClz: return total(intrinsic::ctlz);
    case kCtz: return total(intrinsic::cttz);
    case kEq: return builder_.CreateICmpEQ(a, b);
    case kNe: return builder_.CreateICmpNE(a, b);
    case kLt: return is_signed ? builder_.CreateICmpSLT(a, b) : builder_.CreateICmpULT(a, b);
    case kLe: return is_signed ? builder_.CreateICmpSLE(a, b) : builder_.CreateICmpULE(a, b);
    default: Bug("not an integer instruction");
  }
  // clang-format on
}

llvm::Value* Emitter::Convert(llvm::Value* value, ir::Type from, ir::Type to) {
  llvm::Type* type = TypeOf(to);
  llvm::Type* half =
      type->getWithNewType(to.dtype == kBF16 ? builder_.getBFloatTy() : builder_.getHalfTy());
  if (from.dtype == kF16) return builder_.CreateFPExt(builder_.CreateBitCast(value, half), type);
  if (IsNarrow(to.dtype)) return builder_.CreateBitCast(builder_.CreateFPTrunc(value, half), type);
  if (target_.is_arm() && IsFloat(from.dtype) && IsInteger(to.dtype) &&
      SizeOf(from.dtype) == SizeOf(to.dtype)) {
    return builder_.CreateIntrinsic(
        type, IsSigned(to.dtype) ? intrinsic::fptosi_sat : intrinsic::fptoui_sat, {value});
  }
  const auto opcode =
      llvm::CastInst::getCastOpcode(value, IsSigned(from.dtype), type, IsSigned(to.dtype));
  return builder_.CreateCast(opcode, value, type);
}

llvm::Value* Emitter::Shuffle(const ir::Instruction& shuffle) {
  llvm::SmallVector<llvm::Value*> sources;
  for (const ir::Id source : shuffle.operands) sources.push_back(values_[source]);
  if (OperandType(shuffle, 0).lanes == 1) {
    llvm::Value* result = llvm::PoisonValue::get(TypeOf(shuffle.type));
    for (size_t i = 0; i < shuffle.lanes.size(); ++i) {
      result = builder_.CreateInsertElement(result, sources[shuffle.lanes[i]], i);
    }
    return result;
  }
  if (shuffle.type.lanes == 1) return builder_.CreateExtractElement(sources[0], shuffle.lanes[0]);
  if (sources.size() == 2)
    return builder_.CreateShuffleVector(sources[0], sources[1], shuffle.lanes);
  return builder_.CreateShuffleVector(Join(sources), shuffle.lanes);
}

llvm::Value* Emitter::Resize(llvm::Value* value, int first, int count) {
  const auto* type = llvm::dyn_cast<llvm::FixedVectorType>(value->getType());
  if (type == nullptr) return builder_.CreateVectorSplat(count, value);
  const int lanes = static_cast<int>(type->getNumElements());
  if (count == lanes) return value;
  if (count == 1) return builder_.CreateExtractElement(value, first);
  llvm::SmallVector<int> picks;
  for (int i = 0; i < count; ++i) picks.push_back((first + i) % lanes);
  return builder_.CreateShuffleVector(value, picks);
}

llvm::Value* Emitter::Join(llvm::ArrayRef<llvm::Value*> parts) {
  return parts.size() == 1 ? parts[0] : llvm::concatenateVectors(builder_, parts);
}

llvm::Value* Emitter::MaskBits(llvm::Value* mask) {
  const unsigned lanes = llvm::cast<llvm::FixedVectorType>(mask->getType())->getNumElements();
  return builder_.CreateBitCast(mask, builder_.getIntNTy(lanes));
}

// Widens or splits the operands to a register, so that every lane count gives the same bits.
llvm::Value* Emitter::CallAvx512(const ir::Instruction& call) {
  const auto [dtype, lanes] = call.type;
  const int bits = std::clamp(BitsOf(dtype) * lanes, 128, 512);
  const int width = bits / BitsOf(dtype);
  const intrinsic::ID id = intrinsic::lookupIntrinsicID(Format(
      "llvm.x86.avx512.mask.{}.{}.{}", call.text.substr(4), dtype == kF32 ? "ps" : "pd", bits));
  KILN_CHECK(target_.cpu().has_masks && id != intrinsic::not_intrinsic);

  llvm::SmallVector<llvm::Value*> parts;
  for (int first = 0; first < lanes; first += width) {
    llvm::SmallVector<llvm::Value*> arguments;
    for (const ir::Id operand : call.operands) {
      arguments.push_back(Resize(values_[operand], first, width));
    }
    if (call.text == "x86.getmant") arguments.push_back(builder_.getInt32(kMantissaAroundOne));
    arguments.push_back(llvm::Constant::getNullValue(TypeOf({dtype, width})));
    arguments.push_back(llvm::Constant::getAllOnesValue(builder_.getIntNTy(std::max(width, 8))));
    if (bits == 512) arguments.push_back(builder_.getInt32(kCurrentRounding));
    parts.push_back(builder_.CreateIntrinsic(id, arguments));
  }
  return Resize(Join(parts), 0, lanes);
}

llvm::Value* Emitter::CallIntrinsic(const ir::Instruction& call) {
  llvm::SmallVector<llvm::Value*> arguments;
  for (const ir::Id operand : call.operands) arguments.push_back(values_[operand]);
  return builder_.CreateIntrinsic(TypeOf(call.type), intrinsic::lookupIntrinsicID(call.text),
                                  arguments);
}

llvm::Value* Emitter::CallLibrary(const ir::Instruction& call) {
  llvm::Type* element = TypeOf({call.type.dtype});
  const auto invoke = [&](llvm::SmallVector<llvm::Value*> arguments) {
    // lgamma_r also returns a sign, where lgamma would race on a global.
    if (call.text.ends_with("_r")) arguments.push_back(StackSlot(builder_.getInt32Ty()));
    llvm::SmallVector<llvm::Type*> types;
    for (const llvm::Value* argument : arguments) types.push_back(argument->getType());
    llvm::Value* callee = builder_.CreateLoad(builder_.getPtrTy(), ImportSlot(module_, call.text));
    llvm::CallInst* result =
        builder_.CreateCall(llvm::FunctionType::get(element, types, false), callee, arguments);
    result->setDoesNotThrow();
    // Most calls are fallbacks: this keeps the spills around them off the common path.
    result->addFnAttr(llvm::Attribute::Cold);
    return result;
  };

  llvm::SmallVector<llvm::Value*> arguments;
  for (const ir::Id operand : call.operands) arguments.push_back(values_[operand]);
  if (call.type.lanes == 1) return invoke(arguments);

  const llvm::Align alignment(target_.vector_bytes());
  for (size_t i = 0; i < arguments.size(); ++i) {
    builder_.CreateAlignedStore(arguments[i], LaneBuffer(i), alignment);
  }
  const auto call_lane = [&](llvm::Value* lane) {
    const auto slot = [&](size_t i) { return builder_.CreateGEP(element, LaneBuffer(i), lane); };
    for (size_t i = 0; i < arguments.size(); ++i) {
      arguments[i] = builder_.CreateLoad(element, slot(i));
    }
    llvm::Value* result = invoke(arguments);
    builder_.CreateStore(result, slot(0));
  };
  ForEachLane(llvm::Constant::getAllOnesValue(builder_.getIntNTy(call.type.lanes)), call_lane);
  return builder_.CreateAlignedLoad(TypeOf(call.type), LaneBuffer(0), alignment);
}

}  // namespace kiln::host
