#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kiln/base/dtype.h"

// What a schedule hands to an emitter: real scalars, short vectors and structured loops.
// On the host a vector is a SIMD value. On a GPU it is so many registers of one thread.
namespace kiln::ir {

inline constexpr int kMostLanes = 64;

struct Type {
  DType dtype = kBool;  // Never complex. A narrow float is only moved, selected or converted.
  int lanes = 1;        // A power of two.
  auto operator<=>(const Type&) const = default;
};

// An instruction's position in Kernel::code, and so the value that it defines.
using Id = int32_t;

enum class Space : uint8_t {
  kGlobal,         // An argument.
  kLocal,          // A small array of one task or thread: the stack, or registers.
  kShared,         // CUDA: a block's shared memory.
  kThreadScratch,  // Host: part of the thread's scratch, at a byte offset that is an argument.
};

// Memory, addressed in elements. Different memories may overlap only as an input and an output
// that each element is read from and then written to by the same thread.
struct Memory {
  Space space = Space::kGlobal;
  DType dtype = kF32;  // kBool takes a byte.
  int argument = -1;   // kGlobal, kThreadScratch.
  int64_t size = 0;    // kLocal, kShared; in elements.
  int alignment = 16;  // kLocal, kShared; in bytes.
  auto operator<=>(const Memory&) const = default;
};

enum class Hint : uint8_t {
  kNone,
  kStreaming,  // Not needed again soon. A host store is non-temporal, so it must be fully aligned.
  kVolatile,   // Another block may write or read it during this kernel.
};

// Unless a comment says otherwise, operands and result have one type. Nothing is contracted or
// reordered: equal instructions give equal bits in any kernel, at any number of lanes.
enum class Opcode : uint8_t {
  kConstant,   // `immediate` holds the bits, which every lane gets.
  kArgument,   // Argument number `immediate`.
  kLaneIndex,  // 0, 1, 2, ...
  kFirstTask,  // Host; i64.
  kLastTask,   // Host; i64, one past the end.
  kTensorMap,  // CUDA; u64. The address of the launch's tensor map number `immediate`.
  kThread,     // CUDA; i32.
  kBlock,      // CUDA; i32.

  kAdd,  // Integers wrap.
  kSub,
  kMul,
  kDiv,  // As in C. The integer divisor is never 0, nor -1 under the lowest dividend.
  kRem,  // Integers only; likewise.
  kMin,  // Either of two zeros. With a NaN, the host gives the second operand and CUDA the number.
  kMax,
  kMulAdd,  // a * b + c, fused on every target that has the instruction.
  kNeg,
  kAbs,
  kSqrt,
  kFloor,
  kCeil,
  kTrunc,
  kRound,  // Ties to even.
  kAnd,    // Integers and predicates.
  kOr,
  kXor,
  kNot,
  kShl,  // The count is in [0, width).
  kShr,  // Arithmetic when signed.
  kPopcount,
  kClz,  // The width for 0.
  kCtz,
  kEq,  // These four give predicates. Only kNe holds with a NaN.
  kNe,
  kLt,
  kLe,
  kSelect,          // Predicate (which may be a scalar), then, else.
  kConvert,         // As the `cast` op. A predicate gives 0 or 1; nothing converts to one.
  kConvertInRange,  // From f32 or f64 to a 32- or 64-bit integer that can hold the result.
  kBitcast,         // The total size is kept.
  // `text` is applied to each lane: a C math function, a PTX instruction such as "max.NaN.f32", an
  // intrinsic such as "llvm.maximum", or with AVX-512 "x86.scalef", "x86.getexp" or "x86.getmant"
  // (in [0.75, 1.5); NaN if negative).
  // On CUDA, a C function whose name follows "cold_" is not inlined.
  kCall,

  kSplat,    // A scalar in every lane.
  kShuffle,  // Lane i is lane lanes[i] of the operands laid end to end.
  kAnyLane,  // A scalar predicate.

  // Operands: offset, [value,] [mask]. A scalar offset addresses adjacent elements, and a vector
  // one an element a lane. A mask is a scalar or has a lane each; a masked-out lane touches no
  // memory and loads as 0.
  kLoad,
  kStore,
  kPrefetch,   // Offset. Never faults, wherever it points.
  kAtomicAdd,  // Offset, integer. Gives the old value.
  kAddress,    // Offset. The address as u64, or for shared memory as u32.

  kVariable,  // A mutable value, which starts as its operand.
  kRead,      // Variable.
  kWrite,     // Variable, value.

  // A value may be used until the end of the region that defines it. One without operands, such as
  // a constant or an argument, may be used anywhere. A counter never overflows.
  kFor,  // Begin, end, positive step. Defines the counter. `immediate` is how far to unroll.
  kLoop,
  kBreakIf,  // Leaves the innermost kFor or kLoop.
  kIf,
  kElse,
  kEnd,

  kBarrier,  // CUDA: waits for the block, and orders its memory accesses.
  kFence,    // Makes this thread's earlier stores, streaming ones too, visible before its later.
  kWarpShuffle,  // CUDA. Value, i32 lane: that lane's value. The whole warp takes part.

  // CUDA, from here on. The first `immediate` operands are variables that the instruction updates.
  // A whole warp takes part in a matrix instruction, whose details are in `matrices`. A fragment of
  // sums is 16 rows by 8 columns, of which a thread has four lanes.
  kLoadMatrices,       // Four words, shared address. Each thread names a row of one of four 8 by 8.
  kStoreMatrices,      // Shared address, four words; likewise.
  kMultiplyFragments,  // Sums, left words, right words.
  // Starts a product by four warps. Sums, the right tile's descriptor, and then a left descriptor
  // for each strip of the sums, or four left words for each 32 bytes of depth.
  kMultiplyTiles,
  kAwaitTiles,  // Waits for such products. Work on the variables stays on its side of the wait.
  kAssembly,    // PTX in `text`.
};

struct Matrices {
  struct Side {
    DType dtype = kBF16;
    bool is_transposed = false;
    int panel_bytes = 0;  // Of a tile in shared memory; 0 for an operand in registers.
    auto operator<=>(const Side&) const = default;
  };

  Side left;  // Also what kLoadMatrices loads.
  Side right;
  int rows = 16;  // Of one hardware instruction, in each warp.
  int depth = 0;
  bool replaces = false;  // The sums start from 0.
  int pending = 0;        // How many of the latest products kAwaitTiles leaves running.
  auto operator<=>(const Matrices&) const = default;
};

struct Instruction {
  Opcode opcode = Opcode::kConstant;
  Type type;
  std::vector<Id> operands;
  uint64_t immediate = 0;
  int memory = -1;    // Into Kernel::memories.
  int alignment = 0;  // Of a load or store with a scalar offset, in bytes.
  Hint hint = Hint::kNone;
  std::vector<int> lanes;
  std::string text;
  Matrices matrices;
  auto operator<=>(const Instruction&) const = default;
};

// How a CUDA kernel is launched.
struct BlockShape {
  int threads = 0;
  int blocks_per_multiprocessor = 0;  // Caps registers so that this many fit; 0 leaves it open.
  int cluster = 1;
  auto operator<=>(const BlockShape&) const = default;
};

struct Kernel {
  int argument_count = 0;
  std::vector<Memory> memories;
  std::vector<Instruction> code;
  BlockShape block;
  // CUDA: a launch runs the code for so many sets of arguments, each on `blocks_per_set` blocks.
  int argument_sets = 1;
  int64_t blocks_per_set = 0;
  auto operator<=>(const Kernel&) const = default;
};

constexpr bool IsMatrixInstruction(Opcode opcode) {
  return opcode >= Opcode::kLoadMatrices && opcode < Opcode::kAssembly;
}
// These become PTX, which may touch any memory.
constexpr bool UpdatesVariables(Opcode opcode) { return opcode >= Opcode::kLoadMatrices; }

// The mask of a load or store, or -1.
inline Id MaskOf(const Instruction& access) {
  const size_t position = access.opcode == Opcode::kStore ? 2 : 1;
  return position < access.operands.size() ? access.operands[position] : -1;
}

// The value of an integer constant, extended by its signedness.
int64_t IntegerOf(const Instruction& constant);

// An offset as a value plus a constant that an addressing mode can hold.
struct SplitOffset {
  Id base;
  int64_t displacement = 0;
};
SplitOffset Split(const Kernel& kernel, Id offset);

std::string ToString(const Kernel& kernel);

}  // namespace kiln::ir
