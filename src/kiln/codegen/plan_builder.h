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
  std::string schedule;        // Such as "row fold, 128 threads a row".
  Extent bytes;                // The size of the buffers that it reads and writes.
  std::vector<ValueId> nodes;  // The values of the canonical graph that it computes.
};

// A program after scheduling: all that is left is to emit each kernel.
struct ScheduledProgram {
  Plan plan;
  std::vector<ir::Kernel> kernels;       // By Step::kernel.
  std::vector<KernelSummary> summaries;  // Likewise.
};

class KernelBuilder;

// Collects buffers, launch-time arithmetic and kernels, in the order in which they run.
class PlanBuilder {
 public:
  PlanBuilder(const Target& target, uint32_t symbol_count, const LaunchDemands& demands);

  const Target& target() const { return target_; }

  // A complex tensor's buffer holds its parts, interleaved.
  BufferId AddInput(const TensorType& type, const Shape& strides = {});
  BufferId AddOutput(const TensorType& type);
  // Lives from its first use to its last, and starts undefined.
  BufferId AddTemporary(DType dtype, const Extent& elements);
  DType ElementType(BufferId buffer) const { return buffers_[buffer].dtype; }
  const Extent& ElementsOf(BufferId buffer) const { return buffers_[buffer].elements; }
  void AllowAlias(BufferId output, BufferId input);

  // Launch-time arithmetic on values that are not negative. What does not fold to a polynomial
  // becomes a new symbol.
  Extent FloorDiv(const Extent& a, const Extent& b);
  Extent CeilDiv(const Extent& a, const Extent& b);
  Extent Min(const Extent& a, const Extent& b);
  Extent Max(const Extent& a, const Extent& b);
  Extent LessEqual(const Extent& a, const Extent& b);  // 0 or 1.
  Extent CeilLog2(const Extent& a);

  struct Launch {
    std::string schedule;
    Extent tasks;  // CUDA: blocks. 0 skips the launch.
    Extent work;   // Host: see Step::work.
    ir::BlockShape block;
  };
  void AddLaunch(KernelBuilder& kernel, const Launch& launch);
  void AddZero(BufferId buffer);
  // The steps that `body` adds run `count` times. See KernelBuilder::Iteration.
  void Repeat(const Extent& count, const std::function<void()>& body);

  ScheduledProgram Finish();

 private:
  friend class KernelBuilder;

  struct Buffer {
    Argument::Kind kind;
    uint32_t position;
    DType dtype;
    Extent elements;
  };

  Target target_;
  std::vector<Buffer> buffers_;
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
  // A launch scalar as f64, f32 or an integer dtype.
  ir::Value Scalar(uint32_t slot, DType dtype);
  ir::Value Iteration();  // i64.
  // Fails the launch if any lane holds. The kernel carries on, so it must stay within bounds.
  void FaultIf(ir::Value condition, const std::string& message);

 private:
  friend class PlanBuilder;

  PlanBuilder& plan_;
};

}  // namespace kiln
