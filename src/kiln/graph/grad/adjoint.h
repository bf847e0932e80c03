#pragma once

#include <vector>

#include "kiln/graph/expression.h"

namespace kiln::grad {

using ops::Value;

// The derivative of the loss by one value, in that value's compute type. It is kept as a short sum
// of products whose factors only broadcast to the value's shape. A fold over it can then leave out
// the factors that are constant along its axes, and so need not wait for the folds that made them.
class Adjoint {
 public:
  Adjoint() = default;  // Zero.
  Adjoint(Value value) : terms_{{{value}}} {}

  bool IsZero() const { return terms_.empty(); }
  void Add(const Adjoint& other);
  Adjoint Negated() const;
  // Undoes the broadcast of a value of shape `to` to the shape `from`.
  Adjoint SumTo(const Shape& from, const Shape& to) const;

  // These need an adjoint that is not zero.
  Adjoint Times(Value factor) const;
  Adjoint Times(double factor) const;
  Adjoint Over(Value divisor) const;
  Value Evaluate() const;  // It may still need broadcasting.
  Value Expand(const Shape& shape) const { return BroadcastTo(Evaluate(), shape); }

 private:
  struct Term {
    std::vector<Value> factors;
    bool negative = false;
  };

  static Adjoint FoldTerm(const Term& term, const Shape& from, const Shape& to);

  std::vector<Term> terms_;
};

// The adjoint of `value` in its full shape, even if it is zero.
Value OrZero(const Adjoint& adjoint, Value value);
// A constant in the graph of `any`.
Value Filled(Value any, const Number& value, DType dtype, const Shape& shape = {});
// An extent's value, as a tensor of rank 0.
Value ValueOf(const Extent& extent, Value any, DType dtype);
// 0, 1, 2, ... as i64 along one axis of `x`, shaped to broadcast against it.
Value Positions(Value x, int axis);

}  // namespace kiln::grad
