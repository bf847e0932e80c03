#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kiln/base/dtype.h"
#include "kiln/base/target.h"

namespace kiln {

// A launch works out a table of 64-bit integers: first the symbols, then one entry for each
// formula. A Slot is a position in that table.
using Slot = uint32_t;

struct Formula {
  // Comparisons give 0 or 1. Dividing by 0 gives 0. Overflow makes the launch invalid.
  enum class Op : uint8_t {
    kConstant,  // `a` is the value itself.
    kAdd,
    kMul,
    kFloorDiv,
    kCeilDiv,
    kMin,
    kMax,
    kLessEqual,
    kCeilLog2,  // Of `a` alone; 0 for anything below 2.
    kShiftLeft,
  };
  Op op = Op::kConstant;
  int64_t a = 0;  // Earlier slots.
  int64_t b = 0;
  auto operator<=>(const Formula&) const = default;
};

// A symbol takes the first extent of an input that it stands for, or else the value named here.
struct SymbolBinding {
  enum class Kind : uint8_t {
    kScalar,  // Launch scalar `index`.
    kStride,  // The stride of input `index` along `axis`, in units of `unit` elements.
  };
  Kind kind = Kind::kScalar;
  Slot symbol = 0;
  uint32_t index = 0;
  uint32_t axis = 0;
  int64_t unit = 1;
};

struct TensorSpec {
  DType dtype = kF32;
  std::vector<Slot> shape;
  std::vector<Slot> strides;  // In elements. Empty means row-major, as all outputs are.
  uint32_t alignment = 1;     // In bytes. The runtime stages a tensor that has less.
};

// The launch is invalid unless the slot's value is at least 0.
struct Requirement {
  Slot value = 0;
  std::string message;
};

// A launch scalar as a kernel reads it: f64, f32, or an integer dtype that it must fit.
struct ScalarSpec {
  uint32_t slot = 0;
  DType dtype = kF64;
  auto operator<=>(const ScalarSpec&) const = default;
};

// A kernel's argument. Each is one 64-bit word, with a narrower value in its low end.
struct Argument {
  enum class Kind : uint8_t {
    kInput,      // The address of input `index`.
    kOutput,     // The address of output `index`.
    kScratch,    // The address of the scratch, plus as many bytes as slot `index` holds.
    kSlot,       // The value of slot `index`.
    kScalar,     // Plan::scalars[index], converted.
    kIteration,  // The enclosing kRepeat's counter, from 0.
    kFault,      // The address of a u32, in which a kernel stores 1 + an index into Plan::faults.
                 // With `index` 1: the address of a text to assert on a fault, or 0.
    kExit,  // CUDA: the address of a u64, or 0. A kernel whose round is past its kRepeat's limit
            // stores there the value that `index` 1 gives, so that no more rounds are launched.
  };
  Kind kind = Kind::kSlot;
  uint32_t index = 0;
  auto operator<=>(const Argument&) const = default;
};

// CUDA: a strided tensor, for the copy engine to cut boxes from. Axes are listed innermost first.
// A box's rows are swizzled in shared memory, and what lies outside the tensor reads as 0.
struct TensorMap {
  static constexpr size_t kMostAxes = 5;
  static constexpr int kRowBytes = 128;

  uint32_t argument = 0;  // Which of the step's arguments is the buffer.
  uint32_t element_bytes = 0;
  std::vector<Slot> shape;
  std::vector<Slot> strides;  // In bytes, for every axis but the first. Multiples of 16.
  uint32_t box_rows = 0;      // Along the second axis.
};

struct Step {
  enum class Kind : uint8_t {
    kLaunch,  // Runs `count` tasks (CUDA: blocks along x) of `kernel`.
    kZero,    // Clears `count` bytes at arguments[0].
    // Runs the next `body_steps` steps `count` times. Repeats do not nest. If it has an argument,
    // that is its limit: an i64 in the scratch, which the steps may lower. Later rounds are
    // skipped.
    kRepeat,
  };
  Kind kind = Kind::kLaunch;
  Slot count = 0;  // 0 skips the step, which is how a plan picks among variants.
  uint32_t kernel = 0;
  std::vector<Argument> arguments;
  uint32_t body_steps = 0;
  // Host only. Roughly the bytes that the step moves, or as much work: small steps stay on the
  // calling thread.
  Slot work = 0;
  // Host only. Bytes of 64-byte aligned memory that each thread needs for itself.
  Slot thread_scratch = 0;
  // CUDA only. The kernel takes them by value, after its arguments.
  std::vector<TensorMap> tensor_maps;
};

// Everything about a compiled graph except its code. It holds positions and never names.
struct Plan {
  uint32_t symbol_count = 0;
  std::vector<SymbolBinding> bindings;
  std::vector<Formula> formulas;
  std::vector<Requirement> requirements;
  std::vector<TensorSpec> inputs;
  std::vector<TensorSpec> outputs;
  uint32_t scalar_count = 0;
  std::vector<ScalarSpec> scalars;  // All are checked at launch, even those that no step reads.
  Slot scratch_bytes = 0;           // The scratch is 256-byte aligned and starts undefined.
  std::vector<Step> steps;
  std::vector<std::string> faults;

  struct Alias {
    uint32_t output = 0;
    uint32_t input = 0;
    auto operator<=>(const Alias&) const = default;
  };
  // Pairs that may be the very same memory. No other overlap with an output is safe.
  std::vector<Alias> aliases;
};

// Runs tasks [first, last). Tasks are independent, and no result depends on who runs which.
using HostKernel = void (*)(const uint64_t* arguments, int64_t first, int64_t last,
                            void* thread_scratch);

// Position-independent machine code and constants, linked to run from any page boundary.
struct HostImage {
  struct Import {
    std::string name;     // A C library function.
    uint32_t offset = 0;  // Where the loader writes its address.
  };
  std::string bytes;
  std::vector<uint32_t> entries;  // The offset of each kernel.
  std::vector<Import> imports;
};

struct CudaKernel {
  uint32_t module = 0;
  std::string name;
  uint32_t threads = 0;       // Along x.
  uint32_t shared_bytes = 0;  // Dynamic shared memory. A cluster's size is compiled in.
};

struct CudaModule {
  std::string cubin;
  std::string ptx;  // For a GPU that cannot run the cubin.
};

// What the compiler hands to the runtime. Step::kernel indexes `host.entries` or `cuda_kernels`.
struct Artifact {
  Target target;
  Plan plan;
  HostImage host;
  std::vector<CudaModule> cuda_modules;
  std::vector<CudaKernel> cuda_kernels;
};

}  // namespace kiln
