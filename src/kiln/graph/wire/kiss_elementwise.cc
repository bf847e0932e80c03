#include "kiln/graph/wire/kiss_elementwise.h"

#include <numbers>
#include <unordered_map>

#include "kiln/base/error.h"

namespace kiln {
namespace {

using ops::Value;
using Values = std::vector<Value>;

KissElementwise Direct(Op op) {
  return {Describe(op).min_inputs, [op](const Values& x) { return Apply(op, x); }};
}

// KISS answers a comparison in its operands' dtype.
KissElementwise Comparison(Op op) {
  return {2, [op](const Values& x) { return As(Apply(op, x), x[0].dtype()); }};
}

KissElementwise Logical(Op op) {
  return {2, [op](const Values& x) {
            return As(Apply(op, Values{Ne(x[0], 0), Ne(x[1], 0)}), x[0].dtype());
          }};
}

// A formula of several steps, all taken in the compute type.
KissElementwise Formula(Value (*formula)(Value)) {
  return {1,
          [formula](const Values& x) { return As(formula(Widen(NoInteger(x[0]))), x[0].dtype()); }};
}

Value LogicalNot(const Values& x) {
  const Value wide = Widen(x[0]);
  return As(As(Equal(wide, 0), wide.dtype()), x[0].dtype());
}

Value Ldexp(const Values& x) {
  if (x[0].dtype() != x[1].dtype()) Invalid("its operands differ in dtype");
  return As(Widen(NoInteger(x[0])) * Pow(2, Widen(x[1])), x[0].dtype());
}

Value Cofunction(Value x) { return Sqrt((1 - x) * (1 + x)); }
Value Softplus(Value x) { return Relu(x) + Log1p(Exp(-Abs(x))); }

// Half the exponent, so that no step overflows before the result does.
Value Sinh(Value x) {
  const Value h = Exp(Abs(x) * 0.5);
  return Copysign(-Expm1(-2 * Abs(x)) * (h * 0.5) * h, x);
}

Value Cosh(Value x) {
  const Value h = Exp(Abs(x) * 0.5);
  return h * 0.5 * h + 0.5 / (h * h);
}

std::unordered_map<std::string_view, KissElementwise> MakeTable() {
  using enum Op;
  std::unordered_map<std::string_view, KissElementwise> table = {
      {"cmp_eq", Comparison(kEqual)},
      {"cmp_ne", Comparison(kNe)},
      {"cmp_lt", Comparison(kLt)},
      {"cmp_le", Comparison(kLe)},
      {"cmp_gt", Comparison(kGt)},
      {"cmp_ge", Comparison(kGe)},
      {"round_even", Direct(kRound)},
      {"rem_floor", Direct(kRem)},
      {"rem_trunc", Direct(kFmod)},
      {"max_prop", Direct(kMaximum)},
      {"min_prop", Direct(kMinimum)},
      {"fmax_ieee", Direct(kFmax)},
      {"fmin_ieee", Direct(kFmin)},
      {"logical_and", Logical(kBitAnd)},
      {"logical_or", Logical(kBitOr)},
      {"logical_not", {1, LogicalNot}},
      {"frac", Formula([](Value x) { return x - Trunc(x); })},
      {"erfc", Formula([](Value x) { return 1 - Erf(x); })},
      {"tan", Formula([](Value x) { return Sin(x) / Cos(x); })},
      {"exp2", Formula([](Value x) { return Pow(2, x); })},
      {"ldexp", {2, Ldexp}},
      {"log2", Formula([](Value x) { return Log(x) / std::numbers::ln2; })},
      {"log10", Formula([](Value x) { return Log(x) / std::numbers::ln10; })},
      {"asin", Formula([](Value x) { return Atan2(x, Cofunction(x)); })},
      {"acos", Formula([](Value x) { return Atan2(Cofunction(x), x); })},
      {"sinh", Formula(Sinh)},
      {"cosh", Formula(Cosh)},
      {"asinh", Formula([](Value x) { return Copysign(Log(Abs(x) + Hypot(x, 1)), x); })},
      {"acosh", Formula([](Value x) { return Log(x + Sqrt(x - 1) * Sqrt(x + 1)); })},
      {"atanh", Formula([](Value x) { return (Log1p(x) - Log1p(-x)) * 0.5; })},
      {"cbrt", Formula([](Value x) { return Copysign(Pow(Abs(x), 1.0 / 3), x); })},
      {"softplus", Formula(Softplus)},
      {"mish", Formula([](Value x) { return x * Tanh(Softplus(x)); })},
      {"cmake", Direct(kComplex)},
      {"cre", Direct(kReal)},
      {"cim", Direct(kImag)},
      {"cconj", Formula([](Value z) { return Complex(Real(z), -Imag(z)); })},
      {"carg", {1, [](const Values& z) { return Atan2(Imag(z[0]), Real(z[0])); }}},
      {"cadd", Direct(kAdd)},
      {"csub", Direct(kSub)},
      {"cneg", Direct(kNeg)},
      {"cmul", Direct(kMul)},
      {"cdiv", Direct(kDiv)},
      {"cabs", Direct(kAbs)},
      {"cexp", Direct(kExp)},
      {"clog", Direct(kLog)},
      {"csqrt", Direct(kSqrt)},
      {"cpow", Direct(kPow)},
  };
  for (const Op op :
       {kAdd,   kSub,    kMul,    kDiv,      kNeg,       kAbs,      kSqr,  kRecip,    kSqrt,
        kRsqrt, kExp,    kExpm1,  kLog,      kLog1p,     kSin,      kCos,  kTanh,     kErf,
        kAtan,  kLgamma, kAtan2,  kCopysign, kNextafter, kHypot,    kPow,  kFloor,    kCeil,
        kTrunc, kSign,   kStep,   kRelu,     kSigmoid,   kSilu,     kGelu, kGeluTanh, kBitAnd,
        kBitOr, kBitXor, kBitNot, kShl,      kShr,       kPopcount, kClz,  kCtz}) {
    table.emplace(NameOf(op), Direct(op));
  }
  return table;
}

}  // namespace

Value NoInteger(Value x) {
  if (IsInteger(x.dtype())) Invalid("does not take the dtype {}", NameOf(x.dtype()));
  return x;
}

const KissElementwise* FindKissElementwise(std::string_view name) {
  static const auto kTable = MakeTable();
  const auto entry = kTable.find(name);
  return entry == kTable.end() ? nullptr : &entry->second;
}

}  // namespace kiln
