#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "kiln/codegen/match/producers.h"
#include "kiln/codegen/plan_builder.h"
#include "kiln/codegen/tensor/stage.h"

namespace kiln {

// A graph's value while it is lowered: a formula for its element at axes 0, 1, ...
// Layout ops rewrite the formula, so they move no data. Narrow floats are held as f32.
struct Tensor {
  Shape shape;
  std::vector<TermId> parts;  // One, or a real and an imaginary part.

  TermId term() const { return parts[0]; }
};

// The dtype of a tensor's parts.
constexpr DType PartType(DType dtype) { return ComputeType(ComponentType(dtype)); }

// Within a recurrence, terms may also vary along this axis: all steps are computed at once.
inline constexpr int kTimeSlot = 15;

// What the lowerings of all ops share: the stages so far, and ways to derive one tensor from
// another.
class Lowering {
 public:
  Lowering(Terms& terms, PlanBuilder& plan) : terms(terms), plan(plan) {}

  Tensor Fill(const TensorType& type, const Number& value);
  // A plan's input or output. Empty strides mean row-major.
  Tensor Read(BufferId buffer, const TensorType& type, const Shape& strides = {});
  void Write(const Tensor& tensor, BufferId output, DType dtype);

  // The tensor of `shape` whose element is x's at `source`. Where `guard` is false, `source` may be
  // out of range and the element is unspecified.
  Tensor Reindex(const Tensor& x, const Shape& shape, const Point& source,
                 TermId guard = Terms::kTrue);
  Tensor Reshape(const Tensor& x, const Shape& shape);
  // The tensor, stored if computing each element that many times would cost more.
  Tensor Repeated(const Tensor& x, const Extent& uses);
  Tensor Broadcast(const Tensor& x, const Shape& shape);
  Tensor Select(TermId condition, const Tensor& then, const Tensor& otherwise);
  TermId Round(TermId value, DType dtype);  // As `cast` does; the result has dtype's compute type.
  TermId Count(const Extent& extent, DType dtype);
  TermId Widened(TermId value);  // Undoes Narrowest().

  // Writes the tensor to memory, so that its uses load it. Fusion removes the memory again where
  // all of them join its kernel.
  Tensor Materialize(const Tensor& x);
  // The same, with its axes in this order, from the outermost.
  Tensor MaterializeInOrder(const Tensor& x, std::span<const int> order);
  // The same, with its axes in the order of the largest buffer that it reads.
  Tensor MaterializeAsRead(const Tensor& x);
  // The results keep the slots of the axes that are not folded.
  std::vector<TermId> Fold(const Shape& shape, AxisSet folded, Monoid monoid,
                           std::vector<TermId> values);

  // A new dense temporary, with a leading time axis if `axes` has it.
  Store Allocate(DType dtype, const Shape& shape, AxisSet axes);
  TermId LoadFrom(const Store& store);
  AxisSet AxesOf(std::span<const TermId> values) const;
  // Appends a stage, making time its first axis if it varies in time.
  void Emit(Stage stage);
  // Call when stages are dropped or a loop ends: what they stored is no longer there.
  void ForgetMaterialized() { materialized_.clear(); }
  // It is good until the next stage is emitted.
  Producers producers() const { return {terms, plan, sections.back().stages}; }

  Terms& terms;
  PlanBuilder& plan;
  std::vector<Section> sections{1};
  ValueId origin = 0;  // The node being lowered.
  Extent steps;        // Of the time axis.

 private:
  std::map<std::vector<TermId>, std::vector<TermId>> materialized_;
};

// Each lowers one family of ops.
using Operands = std::span<const Tensor>;
Tensor LowerElementwise(Lowering& lowering, const Node& node, Operands operands);
Tensor LowerSource(Lowering& lowering, const Node& node, Operands operands);
Tensor LowerLayout(Lowering& lowering, const Node& node, Operands operands);
Tensor LowerIndexedRead(Lowering& lowering, const Node& node, Operands operands);
Tensor LowerReduction(Lowering& lowering, const Node& node, Operands operands);

// A concat whose pieces are each stored in their place.
Tensor CopyPieces(Lowering& lowering, Operands pieces, const TensorType& type, int axis);

// A softmax that was spelled out, as the op would have been lowered. Any other tensor is returned
// as it is.
Tensor RespellSoftmax(Lowering& lowering, const Tensor& tensor);

// a * b + c or a - b * c as one term, if the operand numbered `product` is a product.
std::optional<Tensor> ContractProduct(Lowering& lowering, const Node& node, Operands operands,
                                      int product);

// An index operand as an i64 in [0, extent).
TermId InRange(Terms& terms, TermId index, const Extent& extent);

}  // namespace kiln
