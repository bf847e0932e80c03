#include "kiln/jit/host_object.h"

#include <llvm/Analysis/TargetLibraryInfo.h>
#include <llvm/Analysis/TargetTransformInfo.h>
#include <llvm/IR/LLVMContext.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/Transforms/InstCombine/InstCombine.h>
#include <llvm/Transforms/Scalar.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>

#include "kiln/base/error.h"
#include "kiln/codegen/host/emit_llvm.h"

namespace kiln {
namespace {

struct PipelineKind {
  int level;
  bool unrolls;
  auto operator<=>(const PipelineKind&) const = default;
};

std::unique_ptr<llvm::TargetMachine> MakeMachine(int level) {
  static std::once_flag initialized;
  std::call_once(initialized, [] {
    LLVMInitializeX86TargetInfo();
    LLVMInitializeX86Target();
    LLVMInitializeX86TargetMC();
    LLVMInitializeX86AsmPrinter();
  });
  const llvm::Triple triple(host::kTriple);
  std::string problem;
  const llvm::Target* x86 = llvm::TargetRegistry::lookupTarget(triple, problem);
  KILN_CHECK(x86 != nullptr);
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
  const std::string cpu = level == 1 ? "x86-64" : Format("x86-64-v{}", level);
  return std::unique_ptr<llvm::TargetMachine>(
      x86->createTargetMachine(triple, cpu, "", options, llvm::Reloc::PIC_, llvm::CodeModel::Small,
                               llvm::CodeGenOptLevel::Less));
}

// LLVM's passes from IR to an object. Setting them up takes longer than running them on a small
// kernel, so they are kept.
class Pipeline {
 public:
  explicit Pipeline(PipelineKind kind) : machine_(MakeMachine(kind.level)) {
    passes_.add(new llvm::TargetLibraryInfoWrapperPass(machine_->getTargetTriple()));
    passes_.add(llvm::createTargetTransformInfoWrapperPass(machine_->getTargetIRAnalysis()));
    passes_.add(llvm::createSROAPass());
    if (kind.unrolls) {
      passes_.add(llvm::createLoopUnrollPass(/*OptLevel=*/2, /*OnlyWhenForced=*/true));
      passes_.add(llvm::createSROAPass());
    }
    passes_.add(llvm::createEarlyCSEPass());
    passes_.add(llvm::createCFGSimplificationPass());
    passes_.add(llvm::createLICMPass());
    const bool failed =
        machine_->addPassesToEmitFile(passes_, stream_, nullptr, llvm::CodeGenFileType::ObjectFile);
    KILN_CHECK(!failed);
  }

  std::string Run(llvm::Module& module) {
    object_.clear();
    passes_.run(module);
    return {object_.begin(), object_.end()};
  }

 private:
  std::unique_ptr<llvm::TargetMachine> machine_;
  llvm::SmallVector<char, 0> object_;
  llvm::raw_svector_ostream stream_{object_};
  llvm::legacy::PassManager passes_;
};

// Holds the pipelines that no thread is using.
class PipelinePool {
 public:
  std::unique_ptr<Pipeline> Take(PipelineKind kind) {
    std::unique_lock lock(mutex_);
    if (auto idle = idle_.extract(kind)) return std::move(idle.mapped());
    lock.unlock();
    return std::make_unique<Pipeline>(kind);
  }

  void Return(PipelineKind kind, std::unique_ptr<Pipeline> pipeline) {
    const std::lock_guard lock(mutex_);
    idle_.emplace(kind, std::move(pipeline));
  }

 private:
  std::mutex mutex_;
  std::multimap<PipelineKind, std::unique_ptr<Pipeline>> idle_;
};

bool AsksToUnroll(const ir::Instruction& instruction) {
  return instruction.opcode == ir::Opcode::kFor && instruction.immediate > 1;
}

}  // namespace

std::string CompileHostObject(const ir::Kernel& kernel, const Target& target) {
  // Never destroyed: LLVM's own statics may be gone by then.
  static auto* const pool = new PipelinePool;
  llvm::LLVMContext context;
  context.setDiscardValueNames(true);
  const std::unique_ptr<llvm::Module> module = host::EmitModule(kernel, target, context);

  const PipelineKind kind{target.level, std::ranges::any_of(kernel.code, AsksToUnroll)};
  std::unique_ptr<Pipeline> pipeline = pool->Take(kind);
  std::string object = pipeline->Run(*module);
  pool->Return(kind, std::move(pipeline));
  return object;
}

}  // namespace kiln
