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
  Architecture architecture;
  int level;
  bool unrolls;
  auto operator<=>(const PipelineKind&) const = default;
};

void RegisterX86() {
  LLVMInitializeX86TargetInfo();
  LLVMInitializeX86Target();
  LLVMInitializeX86TargetMC();
  LLVMInitializeX86AsmPrinter();
}

void RegisterArm() {
  LLVMInitializeAArch64TargetInfo();
  LLVMInitializeAArch64Target();
  LLVMInitializeAArch64TargetMC();
  LLVMInitializeAArch64AsmPrinter();
}

std::unique_ptr<llvm::TargetMachine> MakeMachine(const Target& target) {
  // Both at once, since LLVM's registry may not change while another thread reads it.
  static std::once_flag registered;
  std::call_once(registered, [] {
    RegisterX86();
    RegisterArm();
  });
  const llvm::Triple triple(host::TripleOf(target));
  std::string problem;
  const llvm::Target* back_end = llvm::TargetRegistry::lookupTarget(triple, problem);
  KILN_CHECK(back_end != nullptr);
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
  // An Arm kernel names its own features.
  const std::string_view cpu = target.is_arm() ? "generic" : target.cpu().name;
  return std::unique_ptr<llvm::TargetMachine>(
      back_end->createTargetMachine(triple, cpu, "", options, llvm::Reloc::PIC_,
                                    llvm::CodeModel::Small, llvm::CodeGenOptLevel::Less));
}

// LLVM's passes from IR to an object. Setting them up takes longer than running them on a small
// kernel, so they are kept.
class Pipeline {
 public:
  explicit Pipeline(PipelineKind kind)
      : machine_(MakeMachine({Target::Kind::kHost, kind.level, kind.architecture})) {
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

  const PipelineKind kind{target.architecture, target.level,
                          std::ranges::any_of(kernel.code, AsksToUnroll)};
  std::unique_ptr<Pipeline> pipeline = pool->Take(kind);
  std::string object = pipeline->Run(*module);
  pool->Return(kind, std::move(pipeline));
  return object;
}

}  // namespace kiln
