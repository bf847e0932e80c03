#include "kiln/codegen/cuda/emit_cuda.h"

#include <algorithm>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/codegen/cuda/arithmetic.h"
#include "kiln/codegen/cuda/assertion.h"
#include "kiln/codegen/cuda/matrices.h"
#include "kiln/codegen/cuda/memory.h"
#include "kiln/codegen/cuda/resources.h"
#include "kiln/codegen/ir/rules.h"
#include "kiln/runtime/artifact.h"

namespace kiln::cuda {
namespace {

using enum ir::Opcode;

constexpr std::string_view kPrelude =
    "using u32 = unsigned;\n"
    "using u64 = unsigned long long;\n"
    "using i64 = long long;\n"
    "struct alignas(64) TensorMap { u64 words[16]; };\n"
    "template <int sets, int count> struct ArgumentSets { u64 words[sets][count]; };\n";

// Held stores keep their values in registers.
constexpr int kMaxHeldBytes = 128;

bool NeedsExactArchitecture(const ir::Instruction& instruction) {
  return instruction.opcode == kMultiplyTiles || instruction.text.starts_with("setmaxnreg.");
}

std::set<std::string> ColdFunctions(const ir::Kernel& kernel) {
  constexpr std::string_view kPrefix = "cold_";
  std::set<std::string> definitions;
  for (const ir::Instruction& call : kernel.code) {
    if (call.opcode != kCall || !call.text.starts_with(kPrefix)) continue;
    const std::string_view type = CType(call.type.dtype);
    Expressions names;
    Expressions parameters;
    for (size_t i = 0; i < call.operands.size(); ++i) {
      names.push_back(Format("x{}", i));
      parameters.push_back(Format("{} x{}", type, i));
    }
    definitions.insert(Format("static __device__ __noinline__ {} {}({}) {{ return {}({}); }}\n",
                              type, call.text, Join(parameters), call.text.substr(kPrefix.size()),
                              Join(names)));
  }
  return definitions;
}

// Whether global accesses may not be moved across the instruction.
bool OrdersMemory(const ir::Instruction& instruction) {
  if (instruction.opcode == kWarpShuffle) return false;
  return instruction.opcode >= kFor || instruction.opcode == kAtomicAdd ||
         instruction.hint == ir::Hint::kVolatile;
}

class Emitter {
 public:
  Emitter(const ir::Kernel& kernel, const Target& target, const std::vector<bool>& overlapping)
      : kernel_(kernel),
        target_(target),
        is_exact_(std::ranges::any_of(kernel.code, NeedsExactArchitecture)),
        helpers_(ColdFunctions(kernel)),
        values_(kernel.code.size()),
        memory_(writer_, kernel, overlapping, values_) {}

  Source Run(std::string name) {
    writer_.Line(Format("__builtin_assume(threadIdx.x < {});", kernel_.block.threads));
    writer_.Line("__builtin_assume((int)blockIdx.x >= 0);");
    if (kernel_.argument_sets > 1) PickArguments();
    const uint32_t shared_bytes = memory_.Declare(name);
    if (StartsEarly(target_)) AwaitEarlierKernels();
    const std::vector<bool> load_follows = FindLaterLoads();
    for (size_t id = 0; id < kernel_.code.size(); ++id) {
      const ir::Instruction& instruction = kernel_.code[id];
      if (!load_follows[id] || OrdersMemory(instruction) || ReadsHeldStore(instruction)) Release();
      if (load_follows[id] && instruction.opcode == kStore && IsOrdinaryGlobal(instruction)) {
        Hold(instruction);
      } else {
        values_[id] = Emit(instruction);
      }
    }
    Release();
    std::string text = Format("{} {{\n{}}}\n", Signature(name), writer_.text());
    return {std::move(name), std::move(text), std::move(helpers_), shared_bytes, is_exact_};
  }

 private:
  const Registers& Operand(const ir::Instruction& instruction, size_t i) const {
    return values_[instruction.operands[i]];
  }

  void PickArguments() {
    writer_.Line(Format("const u32 set = blockIdx.x / {0}, block = blockIdx.x % {0};",
                        kernel_.blocks_per_set));
    for (int i = 0; i < kernel_.argument_count; ++i) {
      writer_.Line(Format("const u64 a{0} = sets.words[set][{0}];", i));
    }
  }

  // The kernel may start while the stream's last one still runs, so it waits before it touches
  // memory. It lets the next one start at once only if it has no loop, and so ends soon: that one's
  // blocks take room while they wait, and a profiler counts the time as theirs.
  void AwaitEarlierKernels() {
    const bool has_loop = std::ranges::any_of(kernel_.code, [](const ir::Instruction& x) {
      return x.opcode == kFor || x.opcode == kLoop;
    });
    writer_.Effect(has_loop ? "griddepcontrol.wait;"
                            : "griddepcontrol.wait; griddepcontrol.launch_dependents;",
                   {}, {}, /*touches_any_memory=*/true);
  }

  std::string Signature(const std::string& name) const {
    const ir::BlockShape& block = kernel_.block;
    KILN_CHECK(block.threads > 0);
    std::string attributes = Format("__launch_bounds__({}", block.threads);
    if (block.blocks_per_multiprocessor > 0) {
      attributes += Format(", {}", block.blocks_per_multiprocessor);
    }
    attributes += ")";
    if (block.cluster > 1) attributes += Format(" __cluster_dims__({}, 1, 1)", block.cluster);
    Expressions parameters;
    for (int i = 0; i < kernel_.argument_count; ++i) parameters.push_back(Format("u64 a{}", i));
    if (kernel_.argument_sets > 1) {
      parameters = {Format("const __grid_constant__ ArgumentSets<{}, {}> sets",
                           kernel_.argument_sets, kernel_.argument_count)};
    }
    for (int64_t i = 0; i < TensorMapCount(kernel_); ++i) {
      parameters.push_back(Format("const __grid_constant__ TensorMap t{}", i));
    }
    return Format("extern \"C\" __global__ void {} {}({})", attributes, name, Join(parameters));
  }

  // An input that may be an output's buffer is never read after it is written, but ptxas cannot
  // know that, and would wait for each store's value before the next load. So stores are held back
  // until the loads that follow them in straight-line code have been issued.
  bool IsOrdinaryGlobal(const ir::Instruction& access) const {
    return kernel_.memories[access.memory].space == ir::Space::kGlobal &&
           access.hint != ir::Hint::kVolatile && !memory_.IsReadOnly(access.memory);
  }

  std::vector<bool> FindLaterLoads() const {
    std::vector<bool> follows(kernel_.code.size() + 1);
    for (size_t id = kernel_.code.size(); id-- > 0;) {
      const ir::Instruction& instruction = kernel_.code[id];
      const bool loads = instruction.opcode == kLoad && IsOrdinaryGlobal(instruction);
      follows[id] = !OrdersMemory(instruction) && (loads || follows[id + 1]);
    }
    return follows;
  }

  bool ReadsHeldStore(const ir::Instruction& instruction) const {
    return instruction.opcode == kLoad &&
           std::ranges::count(held_arguments_, kernel_.memories[instruction.memory].argument) > 0;
  }

  void Hold(const ir::Instruction& store) {
    const int bytes = std::max(SizeOf(store.type.dtype) * store.type.lanes, 4);
    if (held_bytes_ + bytes > kMaxHeldBytes) Release();
    writer_.BeginHolding();
    memory_.Emit(store);
    writer_.EndHolding();
    held_bytes_ += bytes;
    held_arguments_.push_back(kernel_.memories[store.memory].argument);
  }

  void Release() {
    writer_.Release();
    held_bytes_ = 0;
    held_arguments_.clear();
  }

  Registers Emit(const ir::Instruction& instruction) {
    if (ir::IsLeaf(instruction.opcode)) return EmitLeaf(instruction);
    if (ir::IsPure(instruction.opcode))
      return EmitArithmetic(writer_, target_, instruction, values_);
    if (instruction.memory >= 0) return memory_.Emit(instruction);
    switch (instruction.opcode) {
      case kVariable:
        return writer_.Declare(AsVariable(Operand(instruction, 0)));
      case kRead:
        return writer_.Declare(Operand(instruction, 0));
      case kFor:
        return BeginFor(instruction);
      case kWarpShuffle:
        return WarpShuffle(instruction);
      default:
        EmitStatement(instruction);
        return {};
    }
  }

  Registers EmitLeaf(const ir::Instruction& leaf) {
    const auto [dtype, lanes] = leaf.type;
    switch (leaf.opcode) {
      case kConstant:
        return {leaf.type, Expressions(lanes, Literal(dtype, ir::IntegerOf(leaf)))};
      case kArgument: {
        const Registers word{{kU64}, {Format("a{}", leaf.immediate)}};
        if (dtype == kI64 || dtype == kU64) return {leaf.type, word.parts};
        Expressions words = word.Words();
        words.resize(SizeOf(dtype) == 8 ? 2 : 1);
        return writer_.Declare(Registers::FromWords(leaf.type, words));
      }
      case kTensorMap:
        return {leaf.type, {Format("(u64)&t{}", leaf.immediate)}};
      case kLaneIndex: {
        Registers indices{leaf.type};
        for (int64_t i = 0; i < lanes; ++i) {
          indices.parts.push_back(Literal(dtype, ir::ConstantBits(dtype, i)));
        }
        return indices;
      }
      default:
        if (leaf.opcode == kThread) return {leaf.type, {"threadIdx.x"}};
        return {leaf.type, {kernel_.argument_sets > 1 ? "block" : "blockIdx.x"}};
    }
  }

  void EmitStatement(const ir::Instruction& statement) {
    switch (statement.opcode) {
      case kWrite:
        return Assign(Operand(statement, 0), AsVariable(Operand(statement, 1)));
      case kLoop:
        writer_.Line("#pragma unroll 1");
        return writer_.Open("for (;;)");
      case kBreakIf:
        return writer_.Line(Format("if ({}) break;", Operand(statement, 0).Lane(0)));
      case kIf:
        return writer_.Open(Format("if ({})", Operand(statement, 0).Lane(0)));
      case kElse:
        return writer_.Else();
      case kEnd:
        return writer_.Close();
      case kBarrier:
        return writer_.Line("__syncthreads();");
      case kFence:
        return writer_.Effect("fence.acq_rel.gpu;", {}, {}, /*touches_any_memory=*/true);
      default:
        return statement.text == kAssert ? Assert(statement) : Assembly(statement);
    }
  }

  // A variable keeps narrow floats packed, since nothing computes on them.
  static Registers AsVariable(const Registers& value) {
    if (IsNarrow(value.type.dtype)) return Registers::FromWords(value.type, value.Words());
    return {value.type, value.Lanes()};
  }

  void Assign(const Registers& variable, const Registers& value) {
    Expressions assignments;
    for (size_t i = 0; i < value.parts.size(); ++i) {
      assignments.push_back(Format("{} = {};", variable.parts[i], value.parts[i]));
    }
    writer_.Line(Join(assignments, " "));
  }

  // The counter has its true signedness, which lets NVRTC count the trips.
  Registers BeginFor(const ir::Instruction& loop) {
    const DType dtype = loop.type.dtype;
    const auto bound = [&](size_t i) { return AsNumber(dtype, Operand(loop, i).Lane(0)); };
    const std::string counter = Format("i{}_", &loop - kernel_.code.data());
    writer_.Line(Format("#pragma unroll {}", loop.immediate));
    writer_.Open(Format("for (auto {0} = {1}; {0} < {2}; {0} += {3})", counter, bound(0), bound(1),
                        bound(2)));
    return {loop.type, {Format("({}){}", CType(dtype), counter)}};
  }

  Registers WarpShuffle(const ir::Instruction& shuffle) {
    const Expressions words = Operand(shuffle, 0).Words();
    const Expressions moved = writer_.Declare(kU32, Expressions(words.size()));
    for (size_t i = 0; i < words.size(); ++i) {
      writer_.Effect(
          "shfl.sync.idx.b32 %0, %1, %2, 31, -1;", {PtxOperand("=", kU32, moved[i])},
          {PtxOperand("", kU32, words[i]), PtxOperand("", kU32, Operand(shuffle, 1).Lane(0))});
    }
    return writer_.Declare(Registers::FromWords(shuffle.type, moved));
  }

  void Assert(const ir::Instruction& assertion) {
    if (is_exact_) {
      // Any call makes ptxas serialize wgmma and ignore setmaxnreg. The runtime prints the message.
      return writer_.Effect("fence.acq_rel.sys; trap;", {}, {}, /*touches_any_memory=*/true);
    }
    helpers_.emplace(kAssertFunction);
    writer_.Line(Format("fail_assertion({}, {});", Operand(assertion, 0).Lane(0),
                        Operand(assertion, 1).Lane(0)));
  }

  void Assembly(const ir::Instruction& assembly) {
    Expressions outputs;
    Expressions inputs;
    for (size_t i = 0; i < assembly.operands.size(); ++i) {
      const DType dtype = Operand(assembly, i).type.dtype;
      const bool is_updated = i < assembly.immediate;
      KILN_CHECK(!is_updated || SizeOf(dtype) >= 4);
      for (const std::string& lane : Operand(assembly, i).Lanes()) {
        (is_updated ? outputs : inputs)
            .push_back(SizeOf(dtype) == 2 ? Format("\"h\"((unsigned short){})", lane)
                                          : PtxOperand(is_updated ? "+" : "", dtype, lane));
      }
    }
    writer_.Effect(PtxOf(assembly), outputs, inputs, /*touches_any_memory=*/true);
  }

  const ir::Kernel& kernel_;
  const Target& target_;
  bool is_exact_;
  std::set<std::string> helpers_;
  Writer writer_;
  std::vector<Registers> values_;
  MemoryEmitter memory_;
  std::vector<int> held_arguments_;
  int held_bytes_ = 0;
};

}  // namespace

Source Emit(const ir::Kernel& kernel, const Target& target, std::string name,
            const std::vector<bool>& overlapping) {
  if (const std::optional<std::string> excess = ExceededLimit(kernel, target)) {
    Fail(ErrorCode::kInternal, "a kernel for {} {}", target.ToString(), *excess);
  }
  return Emitter(kernel, target, overlapping).Run(std::move(name));
}

std::string ModuleText(std::span<const Source> sources) {
  std::string text(kPrelude);
  std::set<std::string> helpers;
  for (const Source& source : sources) helpers.insert(source.helpers.begin(), source.helpers.end());
  for (const std::string& helper : helpers) text += helper;
  for (const Source& source : sources) text += "\n" + source.text;
  return text;
}

std::string Architecture(std::span<const Source> sources, const Target& target) {
  const bool exact = std::ranges::any_of(sources, &Source::needs_exact_architecture);
  return Format("sm_{}{}", target.level, exact ? "a" : "");
}

}  // namespace kiln::cuda
