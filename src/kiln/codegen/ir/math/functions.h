#pragma once

#include <functional>
#include <initializer_list>
#include <span>
#include <string_view>

#include "kiln/codegen/ir/real.h"
#include "kiln/graph/ops.h"

// The functions behind math.h. Their operands have one type: f32 or f64, unless said otherwise.
namespace kiln::ir {

// log(2) as a sum. A head is short enough for its product with any exponent to be exact.
inline constexpr double kLn2HeadF32 = 0x1.62e4p-1;
inline constexpr double kLn2Head = 0x1.62e42feep-1;
inline constexpr double kLn2Tail = 1.9082149292705877e-10;

// exponential.cc
Value Exp(Value x);
Value ExpWithTail(Value x,
                  Value tail);  // Host only: exp(x + tail), for a tail near x's last place.
Value Expm1(Value x);
Value Sigmoid(Value x);
Value Silu(Value x);
Value GeluTanh(Value x);
Value Gelu(Value x);
Value Tanh(Value x);
// CUDA, f32: the bits of Tanh(), in half the instructions, where |x| < kTanhNearZero.
inline constexpr double kTanhNearZero = 0.6;
Value TanhNearZero(Value x);
Value Erf(Value x);

// logarithm.cc
Value Log(Value x);
Value Log1p(Value x);
Value Pow(Value x, Value y);
Value Lgamma(Value x);

// trigonometry.cc
Value Sin(Value x);
Value Cos(Value x);
Value Atan(Value x);
Value Atan2(Value y, Value x);
Value Hypot(Value x, Value y);
// A power of two by which to multiply two numbers, so that their squares are safely in range.
struct Rescaling {
  Value factor;
  Value inverse;
};
Rescaling RescalingFor(Value x, Value y);

// integers.cc
Value IntegerElementwise(Op op, Value a, Value b);

// tools.cc
inline bool OnCuda(Value x) { return x.builder().target().is_cuda(); }
inline bool HasAvx512(Value x) { return !OnCuda(x) && x.builder().target().cpu().has_masks; }
inline bool HasFusedMulAdd(Value x) { return HasFusedMulAdd(x.builder().target()); }

Value Polynomial(Value x, std::span<const double> coefficients);
Value Polynomial(Value x, std::span<const double> for_f32, std::span<const double> for_f64);

Value Intrinsic(std::string_view name, std::initializer_list<Value> operands);
// The C function of that name, with the suffix for f32 if needed.
Value Library(std::string_view name, std::initializer_list<Value> operands);
// The same, for one that is long and seldom needed.
Value ColdLibrary(std::string_view name, std::initializer_list<Value> operands);

// Select(condition, unusual(), usual), where unusual() runs only if some lane needs it.
Value Unless(Value condition, Value usual, const std::function<Value()>& unusual);

}  // namespace kiln::ir
