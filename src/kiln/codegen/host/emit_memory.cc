#include <llvm/IR/InlineAsm.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <vector>

#include "kiln/codegen/host/emitter.h"

namespace kiln::host {
namespace {

bool IsLoad(const ir::Instruction& access) { return access.opcode == ir::Opcode::kLoad; }

int BytesOf(const ir::Instruction& access) { return SizeOf(access.type.dtype) * access.type.lanes; }

llvm::Align AlignmentOf(const ir::Instruction& access) {
  return llvm::Align(std::max(access.alignment, SizeOf(access.type.dtype)));
}

// Whether there is an instruction for the access under a mask. Without one LLVM would write a
// branch for each lane, which is slow to compile and to run.
bool HasMaskedForm(const Cpu& cpu, ir::Type type, bool scattered) {
  if (scattered) return cpu.has_masks && SizeOf(type.dtype) >= 4 && type.lanes >= 4;
  return cpu.MasksAccesses(SizeOf(type.dtype));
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
  // Before AVX-512, a masked store takes as long as a dozen plain ones on AMD's cores.
  auto* known = llvm::dyn_cast<llvm::Constant>(mask);
  if (known != nullptr && !is_scalar && !scattered && !IsLoad(access) && !target_.cpu().has_masks) {
    StoreKnownLanes(access, address, known);
    return nullptr;
  }
  if (!is_scalar && HasMaskedForm(target_.cpu(), access.type, scattered)) {
    return MaskedAccess(access, address, mask);
  }
  if (!is_scalar && scattered) return AccessLaneByLane(access, address, mask);

  llvm::Type* type = TypeOf(access.type);
  llvm::Value* result = IsLoad(access) ? StackSlot(type) : nullptr;
  const auto keep = [&](llvm::Value* loaded) {
    if (result != nullptr) builder_.CreateStore(loaded, result);
  };
  const auto whole = [&] { keep(WholeAccess(access, address)); };
  const auto by_lanes = [&] { keep(AccessLaneByLane(access, address, mask)); };
  llvm::Value* zero = llvm::Constant::getNullValue(type);
  if (is_scalar) {
    keep(zero);
    Branch(mask, whole);
  } else if (!IsLoad(access)) {
    Branch(AllOn(mask), whole, [&] { StoreSomeLanes(access, address, mask); });
  } else if (kernel_.memories[access.memory].space == ir::Space::kLocal) {
    Branch(AllOn(mask), whole, by_lanes);
  } else {
    // Volatile, so that LLVM draws no conclusion from the lanes that lie outside the buffer.
    const auto whole_then_masked = [&] {
      llvm::Value* all = builder_.CreateAlignedLoad(type, address, AlignmentOf(access), true);
      keep(builder_.CreateSelect(mask, all, zero));
    };
    Branch(IsSafeToLoadWhole(access, address, mask), whole_then_masked, by_lanes);
  }
  return result != nullptr ? builder_.CreateLoad(type, result) : nullptr;
}

llvm::Value* Emitter::AllOn(llvm::Value* mask) {
  llvm::Value* bits = MaskBits(mask);
  return builder_.CreateICmpEQ(bits, llvm::Constant::getAllOnesValue(bits->getType()));
}

// A vector cannot fault if it lies in the page of one of its wanted lanes.
llvm::Value* Emitter::IsSafeToLoadWhole(const ir::Instruction& load, llvm::Value* address,
                                        llvm::Value* mask) {
  llvm::Value* in_page =
      builder_.CreateAnd(builder_.CreatePtrToInt(address, builder_.getInt32Ty()), kPageBytes - 1);
  return builder_.CreateAnd(
      builder_.CreateIsNotNull(MaskBits(mask)),
      builder_.CreateICmpULE(in_page, builder_.getInt32(kPageBytes - BytesOf(load))));
}

void Emitter::StoreKnownLanes(const ir::Instruction& store, llvm::Value* address,
                              llvm::Constant* mask) {
  const auto is_on = [&](int lane) {
    return lane < store.type.lanes && mask->getAggregateElement(lane)->isOneValue();
  };
  for (int first = 0; first < store.type.lanes;) {
    int run = 0;
    while (is_on(first + run)) ++run;
    std::vector<int> piece(std::bit_floor<unsigned>(run));
    std::iota(piece.begin(), piece.end(), first);
    if (!piece.empty()) {
      builder_.CreateAlignedStore(
          builder_.CreateShuffleVector(Operand(store, 1), piece),
          builder_.CreateConstGEP1_64(TypeOf({store.type.dtype}), address, first),
          llvm::Align(SizeOf(store.type.dtype)));
    }
    first += std::max<int>(piece.size(), 1);
  }
}

// The lanes that are on are nearly always neighbours, and two overlapping moves store any such run.
void Emitter::StoreSomeLanes(const ir::Instruction& store, llvm::Value* address,
                             llvm::Value* mask) {
  const int size = SizeOf(store.type.dtype);
  llvm::Value* bits = builder_.CreateZExt(MaskBits(mask), builder_.getInt64Ty());
  llvm::Value* past_run =
      builder_.CreateAdd(bits, builder_.CreateAnd(bits, builder_.CreateNeg(bits)));
  llvm::Value* is_run = builder_.CreateAnd(
      builder_.CreateIsNotNull(bits), builder_.CreateIsNull(builder_.CreateAnd(bits, past_run)));
  const auto store_run = [&] {
    const auto lowest_byte = [&](llvm::Value* of) {
      llvm::Value* lane =
          builder_.CreateBinaryIntrinsic(llvm::Intrinsic::cttz, of, builder_.getFalse());
      return builder_.CreateMul(lane, builder_.getInt64(size));
    };
    llvm::Value* begin = lowest_byte(bits);
    llvm::Value* end = lowest_byte(past_run);
    builder_.CreateAlignedStore(Operand(store, 1), LaneBuffer(0),
                                llvm::Align(target_.vector_bytes()));
    CopyBytes(LaneBuffer(0), address, begin, end, std::bit_ceil<unsigned>(BytesOf(store)) / 2,
              size);
  };
  Branch(is_run, store_run, [&] { AccessLaneByLane(store, address, mask); });
}

// Copies bytes [begin, end), which number from `least` to twice `piece`.
void Emitter::CopyBytes(llvm::Value* from, llvm::Value* to, llvm::Value* begin, llvm::Value* end,
                        int piece, int least) {
  const auto move = [&](llvm::Value* offset) {
    builder_.CreateMemCpyInline(builder_.CreatePtrAdd(to, offset), {},
                                builder_.CreatePtrAdd(from, offset), {}, builder_.getInt64(piece));
  };
  const auto move_both_ends = [&] {
    move(begin);
    move(builder_.CreateSub(end, builder_.getInt64(piece)));
  };
  if (piece <= least) return move_both_ends();
  Branch(builder_.CreateICmpUGE(builder_.CreateSub(end, begin), builder_.getInt64(piece)),
         move_both_ends, [&] { CopyBytes(from, to, begin, end, piece / 2, least); });
}

llvm::Value* Emitter::WholeAccess(const ir::Instruction& access, llvm::Value* address) {
  if (address->getType()->isVectorTy()) {
    return MaskedAccess(access, address,
                        llvm::Constant::getAllOnesValue(TypeOf({kBool, access.type.lanes})));
  }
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
  if (access.hint == ir::Hint::kStreaming && access.alignment >= std::min(BytesOf(access), 16)) {
    llvm::Metadata* one = llvm::ConstantAsMetadata::get(builder_.getInt32(1));
    store->setMetadata(llvm::LLVMContext::MD_nontemporal,
                       llvm::MDNode::get(module_.getContext(), one));
  }
  return nullptr;
}

llvm::Value* Emitter::Opaque(llvm::Value* mask, DType dtype) {
  const auto hide = [&](llvm::Value* value, const char* constraints) {
    auto* type = llvm::FunctionType::get(value->getType(), {value->getType()}, false);
    llvm::CallInst* hidden = builder_.CreateCall(
        llvm::InlineAsm::get(type, "", constraints, /*hasSideEffects=*/false), {value});
    hidden->setDoesNotAccessMemory();
    hidden->setDoesNotThrow();
    return hidden;
  };
  const int lanes = llvm::cast<llvm::FixedVectorType>(mask->getType())->getNumElements();
  // Staying in a mask register costs nothing. But LLVM leaves junk above a shorter mask there, and
  // a masked move of bytes reads 16 bits of it.
  if (target_.cpu().has_masks) {
    std::vector<int> own(lanes);
    std::iota(own.begin(), own.end(), 0);
    std::vector<int> padded = own;
    padded.resize(std::max(lanes, 16), lanes);
    llvm::Value* zeros = llvm::Constant::getNullValue(mask->getType());
    return builder_.CreateShuffleVector(
        hide(builder_.CreateShuffleVector(mask, zeros, padded), "=k,0"), own);
  }
  // AVX2 takes a mask as the signs of one register's lanes.
  if (const int lane_bits = std::clamp(lanes * BitsOf(dtype), 128, 256) / lanes; lane_bits >= 8) {
    llvm::Type* signs = llvm::FixedVectorType::get(builder_.getIntNTy(lane_bits), lanes);
    return builder_.CreateIsNeg(hide(builder_.CreateSExt(mask, signs), "=x,0"));
  }
  llvm::Value* bits = MaskBits(mask);
  llvm::Value* word = hide(builder_.CreateZExt(bits, builder_.getInt64Ty()), "=r,0");
  return builder_.CreateBitCast(builder_.CreateTrunc(word, bits->getType()), mask->getType());
}

llvm::Value* Emitter::MaskedAccess(const ir::Instruction& access, llvm::Value* address,
                                   llvm::Value* mask) {
  const bool scattered = address->getType()->isVectorTy();
  if (target_.is_arm() && !scattered) return PredicatedAccess(access, address, mask);
  const llvm::Align alignment = AlignmentOf(access);
  const DType dtype = access.type.dtype;
  if (IsLoad(access)) {
    llvm::Type* type = TypeOf(access.type);
    llvm::Value* zero = llvm::Constant::getNullValue(type);
    // LLVM 22.1 folds a load into an instruction that has the same mask, and may then unfold it
    // with none, which reads past the end. On AVX2, it may load all of a register whose lanes it
    // knows to be off.
    if (!scattered) mask = Opaque(mask, dtype);
    return scattered ? builder_.CreateMaskedGather(type, address, alignment, mask, zero)
                     : builder_.CreateMaskedLoad(type, address, alignment, mask, zero);
  }
  if (scattered) {
    builder_.CreateMaskedScatter(Operand(access, 1), address, alignment, mask);
  } else {
    // LLVM 22.1 turns a truncation stored under a constant one-lane mask into a store of the wide
    // element, which overruns. So it must not see the mask's value.
    if (IsInteger(dtype) || IsNarrow(dtype) || !target_.cpu().has_masks) mask = Opaque(mask, dtype);
    builder_.CreateMaskedStore(Operand(access, 1), address, alignment, mask);
  }
  return nullptr;
}

// LLVM uses SVE only for vectors of exactly one register, and would branch on each lane of others.
llvm::Value* Emitter::PredicatedAccess(const ir::Instruction& access, llvm::Value* address,
                                       llvm::Value* mask) {
  const auto [dtype, lanes] = access.type;
  const int width = target_.vector_bytes() / SizeOf(dtype);
  const auto register_of = [&](llvm::Value* vector, int first) {
    std::vector<int> picks(width);
    for (int i = 0; i < width; ++i) picks[i] = std::min(first + i, lanes);
    return builder_.CreateShuffleVector(vector, llvm::Constant::getNullValue(vector->getType()),
                                        picks);
  };
  const llvm::Align alignment(SizeOf(dtype));
  llvm::Type* type = TypeOf({dtype, width});
  std::vector<llvm::Value*> loaded;
  for (int first = 0; first < lanes; first += width) {
    llvm::Value* start = builder_.CreateConstGEP1_64(type->getScalarType(), address, first);
    llvm::Value* predicate = register_of(mask, first);
    if (IsLoad(access)) {
      loaded.push_back(builder_.CreateMaskedLoad(type, start, alignment, predicate,
                                                 llvm::Constant::getNullValue(type)));
    } else {
      builder_.CreateMaskedStore(register_of(Operand(access, 1), first), start, alignment,
                                 predicate);
    }
  }
  return loaded.empty() ? nullptr : Resize(Join(loaded), 0, lanes);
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
