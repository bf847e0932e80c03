#pragma once

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/Module.h>

#include <array>
#include <vector>

#include "kiln/base/target.h"
#include "kiln/codegen/ir/ir.h"

namespace kiln::host {

// Writes one kernel as an LLVM function. A narrow float is held as an integer of its size.
class Emitter {
 public:
  Emitter(const ir::Kernel& kernel, const Target& target, llvm::Module& module);
  void Run();

 private:
  struct Region {
    const ir::Instruction* opener;
    llvm::BasicBlock* exit;
    llvm::BasicBlock* head = nullptr;  // Of a loop.
    llvm::PHINode* counter = nullptr;
  };

  // emit_llvm.cc: values and control flow.
  void TuneForCpu();
  llvm::Value* Emit(const ir::Instruction& instruction);
  llvm::Type* TypeOf(ir::Type type);
  llvm::Value* Operand(const ir::Instruction& instruction, size_t i) const;
  ir::Type OperandType(const ir::Instruction& instruction, size_t i) const;
  llvm::Value* Constant(const ir::Instruction& constant);
  llvm::Value* LaneIndex(ir::Type type);
  llvm::Value* Argument(uint64_t index, llvm::Type* type);
  llvm::AllocaInst* StackSlot(llvm::Type* type);
  llvm::BasicBlock* NewBlock();
  void ContinueAt(llvm::BasicBlock* block);
  void CutBlock();
  llvm::Value* BeginLoop(const ir::Instruction& loop);
  void BreakIf(llvm::Value* condition);
  void BeginIf(const ir::Instruction& branch);
  void BeginElse();
  void EndRegion();
  void Branch(llvm::Value* condition, llvm::function_ref<void()> then,
              llvm::function_ref<void()> otherwise = nullptr);
  // A loop over the lanes whose bits are set in an integer.
  void ForEachLane(llvm::Value* bits, llvm::function_ref<void(llvm::Value*)> body);
  // Stack space for any vector, reused by every instruction that works lane by lane.
  llvm::Value* LaneBuffer(size_t index);

  // emit_arithmetic.cc
  llvm::Value* FloatArithmetic(const ir::Instruction& instruction);
  llvm::Value* IntegerArithmetic(const ir::Instruction& instruction);
  llvm::Value* Convert(llvm::Value* value, ir::Type from, ir::Type to);
  llvm::Value* Shuffle(const ir::Instruction& shuffle);
  // `count` lanes from `first`. A scalar counts as one lane, and lanes past the end repeat it.
  llvm::Value* Resize(llvm::Value* value, int first, int count);
  llvm::Value* Join(llvm::ArrayRef<llvm::Value*> parts);
  llvm::Value* MaskBits(llvm::Value* mask);
  llvm::Value* Opaque(llvm::Value* mask, DType dtype);
  llvm::Value* CallAvx512(const ir::Instruction& call);
  llvm::Value* CallIntrinsic(const ir::Instruction& call);
  llvm::Value* CallLibrary(const ir::Instruction& call);

  // emit_memory.cc. An access gives the loaded value, or null for a store.
  llvm::Value* Base(int memory);
  llvm::Value* Address(const ir::Instruction& access);
  llvm::Value* Access(const ir::Instruction& access);
  llvm::Value* WholeAccess(const ir::Instruction& access, llvm::Value* address);
  llvm::Value* MaskedAccess(const ir::Instruction& access, llvm::Value* address, llvm::Value* mask);
  llvm::Value* PredicatedAccess(const ir::Instruction& access, llvm::Value* address,
                                llvm::Value* mask);
  llvm::Value* AccessLaneByLane(const ir::Instruction& access, llvm::Value* address,
                                llvm::Value* mask);
  llvm::Value* AllOn(llvm::Value* mask);
  llvm::Value* IsSafeToLoadWhole(const ir::Instruction& load, llvm::Value* address,
                                 llvm::Value* mask);
  void StoreKnownLanes(const ir::Instruction& store, llvm::Value* address, llvm::Constant* mask);
  void StoreSomeLanes(const ir::Instruction& store, llvm::Value* address, llvm::Value* mask);
  void CopyBytes(llvm::Value* from, llvm::Value* to, llvm::Value* begin, llvm::Value* end,
                 int piece, int least);

  const ir::Kernel& kernel_;
  Target target_;
  llvm::Module& module_;
  llvm::IRBuilder<> builder_;
  llvm::IRBuilder<> prologue_;  // Inserts at the end of the entry block.
  llvm::Function* function_ = nullptr;
  std::vector<llvm::Value*> values_;
  std::vector<llvm::Value*> bases_;
  std::vector<Region> regions_;
  std::array<llvm::Value*, 3> lane_buffers_{};
  int block_length_ = 0;
};

}  // namespace kiln::host
