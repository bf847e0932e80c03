#include "kiln/codegen/ir/ir.h"

#include <array>
#include <bit>
#include <string_view>

#include "kiln/base/format.h"

namespace kiln::ir {
namespace {

// clang-format off
constexpr auto kOpcodeNames = std::to_array<std::string_view>({
    "constant", "argument", "lane_index", "first_task", "last_task", "tensor_map", "thread", "block",
    "add", "sub", "mul", "div", "rem", "min", "max", "mul_add", "neg", "abs", "sqrt",
    "floor", "ceil", "trunc", "round", "and", "or", "xor", "not", "shl", "shr",
    "popcount", "clz", "ctz", "eq", "ne", "lt", "le",
    "select", "convert", "convert_in_range", "bitcast", "call", "splat", "shuffle", "any_lane",
    "load", "store", "prefetch", "atomic_add", "address", "variable", "read", "write",
    "for", "loop", "break_if", "if", "else", "end", "barrier", "fence", "warp_shuffle",
    "load_matrices", "store_matrices", "multiply_fragments", "multiply_tiles", "await_tiles", "assembly",
});
// clang-format on
static_assert(kOpcodeNames.size() == static_cast<size_t>(Opcode::kAssembly) + 1);

std::string ToString(Type type) {
  const std::string name(NameOf(type.dtype));
  return type.lanes == 1 ? name : Format("{}x{}", name, type.lanes);
}

std::string ToString(const Memory& memory) {
  const std::string_view dtype = NameOf(memory.dtype);
  if (memory.space == Space::kGlobal) return Format("{} at argument {}", dtype, memory.argument);
  if (memory.space == Space::kThreadScratch) {
    return Format("{} in thread scratch at argument {}", dtype, memory.argument);
  }
  return Format("{} {}[{}]", memory.space == Space::kLocal ? "local" : "shared", dtype,
                memory.size);
}

std::string ToString(const Matrices::Side& side) {
  return Format("{}{}", NameOf(side.dtype), side.is_transposed ? " transposed" : "");
}

std::string ToString(Opcode opcode, const Matrices& matrices) {
  using enum Opcode;
  if (opcode == kAwaitTiles) return Format(" but {}", matrices.pending);
  if (opcode != kMultiplyFragments && opcode != kMultiplyTiles) {
    return matrices.left.is_transposed ? " transposed" : "";
  }
  return Format(" ({} by {}, {} deep{})", ToString(matrices.left), ToString(matrices.right),
                matrices.depth, matrices.replaces ? ", from 0" : "");
}

std::string OperandText(const Kernel& kernel, Id id) {
  const Instruction& operand = kernel.code[id];
  if (operand.opcode != Opcode::kConstant) return Format("%{}", id);
  const DType dtype = operand.type.dtype;
  if (dtype == kF64) return Format("{}", std::bit_cast<double>(operand.immediate));
  if (dtype == kF32) {
    return Format("{}", std::bit_cast<float>(static_cast<uint32_t>(operand.immediate)));
  }
  return IsSigned(dtype) ? Format("{}", IntegerOf(operand)) : Format("{:#x}", operand.immediate);
}

bool DefinesValue(Opcode opcode) {
  using enum Opcode;
  if (opcode == kStore || opcode == kPrefetch || opcode == kWrite) return false;
  return opcode <= kFor || opcode == kWarpShuffle;
}

std::string InstructionText(const Kernel& kernel, Id id) {
  const Instruction& instruction = kernel.code[id];
  std::string text;
  if (DefinesValue(instruction.opcode)) text = Format("%{}: {} = ", id, ToString(instruction.type));
  text += kOpcodeNames[static_cast<size_t>(instruction.opcode)];
  if (!instruction.text.empty()) text += Format(" \"{}\"", instruction.text);
  text += ToString(instruction.opcode, instruction.matrices);
  if (instruction.memory >= 0) text += Format(" m{}", instruction.memory);
  if (instruction.opcode == Opcode::kArgument) text += Format(" {}", instruction.immediate);
  for (const Id operand : instruction.operands) text += " " + OperandText(kernel, operand);
  if (!instruction.lanes.empty()) text += " lanes";
  for (const int lane : instruction.lanes) text += Format(" {}", lane);
  if (instruction.alignment > 0) text += Format(" align {}", instruction.alignment);
  if (instruction.hint == Hint::kStreaming) text += " streaming";
  if (instruction.hint == Hint::kVolatile) text += " volatile";
  if (instruction.opcode == Opcode::kFor && instruction.immediate > 1) {
    text += Format(" unroll {}", instruction.immediate);
  }
  return text;
}

}  // namespace

int64_t IntegerOf(const Instruction& constant) {
  const int unused = IsSigned(constant.type.dtype) ? 64 - BitsOf(constant.type.dtype) : 0;
  return static_cast<int64_t>(constant.immediate << unused) >> unused;
}

SplitOffset Split(const Kernel& kernel, Id offset) {
  const Instruction& sum = kernel.code[offset];
  if (sum.opcode != Opcode::kAdd || !IsSigned(sum.type.dtype)) return {offset};
  const Instruction& addend = kernel.code[sum.operands[1]];
  // Adding a positive number can wrap only to a negative offset, which addresses nothing.
  if (addend.opcode != Opcode::kConstant || IntegerOf(addend) < 0) return {offset};
  return {sum.operands[0], IntegerOf(addend)};
}

std::string ToString(const Kernel& kernel) {
  using enum Opcode;
  std::string text;
  if (kernel.block.threads > 0) {
    text = Format("threads {}, cluster {}\n", kernel.block.threads, kernel.block.cluster);
  }
  for (size_t i = 0; i < kernel.memories.size(); ++i) {
    text += Format("m{}: {}\n", i, ToString(kernel.memories[i]));
  }
  size_t depth = 0;
  for (Id id = 0; id < std::ssize(kernel.code); ++id) {
    const Opcode opcode = kernel.code[id].opcode;
    if (opcode == kConstant) continue;  // Shown where it is used.
    if (opcode == kElse || opcode == kEnd) --depth;
    text += std::string(2 * depth, ' ') + InstructionText(kernel, id) + "\n";
    if (opcode == kFor || opcode == kLoop || opcode == kIf || opcode == kElse) ++depth;
  }
  return text;
}

}  // namespace kiln::ir
