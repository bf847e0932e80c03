#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kiln/base/extent.h"
#include "kiln/base/target.h"
#include "kiln/codegen/ir/builder.h"
#include "kiln/graph/graph.h"
#include "kiln/runtime/plan.h"

namespace kiln {

// An input, an output or a temporary of a plan.
using BufferId = uint32_t;

// What `kiln explain` says of a kernel.
struct KernelSummary {
  std::string schedule;        // Such as "rows lanes=8 team=32 block=128".
  Extent bytes;                // The size of the buffers that it reads and writes.
  std::vector<ValueId> nodes;  // The values of the canonical graph that it computes.
  Extent tasks;
  std::string condition;        // Empty if every launch runs it.
  double microseconds = 0;      // As estimated, or 0.
  std::string name = "events";  // What it does, as part of an identifier.
};

// A program after scheduling: all that is left is to emit each kernel.
struct ScheduledProgram {
  Plan plan;
  std::vector<ir::Kernel> kernels;       // By Step::kernel.
  std::vector<KernelSummary> summaries;  // Likewise.
};

class KernelBuilder;

// A polynomial that is never below the extent, nor below its negation.
Extent Magnitude(const Extent& extent);

// Collects buffers, launch-time arithmetic and kernels, in the order in which they run.
class PlanBuilder {
 public:
  PlanBuilder(const Target& target, uint32_t symbol_count);

  void BindToScalar(SymbolId symbol, uint32_t slot);
  void AddDemands(const LaunchDemands& demands);

  const Target& target() const { return target_; }

  // A complex tensor's buffer holds its parts, interleaved.
  BufferId AddInput(const TensorType& type, const Shape& strides = {});
  BufferId AddOutput(const TensorType& type);
  // The same in two steps, so that each variant of a graph has buffers with its own extents.
  void DeclareInput(const TensorType& type, const Shape& strides);
  void DeclareOutput(const TensorType& type);
  BufferId InputAt(size_t position, const TensorType& type, const Shape& strides);
  BufferId OutputAt(size_t position, const TensorType& type);
  // Lives from its first use to its last, and starts undefined.
  BufferId AddTemporary(DType dtype, const Extent& elements);
  // CUDA: an array in the shared memory of each block of one kernel.
  BufferId AddShared(DType dtype, int64_t elements);
  DType ElementType(BufferId buffer) const { return buffers_[buffer].dtype; }
  const Extent& ElementsOf(BufferId buffer) const { return buffers_[buffer].elements; }
  // No offset into the buffer is further from 0.
  const Extent& SpanOf(BufferId buffer) const { return buffers_[buffer].span; }
  void AllowAlias(BufferId output, BufferId input);
  // The inputs whose memory a launch may give to the buffer.
  const std::vector<BufferId>& AliasesOf(BufferId buffer) const { return buffers_[buffer].aliases; }
  // Keeps a temporary in an output's memory, which saves copying it there.
  void MoveInto(BufferId temporary, BufferId output);
  // Whether all of the buffer's elements exist, with no gaps between them.
  bool IsDense(BufferId buffer) const;
  bool IsInput(BufferId buffer) const { return buffers_[buffer].kind == Argument::Kind::kInput; }
  bool IsOutput(BufferId buffer) const { return buffers_[buffer].kind == Argument::Kind::kOutput; }
  std::string NameOf(BufferId buffer) const;  // Such as "in0", "out1" or "t5".

  // Launch-time arithmetic on values that are not negative. What does not fold to a polynomial
  // becomes a new symbol.
  Extent FloorDiv(const Extent& a, const Extent& b);
  Extent CeilDiv(const Extent& a, const Extent& b);
  Extent Min(const Extent& a, const Extent& b);
  Extent Max(const Extent& a, const Extent& b);
  Extent LessEqual(const Extent& a, const Extent& b);  // 0 or 1.
  Extent CeilLog2(const Extent& a);
  Extent ShiftLeft(const Extent& a, const Extent& b);
  // a + b, as a new symbol once the polynomial grows long.
  Extent CappedSum(const Extent& a, const Extent& b);
  // A number as a symbol, so that kernels which differ only in it are compiled once.
  Extent Opaque(int64_t value);
  // Makes a launch invalid unless the extent is at least 0.
  void Require(const Extent& non_negative, const std::string& message);

  struct Launch {
    std::string schedule;
    Extent tasks;  // CUDA: blocks. 0 skips the launch.
    Extent work;   // Host: see Step::work.
    ir::BlockShape block;
    std::vector<ValueId> nodes;
    double microseconds = 0;
  };
  void AddLaunch(KernelBuilder& kernel, const Launch& launch);
  // CUDA: for `count` kernels that are independent. Those that `write` makes alike share a launch.
  void AddLaunches(size_t count, const std::function<Launch(KernelBuilder&, size_t)>& write);
  void AddZero(BufferId buffer);
  // The steps that `body` adds run `count` times. See KernelBuilder::Iteration. `limit` is a
  // temporary of one i64, which a round lowers to its own number plus 1 in order to be the last.
  void Repeat(const Extent& count, const std::function<void()>& body,
              std::optional<BufferId> limit = std::nullopt);

  // The steps that `body` adds run, and its temporaries take memory, only in the launches at which
  // `holds` is 1. This is how a launch picks among cases. `condition` says when, for people.
  void When(const Extent& holds, const std::string& condition, const std::function<void()>& body);

  // A variant is a whole graph's steps, which run only in the launches at which all that `body`
  // assumed holds. Gives 1 for those launches, and else 0.
  Extent AddVariant(const std::string& condition, const Hints& hints,
                    const std::function<void()>& body);
  void Assume(const Extent& holds);
  // From here to the variant's end, IsNarrow may assume what it cannot prove.
  void PreferNarrowIndices() { variant_.prefers_narrow = true; }
  bool prefers_narrow_indices() const { return variant_.prefers_narrow; }
  // Whether 32 bits hold it, with room for the lanes and threads that run past an axis's end.
  bool IsNarrow(const Extent& magnitude);
  // An extent's value, if it is a constant or follows from the variant's hints.
  std::optional<int64_t> Usual(const Extent& extent) const;
  Hints UsualSymbols() const;
  // For policy. A symbol without a hint is taken to be large.
  bool IsUsuallyBelow(const Extent& extent, int64_t limit) const {
    return Usual(extent).value_or(limit) < limit;
  }

  ScheduledProgram Finish();

 private:
  friend class KernelBuilder;

  struct Buffer {
    Argument::Kind kind;
    uint32_t position;
    DType dtype;
    Extent elements;
    Extent span;
    std::optional<size_t> first_step;  // A temporary's lifetime.
    size_t last_step = 0;
    Extent is_used = 1;  // 0 in the launches that skip its steps.
    bool is_shared = false;
    std::vector<BufferId> aliases;
  };

  struct Variant {
    Extent holds = 1;
    bool prefers_narrow = false;
    std::vector<Extent> narrow;
    // By slot, what a launch's table would hold at the hinted sizes, and some size for the rest.
    std::vector<int64_t> example;
    std::vector<bool> is_hinted;
    int64_t largest_span = 0;  // In that example.
  };

  struct Written {
    ir::Kernel code;
    KernelSummary summary;
    Step step;
  };

  Written Close(KernelBuilder& kernel, const Launch& launch);
  void Add(Written launch);
  void StartVariant(const Hints& hints);
  void ExtendExample(const Formula& formula);
  int64_t ExampleOf(const Extent& extent) const;
  Slot SlotOf(const Extent& extent);
  Slot SlotOf(const Formula& formula);
  Extent Derive(Formula::Op op, const Extent& a, const Extent& b);
  TensorSpec SpecOf(const TensorType& type);
  BufferId AddBuffer(Argument::Kind kind, size_t position, const TensorType& type);
  Argument ArgumentFor(BufferId buffer);
  uint32_t AddKernel(ir::Kernel kernel, KernelSummary summary);
  void AddStep(Step step);
  void PlaceTemporaries();

  Target target_;
  Extent guard_ = 1;
  std::string condition_;
  Variant variant_;
  bool has_variant_ = false;
  ScheduledProgram program_;
  std::vector<Buffer> buffers_;
  std::map<Formula, Slot> formula_slots_;
  std::multimap<size_t, uint32_t> kernels_by_size_;
  std::optional<BufferId> limit_;  // Of the repeat that is being filled.
};

// An ir::Builder that turns what a kernel needs from the plan into its arguments.
class KernelBuilder : public ir::Builder {
 public:
  explicit KernelBuilder(PlanBuilder& plan);

  PlanBuilder& plan() const { return plan_; }

  // The launch gives the buffer whatever alignment its accesses claim.
  ir::MemoryId Bind(BufferId buffer);
  // Host: memory of the calling thread's own, 64-byte aligned.
  ir::MemoryId ThreadScratch(DType dtype, const Extent& elements);
  ir::Value Int(const Extent& extent, DType dtype = kI64);
  // For a dividend that is not negative. Dividing by 0 gives anything.
  ir::Value Divide(ir::Value dividend, const Extent& divisor);
  // A launch scalar as f64, f32 or an integer dtype.
  ir::Value Scalar(uint32_t slot, DType dtype);
  ir::Value Iteration();  // i64.
  // CUDA: the address of a TensorMap of the buffer. The strides count elements.
  ir::Value MapTensor(BufferId buffer, const Shape& shape, const Shape& strides, int box_rows);
  // Fails the launch if any lane holds. The kernel carries on, so it must stay within bounds.
  void FaultIf(ir::Value condition, const std::string& message);

 private:
  friend class PlanBuilder;

  int ArgumentNumber(const kiln::Argument& argument);
  void SkipIfPast(BufferId limit);

  PlanBuilder& plan_;
  std::vector<kiln::Argument> arguments_;
  std::vector<TensorMap> tensor_maps_;
  std::map<BufferId, ir::MemoryId> memories_;
  std::optional<ir::MemoryId> fault_word_;
  Extent thread_scratch_bytes_;
  bool may_skip_ = false;  // All that is written lies within one kIf, which is still open.
};

}  // namespace kiln
