#pragma once

#include <vector>

#include "kiln/codegen/ir/math.h"
#include "kiln/codegen/plan_builder.h"
#include "kiln/graph/event/event_kernel.h"

namespace kiln::event {

// An input or output, whose first axis is the events.
struct Column {
  BufferId buffer = 0;
  DType dtype = kF64;
  Shape strides;  // In elements: by event, row and column.
};

struct Columns {
  std::vector<Column> inputs;
  std::vector<Column> outputs;
};
Columns DeclareColumns(PlanBuilder& plan, const EventKernel& kernel);

// The events that one SIMD value, or one GPU thread, holds.
class EventWindow {
 public:
  // Those from `end` on do not exist. Without an `end`, all do.
  EventWindow(KernelBuilder& kernel, ir::Value first, int lanes, ir::Value end = {});

  // Other events, of which the same lanes exist.
  EventWindow MovedTo(ir::Value first) const;

  int lanes() const { return lanes_; }
  ir::Value mask() const { return mask_; }

  // Only a complex column has an imaginary part.
  ir::ComplexValue Load(const Column& column, DType dtype, ir::Operand row, ir::Operand col) const;
  void Store(const Column& column, ir::Operand element, const ir::ComplexValue& value) const;
  // Gives each event its group's result. Groups start at multiples of `width`, as windows do.
  ir::Value SubgroupReduce(SubgroupReduceOp op, int width, ir::Value value) const;

 private:
  ir::Value Wide(ir::Operand index) const;
  ir::Value LaneOffsets(ir::Value offset, ir::Value stride) const;
  void Prefetch(const Column& column, ir::Value offset_in_event) const;
  ir::Access DenseAccess(DType dtype) const;
  ir::Value Neighbour(ir::Value value, int distance) const;

  KernelBuilder& kernel_;
  ir::Value first_;
  int lanes_;
  ir::Value end_;
  ir::Value mask_;
};

}  // namespace kiln::event
