#include "kiln/codegen/host/emit_llvm.h"

#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/IntrinsicsX86.h>

#include <algorithm>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/codegen/host/emitter.h"

namespace kiln::host {
namespace {

using enum ir::Opcode;

constexpr int kWidestVectorBytes = 512;
// LLVM's scheduler and register allocator take time that is quadratic in a block's length.
constexpr int kLongestBlock = 300;

llvm::MDNode* UnrollMetadata(llvm::LLVMContext& context, uint64_t count) {
  llvm::Constant* times = llvm::ConstantInt::get(llvm::Type::getInt32Ty(context), count);
  llvm::MDNode* request =
      llvm::MDNode::get(context, {llvm::MDString::get(context, "llvm.loop.unroll.count"),
                                  llvm::ConstantAsMetadata::get(times)});
  llvm::MDNode* loop = llvm::MDNode::getDistinct(context, {nullptr, request});
  loop->replaceOperandWith(0, loop);
  return loop;
}

llvm::CmpInst::Predicate LessThan(DType dtype) {
  return IsSigned(dtype) ? llvm::CmpInst::ICMP_SLT : llvm::CmpInst::ICMP_ULT;
}

}  // namespace

Emitter::Emitter(const ir::Kernel& kernel, const Target& target, llvm::Module& module)
    : kernel_(kernel),
      target_(target),
      module_(module),
      builder_(module.getContext()),
      prologue_(module.getContext()),
      bases_(kernel.memories.size()) {}

void Emitter::Run() {
  llvm::Type* pointer = builder_.getPtrTy();
  llvm::Type* word = builder_.getInt64Ty();
  auto* type = llvm::FunctionType::get(builder_.getVoidTy(), {pointer, word, word, pointer}, false);
  function_ = llvm::Function::Create(type, llvm::Function::ExternalLinkage, kEntrySymbol, module_);
  function_->setDoesNotThrow();
  function_->addDereferenceableParamAttr(0, sizeof(uint64_t) * kernel_.argument_count);
  function_->addFnAttr("no-builtins");
  function_->addFnAttr("probe-stack", "inline-asm");
  TuneForCpu();

  builder_.SetInsertPoint(NewBlock());
  llvm::BasicBlock* body = NewBlock();
  prologue_.SetInsertPoint(builder_.CreateBr(body));
  builder_.SetInsertPoint(body);
  values_.reserve(kernel_.code.size());
  for (const ir::Instruction& instruction : kernel_.code) {
    if (instruction.opcode != kConstant && ++block_length_ > kLongestBlock) CutBlock();
    values_.push_back(Emit(instruction));
  }
  builder_.CreateRetVoid();
}

void Emitter::TuneForCpu() {
  llvm::LLVMContext& context = module_.getContext();
  if (!target_.is_arm()) {
    function_->addFnAttr("prefer-vector-width", "512");
    function_->addFnAttr("min-legal-vector-width", "512");
    // LLVM would not align the stack for spills alone, and most would then straddle cache lines.
    function_->addFnAttr(
        llvm::Attribute::getWithStackAlignment(context, llvm::Align(target_.vector_bytes())));
  } else if (target_.cpu().masks_every_access()) {
    // Naming the core itself would also allow features that others with SVE2 lack.
    function_->addFnAttr("target-features", "+sve2,+bf16,+lse");
    function_->addFnAttr("tune-cpu", "neoverse-v2");
    function_->addFnAttr(llvm::Attribute::getWithVScaleRangeArgs(context, 1, 1));
  } else {
    function_->addFnAttr("tune-cpu", "neoverse-n1");
  }
}

llvm::Value* Emitter::Emit(const ir::Instruction& instruction) {
  const auto operand = [&](size_t i) { return Operand(instruction, i); };
  const ir::Type type = instruction.type;
  switch (instruction.opcode) {
    case kConstant:
      return Constant(instruction);
    case kArgument:
      return Argument(instruction.immediate, TypeOf(type));
    case kLaneIndex:
      return LaneIndex(type);
    case kFirstTask:
      return function_->getArg(1);
    case kLastTask:
      return function_->getArg(2);
    case kSelect:
      return builder_.CreateSelect(operand(0), operand(1), operand(2));
    case kConvert:
    case kConvertInRange:
      return Convert(operand(0), OperandType(instruction, 0), type);
    case kBitcast:
      return builder_.CreateBitCast(operand(0), TypeOf(type));
    case kCall:
      if (instruction.text.starts_with("x86.")) return CallAvx512(instruction);
      if (instruction.text.starts_with("llvm.")) return CallIntrinsic(instruction);
      return CallLibrary(instruction);
    case kSplat:
      return builder_.CreateVectorSplat(type.lanes, operand(0));
    case kShuffle:
      return Shuffle(instruction);
    case kAnyLane:
      return builder_.CreateIsNotNull(MaskBits(operand(0)));
    case kLoad:
    case kStore:
      return Access(instruction);
    case kPrefetch:
      return builder_.CreateIntrinsic(
          builder_.getVoidTy(), llvm::Intrinsic::prefetch,
          {Address(instruction), /*write=*/builder_.getInt32(0),
           /*locality=*/builder_.getInt32(instruction.hint == ir::Hint::kStreaming ? 3 : 2),
           /*data=*/builder_.getInt32(1)});
    case kAtomicAdd:
      return builder_.CreateAtomicRMW(llvm::AtomicRMWInst::Add, Address(instruction), operand(1),
                                      llvm::Align(SizeOf(type.dtype)),
                                      llvm::AtomicOrdering::AcquireRelease);
    case kAddress:
      return builder_.CreatePtrToInt(Address(instruction), TypeOf(type));
    case kVariable:
      return builder_.CreateStore(operand(0), StackSlot(TypeOf(type)))->getPointerOperand();
    case kRead:
      return builder_.CreateLoad(TypeOf(type), operand(0));
    case kWrite:
      return builder_.CreateStore(operand(1), operand(0));
    case kFor:
    case kLoop:
      return BeginLoop(instruction);
    case kBreakIf:
      BreakIf(operand(0));
      return nullptr;
    case kIf:
      BeginIf(instruction);
      return nullptr;
    case kElse:
      BeginElse();
      return nullptr;
    case kEnd:
      EndRegion();
      return nullptr;
    case kFence:
      if (target_.is_arm()) return builder_.CreateFence(llvm::AtomicOrdering::Release);
      return builder_.CreateIntrinsic(llvm::Intrinsic::x86_sse_sfence, {});
    default:
      return IsFloat(OperandType(instruction, 0).dtype) ? FloatArithmetic(instruction)
                                                        : IntegerArithmetic(instruction);
  }
}

llvm::Type* Emitter::TypeOf(ir::Type type) {
  llvm::Type* element = builder_.getIntNTy(type.dtype == kBool ? 1 : BitsOf(type.dtype));
  if (type.dtype == kF32) element = builder_.getFloatTy();
  if (type.dtype == kF64) element = builder_.getDoubleTy();
  return type.lanes == 1 ? element : llvm::FixedVectorType::get(element, type.lanes);
}

llvm::Value* Emitter::Operand(const ir::Instruction& instruction, size_t i) const {
  return values_[instruction.operands[i]];
}

ir::Type Emitter::OperandType(const ir::Instruction& instruction, size_t i) const {
  return kernel_.code[instruction.operands[i]].type;
}

llvm::Value* Emitter::Constant(const ir::Instruction& constant) {
  llvm::Type* element = TypeOf({constant.type.dtype});
  llvm::Value* bits = builder_.getIntN(element->getScalarSizeInBits(), constant.immediate);
  auto* scalar = llvm::cast<llvm::Constant>(builder_.CreateBitCast(bits, element));
  if (constant.type.lanes == 1) return scalar;
  return llvm::ConstantVector::getSplat(llvm::ElementCount::getFixed(constant.type.lanes), scalar);
}

llvm::Value* Emitter::LaneIndex(ir::Type type) {
  const ir::Type integers{kI32, type.lanes};
  return Convert(builder_.CreateStepVector(TypeOf(integers)), integers, type);
}

llvm::Value* Emitter::Argument(uint64_t index, llvm::Type* type) {
  llvm::Value* word =
      prologue_.CreateConstInBoundsGEP1_64(builder_.getInt64Ty(), function_->getArg(0), index);
  llvm::LoadInst* load = prologue_.CreateLoad(type, word);
  load->setMetadata(llvm::LLVMContext::MD_invariant_load,
                    llvm::MDNode::get(module_.getContext(), {}));
  return load;
}

llvm::AllocaInst* Emitter::StackSlot(llvm::Type* type) { return prologue_.CreateAlloca(type); }

llvm::BasicBlock* Emitter::NewBlock() {
  return llvm::BasicBlock::Create(module_.getContext(), "", function_);
}

// Blocks are kept in the order in which they are filled.
void Emitter::ContinueAt(llvm::BasicBlock* block) {
  block->moveAfter(builder_.GetInsertBlock());
  builder_.SetInsertPoint(block);
  block_length_ = 0;
}

// An empty `asm goto` costs nothing when run, and no pass merges the blocks around it.
void Emitter::CutBlock() {
  auto* type = llvm::FunctionType::get(builder_.getVoidTy(), false);
  llvm::BasicBlock* next = NewBlock();
  builder_.CreateCallBr(type, llvm::InlineAsm::get(type, "", "", /*hasSideEffects=*/true), next,
                        {});
  ContinueAt(next);
}

// Loops test at the bottom, which is the form that LLVM would otherwise need a pass to reach.
llvm::Value* Emitter::BeginLoop(const ir::Instruction& loop) {
  llvm::BasicBlock* before = builder_.GetInsertBlock();
  Region region{.opener = &loop, .exit = NewBlock(), .head = NewBlock()};
  if (loop.opcode == kLoop) {
    builder_.CreateBr(region.head);
    ContinueAt(region.head);
  } else {
    llvm::Value* begin = Operand(loop, 0);
    llvm::Value* runs = builder_.CreateICmp(LessThan(loop.type.dtype), begin, Operand(loop, 1));
    builder_.CreateCondBr(runs, region.head, region.exit);
    ContinueAt(region.head);
    region.counter = builder_.CreatePHI(begin->getType(), 2);
    region.counter->addIncoming(begin, before);
  }
  regions_.push_back(region);
  return region.counter;
}

void Emitter::BreakIf(llvm::Value* condition) {
  const auto loop = std::find_if(regions_.rbegin(), regions_.rend(),
                                 [](const Region& region) { return region.head != nullptr; });
  llvm::BasicBlock* next = NewBlock();
  builder_.CreateCondBr(condition, loop->exit, next);
  ContinueAt(next);
}

void Emitter::BeginIf(const ir::Instruction& branch) {
  llvm::BasicBlock* then = NewBlock();
  regions_.push_back({.opener = &branch, .exit = NewBlock()});
  builder_.CreateCondBr(Operand(branch, 0), then, regions_.back().exit);
  ContinueAt(then);
}

void Emitter::BeginElse() {
  llvm::BasicBlock* otherwise = std::exchange(regions_.back().exit, NewBlock());
  builder_.CreateBr(regions_.back().exit);
  ContinueAt(otherwise);
}

void Emitter::EndRegion() {
  const Region region = regions_.back();
  regions_.pop_back();
  if (region.counter == nullptr) {
    builder_.CreateBr(region.head != nullptr ? region.head : region.exit);
  } else {
    const ir::Instruction& loop = *region.opener;
    const bool is_signed = IsSigned(loop.type.dtype);
    llvm::Value* next = builder_.CreateAdd(region.counter, Operand(loop, 2), "",
                                           /*HasNUW=*/!is_signed, /*HasNSW=*/is_signed);
    region.counter->addIncoming(next, builder_.GetInsertBlock());
    llvm::Value* again = builder_.CreateICmp(LessThan(loop.type.dtype), next, Operand(loop, 1));
    llvm::Instruction* latch = builder_.CreateCondBr(again, region.head, region.exit);
    if (loop.immediate > 1) {
      latch->setMetadata(llvm::LLVMContext::MD_loop,
                         UnrollMetadata(module_.getContext(), loop.immediate));
    }
  }
  ContinueAt(region.exit);
}

void Emitter::Branch(llvm::Value* condition, llvm::function_ref<void()> then,
                     llvm::function_ref<void()> otherwise) {
  llvm::BasicBlock* after = NewBlock();
  llvm::BasicBlock* taken = NewBlock();
  llvm::BasicBlock* skipped = otherwise ? NewBlock() : after;
  builder_.CreateCondBr(condition, taken, skipped);
  ContinueAt(taken);
  then();
  builder_.CreateBr(after);
  if (otherwise) {
    ContinueAt(skipped);
    otherwise();
    builder_.CreateBr(after);
  }
  ContinueAt(after);
}

void Emitter::ForEachLane(llvm::Value* bits, llvm::function_ref<void(llvm::Value*)> body) {
  bits = builder_.CreateZExt(bits, builder_.getInt64Ty());
  llvm::BasicBlock* before = builder_.GetInsertBlock();
  llvm::BasicBlock* head = NewBlock();
  llvm::BasicBlock* after = NewBlock();
  builder_.CreateCondBr(builder_.CreateIsNotNull(bits), head, after);
  ContinueAt(head);
  llvm::PHINode* left = builder_.CreatePHI(bits->getType(), 2);
  body(builder_.CreateBinaryIntrinsic(llvm::Intrinsic::cttz, left, builder_.getTrue()));
  llvm::Value* rest = builder_.CreateAnd(left, builder_.CreateSub(left, builder_.getInt64(1)));
  left->addIncoming(bits, before);
  left->addIncoming(rest, builder_.GetInsertBlock());
  builder_.CreateCondBr(builder_.CreateIsNotNull(rest), head, after);
  ContinueAt(after);
}

llvm::Value* Emitter::LaneBuffer(size_t index) {
  llvm::Value*& buffer = lane_buffers_.at(index);
  if (buffer == nullptr) {
    llvm::AllocaInst* slot =
        StackSlot(llvm::ArrayType::get(builder_.getInt8Ty(), kWidestVectorBytes));
    slot->setAlignment(llvm::Align(target_.vector_bytes()));
    buffer = slot;
  }
  return buffer;
}

std::unique_ptr<llvm::Module> EmitModule(const ir::Kernel& kernel, const Target& target,
                                         llvm::LLVMContext& context) {
  auto module = std::make_unique<llvm::Module>("kiln", context);
  module->setTargetTriple(llvm::Triple(TripleOf(target)));
  module->setDataLayout(module->getTargetTriple().computeDataLayout());
  Emitter(kernel, target, *module).Run();
  return module;
}

std::string EmitText(const ir::Kernel& kernel, const Target& target) {
  llvm::LLVMContext context;
  std::string text;
  llvm::raw_string_ostream(text) << *EmitModule(kernel, target, context);
  return text;
}

}  // namespace kiln::host
