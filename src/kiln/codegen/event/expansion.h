#pragma once

#include <map>
#include <optional>
#include <vector>

#include "kiln/codegen/event/complex.h"
#include "kiln/codegen/event/expression.h"
#include "kiln/codegen/event/linear_algebra.h"
#include "kiln/graph/event/event_kernel.h"

namespace kiln::event {

// The values of a kernel that its outputs depend on, spelled out in real scalars and arrays.
class Expansion {
 public:
  Expansion(const EventKernel& kernel, ExprGraph& graph);

  const EventKernel& kernel() const { return kernel_; }
  ExprGraph& graph() const { return graph_; }

  // A real or u32 value is the real part.
  const Complex& Scalar(ValueId value) const { return values_[value]; }
  Expr Array(ValueId value) const { return values_[value].re; }
  const std::map<ValueId, Factorization>& solves() const { return solves_; }
  // Element `index` of the row that a SolveRow or its adjoint reads.
  Complex RowElement(const KernelInstruction& instruction, uint32_t index) const;

 private:
  // Expands a value, and before it what it depends on, unless that has been done.
  const Complex& Require(ValueId root);
  void ExpandSolve(ValueId value);
  Complex Expand(ValueId value, Zeros zeros);
  Complex Cached(uint32_t slot, const ValueKind& kind) const;
  std::vector<Complex> Operands(const KernelInstruction& instruction, Zeros zeros) const;
  Complex Fold(const KernelInstruction& instruction, BinaryFn fn, Zeros zeros) const;

  const EventKernel& kernel_;
  ExprGraph& graph_;
  std::vector<std::optional<Zeros>> needs_;  // Nothing for a value that no output depends on.
  std::vector<bool> reached_;
  std::vector<Complex> values_;
  std::map<ValueId, Factorization> solves_;
};

}  // namespace kiln::event
