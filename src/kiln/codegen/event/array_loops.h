#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>

#include "kiln/codegen/event/expression.h"
#include "kiln/codegen/ir/builder.h"
#include "kiln/codegen/ir/math.h"

// Vectors and matrices that are too large to unroll live in memory, and loops work on them.
namespace kiln::event {

// Memory in which neighbouring events' copies of one real lie side by side.
struct Workspace {
  ir::MemoryId memory;
  ir::Value base;      // i64.
  int64_t stride = 1;  // From one real to the next.
  int lanes = 1;
};

// Where each array lies in a workspace, in reals. Arrays that are never live together may overlap.
struct ArrayLayout {
  std::map<NodeId, int64_t> offsets;
  int64_t size = 0;
};
// The arrays among `kept` outlive `nodes`.
ArrayLayout LayOutArrays(const ExprGraph& graph, std::span<const NodeId> nodes,
                         std::span<const NodeId> kept = {});

// A complex matrix in a workspace. Rows and columns are i32.
class Array {
 public:
  // Values have `lanes` lanes, even if all events share the workspace's one.
  Array(const Workspace& workspace, int64_t offset, const Node& node, int lanes);

  ir::Builder& builder() const { return workspace_.base.builder(); }
  int rows() const { return rows_; }
  int cols() const { return cols_; }
  ir::Value Constant(double value) const;

  ir::ComplexValue Load(ir::Operand row, ir::Operand col = 0) const;
  void Store(ir::Operand row, ir::Operand col, const ir::ComplexValue& value) const;
  // `position` counts reals.
  void StoreReal(ir::Operand position, ir::Value value) const;
  void ForEach(const std::function<void(ir::Value row, ir::Value col)>& body) const;
  void Fill(const std::function<ir::ComplexValue(ir::Value row, ir::Value col)>& element) const;

 private:
  ir::Value Index(ir::Operand index) const;
  ir::Value Offset(ir::Value position) const;

  Workspace workspace_;
  int rows_;
  int cols_;
  ir::Type type_;
};

// Computes an array node from array operands. A kFactor's result holds U and the multipliers, and
// then one more row: each step's pivot row as real parts, and as its first imaginary part 1 if the
// matrix is singular.
void EmitArrayLoops(NodeOp op, std::span<const Array> operands, const Array& result);

}  // namespace kiln::event
