#include <llvm/IR/InlineAsm.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "kiln/codegen/host/emitter.h"

namespace kiln::host {
namespace {

bool IsLoad(const ir::Instruction& access) { return access.opcode == ir::Opcode::kLoad; }

llvm::Align AlignmentOf(const ir::Instruction& access) {
  return llvm::Align(std::max(access.alignment, SizeOf(access.type.dtype)));
}

// Whether there is an instruction for the access under a mask. Without one LLVM would write a
// branch for each lane, which is slow to compile and to run.
bool HasMaskedForm(const Target& target, ir::Type type, bool scattered) {
  const bool is_wide = SizeOf(type.dtype) >= 4;
  if (scattered) return target.level >= 4 && is_wide && type.lanes >= 4;
  return target.level >= (is_wide ? 3 : 4);
}

}  // namespace

llvm::Value* Emitter::Base(int memory) {
  llvm::Value*& base = bases_[memory];
  if (base != nullptr) return base;
  const ir::Memory& declared = kernel_.memories[memory];
  if (declared.space == ir::Space::kGlobal) {
    base = Argument(declared.argument, builder_.getPtrTy());
  } else if (declared.space == ir::Space::kThreadScratch) {
    base = prologue_.CreatePtrAdd(function_->getArg(3),
                                  Argument(declared.argument, builder_.getInt64Ty()));
  } else {
    llvm::AllocaInst* array =
        StackSlot(llvm::ArrayType::get(TypeOf({declared.dtype}), declared.size));
    array->setAlignment(llvm::Align(declared.alignment));
    base = array;
  }
  return base;
}

// Never `inbounds`: a prefetch or a masked lane may point anywhere.
llvm::Value* Emitter::Address(const ir::Instruction& access) {
  llvm::Type* element = TypeOf({kernel_.memories[access.memory].dtype});
  const auto [start, displacement] = ir::Split(kernel_, access.operands[0]);
  const ir::Type type = kernel_.code[start].type;
  // Signed indices stay as they are, since a gather with 32-bit indices takes half the registers.
  llvm::Value* index = values_[start];
  if (!IsSigned(type.dtype)) index = builder_.CreateZExt(index, TypeOf({kU64, type.lanes}));
  llvm::Value* base = Base(access.memory);
  if (displacement == 0) return builder_.CreateGEP(element, base, index);
  if (type.lanes > 1) {
    return builder_.CreateGEP(element, builder_.CreateConstGEP1_64(element, base, displacement),
                              index);
  }
  return builder_.CreateConstGEP1_64(element, builder_.CreateGEP(element, base, index),
                                     displacement);
}

llvm::Value* Emitter::Access(const ir::Instruction& access) {
  llvm::Value* address = Address(access);
  if (ir::MaskOf(access) < 0) return WholeAccess(access, address);
  llvm::Value* mask = values_[ir::MaskOf(access)];
  const bool is_scalar = !mask->getType()->isVectorTy();
  const bool scattered = address->getType()->isVectorTy();
  if (!is_scalar && HasMaskedForm(target_, access.type, scattered)) {
    return MaskedAccess(access, address, mask);
  }
  if (!is_scalar && scattered) return AccessLaneByLane(access, address, mask);

  llvm::Type* type = TypeOf(access.type);
  llvm::Value* result = IsLoad(access) ? StackSlot(type) : nullptr;
  const auto keep = [&](llvm::Value* loaded) {
    if (result != nullptr) builder_.CreateStore(loaded, result);
  };
  const auto whole = [&] { keep(WholeAccess(access, address)); };
  if (is_scalar) {
    keep(llvm::Constant::getNullValue(type));
    Branch(mask, whole);
  } else {
    llvm::Value* bits = MaskBits(mask);
    Branch(builder_.CreateICmpEQ(bits, llvm::Constant::getAllOnesValue(bits->getType())), whole,
           [&] { keep(AccessLaneByLane(access, address, mask)); });
  }
  return result != nullptr ? builder_.CreateLoad(type, result) : nullptr;
}

llvm::Value* Emitter::WholeAccess(const ir::Instruction& access, llvm::Value* address) {
  if (address->getType()->isVectorTy()) {
    return MaskedAccess(access, address,
                        llvm::Constant::getAllOnesValue(TypeOf({kBool, access.type.lanes})));
  }
  // x86 keeps loads in order, and stores too: only the compiler has to be told.
  const bool is_volatile = access.hint == ir::Hint::kVolatile;
  const llvm::Align alignment = AlignmentOf(access);
  if (IsLoad(access)) {
    llvm::Value* load =
        builder_.CreateAlignedLoad(TypeOf(access.type), address, alignment, is_volatile);
    if (is_volatile) builder_.CreateFence(llvm::AtomicOrdering::Acquire);
    return load;
  }
  if (is_volatile) builder_.CreateFence(llvm::AtomicOrdering::Release);
  llvm::StoreInst* store =
      builder_.CreateAlignedStore(Operand(access, 1), address, alignment, is_volatile);
  const int bytes = SizeOf(access.type.dtype) * access.type.lanes;
  if (access.hint == ir::Hint::kStreaming && access.alignment >= std::min(bytes, 16)) {
    llvm::Metadata* one = llvm::ConstantAsMetadata::get(builder_.getInt32(1));
    store->setMetadata(llvm::LLVMContext::MD_nontemporal,
                       llvm::MDNode::get(module_.getContext(), one));
  }
  return nullptr;
}

llvm::Value* Emitter::Opaque(llvm::Value* mask) {
  const auto hide = [&](llvm::Value* value, const char* constraints) {
    auto* type = llvm::FunctionType::get(value->getType(), {value->getType()}, false);
    llvm::CallInst* hidden = builder_.CreateCall(
        llvm::InlineAsm::get(type, "", constraints, /*hasSideEffects=*/false), {value});
    hidden->setDoesNotAccessMemory();
    hidden->setDoesNotThrow();
    return hidden;
  };
  // Staying in a mask register costs nothing. But LLVM leaves junk above a shorter mask there, and
  // a masked move of bytes reads 16 bits of it.
  if (target_.level >= 4) {
    const int lanes = llvm::cast<llvm::FixedVectorType>(mask->getType())->getNumElements();
    std::vector<int> own(lanes);
    std::iota(own.begin(), own.end(), 0);
    std::vector<int> padded = own;
    padded.resize(std::max(lanes, 16), lanes);
    llvm::Value* zeros = llvm::Constant::getNullValue(mask->getType());
    return builder_.CreateShuffleVector(
        hide(builder_.CreateShuffleVector(mask, zeros, padded), "=k,0"), own);
  }
  llvm::Value* bits = MaskBits(mask);
  llvm::Value* word = hide(builder_.CreateZExt(bits, builder_.getInt64Ty()), "=r,0");
  return builder_.CreateBitCast(builder_.CreateTrunc(word, bits->getType()), mask->getType());
}

llvm::Value* Emitter::MaskedAccess(const ir::Instruction& access, llvm::Value* address,
                                   llvm::Value* mask) {
  const bool scattered = address->getType()->isVectorTy();
  const llvm::Align alignment = AlignmentOf(access);
  if (IsLoad(access)) {
    llvm::Type* type = TypeOf(access.type);
    llvm::Value* zero = llvm::Constant::getNullValue(type);
    // LLVM 22.1 folds a load into an instruction that has the same mask, and may then unfold it
    // with none, which reads past the end.
    if (target_.level >= 4 && !scattered) mask = Opaque(mask);
    return scattered ? builder_.CreateMaskedGather(type, address, alignment, mask, zero)
                     : builder_.CreateMaskedLoad(type, address, alignment, mask, zero);
  }
  if (scattered) {
    builder_.CreateMaskedScatter(Operand(access, 1), address, alignment, mask);
  } else {
    // LLVM 22.1 turns a truncation stored under a constant one-lane mask into a store of the wide
    // element, which overruns. So it must not see the mask's value.
    if (IsInteger(access.type.dtype) || IsNarrow(access.type.dtype)) mask = Opaque(mask);
    builder_.CreateMaskedStore(Operand(access, 1), address, alignment, mask);
  }
  return nullptr;
}

llvm::Value* Emitter::AccessLaneByLane(const ir::Instruction& access, llvm::Value* address,
                                       llvm::Value* mask) {
  llvm::Type* type = TypeOf(access.type);
  llvm::Type* element = type->getScalarType();
  llvm::Type* pointer = builder_.getPtrTy();
  const bool scattered = address->getType()->isVectorTy();
  const llvm::Align alignment(target_.vector_bytes());
  builder_.CreateAlignedStore(
      IsLoad(access) ? llvm::Constant::getNullValue(type) : Operand(access, 1), LaneBuffer(0),
      alignment);
  if (scattered) builder_.CreateAlignedStore(address, LaneBuffer(1), alignment);

  ForEachLane(MaskBits(mask), [&](llvm::Value* lane) {
    llvm::Value* to = builder_.CreateGEP(element, LaneBuffer(0), lane);
    llvm::Value* from =
        scattered ? builder_.CreateLoad(pointer, builder_.CreateGEP(pointer, LaneBuffer(1), lane))
                  : builder_.CreateGEP(element, address, lane);
    if (!IsLoad(access)) std::swap(from, to);
    builder_.CreateStore(builder_.CreateLoad(element, from), to);
  });
  return IsLoad(access) ? builder_.CreateAlignedLoad(type, LaneBuffer(0), alignment) : nullptr;
}

}  // namespace kiln::host
