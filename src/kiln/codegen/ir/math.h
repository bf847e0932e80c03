#pragma once

#include <cstdint>
#include <span>

#include "kiln/base/dtype.h"
#include "kiln/codegen/ir/builder.h"
#include "kiln/graph/graph.h"

// What each op means for one element, special values and error bounds included. Both targets and
// both kinds of program share it. No value here is narrow or complex.
namespace kiln::ir {

// Any elementwise op without attributes, from `neg` to `ge`, on floats or integers as the op
// allows. Comparisons give predicates. Operands may differ in lanes, as for the operators.
Value Elementwise(Op op, std::span<const Value> operands);
Value Elementwise(Op op, Value a);
Value Elementwise(Op op, Value a, Value b);
Value PowI(Value x, int64_t exponent);

// Roughly how many instructions Elementwise() emits, for fusion to weigh recomputing.
int ElementwiseCost(Op op);

// exp(x) for x <= 0 or NaN, though x may stray as far as 80. It may be cheaper than `exp`, and err
// by (4 + |x|) eps: enough for softmax and log-cumsum-exp, whose bounds grow with x, but not for
// `exp`.
Value ExpOfNonPositive(Value x);

Value FoldIdentity(Builder& builder, FoldKind kind, Type type);
// Min and max propagate NaN, and give either zero of two. Pass the accumulator as `a`.
Value FoldCombine(FoldKind kind, Value a, Value b);

struct ComplexValue {
  Value re;
  Value im;
};
// `mul`, `div`, `sqrt`, `exp`, `log` or `pow`, with the special values of C11 Annex G.
ComplexValue ComplexElementwise(Op op, std::span<const ComplexValue> operands);
// The textbook formula, which commutes bit for bit. A number times its conjugate is exactly real.
ComplexValue PlainProduct(ComplexValue z, ComplexValue w);

// Philox4x32-10's key, and the two halves of its counter. Each is a u64.
struct RandomState {
  Value seed;
  Value offset;
  Value stream;
};
// In each lane, word number `position` from the state's counter on. A position is an i64.
Value RandomWords(const RandomState& state, Value position);
// The same for a scalar state and the positions from `first` on, which share blocks of four words
// and so cost far less. With `is_aligned`, `first` is a multiple of 4.
Value RandomRun(const RandomState& state, Value first, int lanes, bool is_aligned);

}  // namespace kiln::ir
