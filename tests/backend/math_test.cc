#include "kiln/codegen/ir/math.h"

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <complex>
#include <limits>
#include <numbers>

#include "kiln/base/format.h"
#include "tests/backend/harness.h"

namespace kiln::testing {
namespace {

using Real = long double;
using Complex = std::complex<Real>;

constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

Real Epsilon(DType dtype) { return dtype == kF32 ? 0x1p-23L : 0x1p-52L; }
Real SmallestNormal(DType dtype) { return dtype == kF32 ? 0x1p-126L : 0x1p-1022L; }
Real Round(DType dtype, Real x) { return dtype == kF32 ? Real{float(x)} : Real{double(x)}; }

// What a function's error is measured against.
enum class Scale : uint8_t { kExact, kResult, kOperand, kResultOrOne };

struct Function {
  Op op;
  Scale scale;
  Real (*reference)(Real, Real);
};

Real Sigmoid(Real x) { return 1 / (1 + std::exp(-x)); }

Real GeluTanh(Real x) {
  return x * Sigmoid(std::sqrt(8 / std::numbers::pi_v<Real>) * (x + 0.044715L * x * x * x));
}

// clang-format off
const Function kFunctions[] = {
    {Op::kRsqrt, Scale::kResult, [](Real x, Real) { return 1 / std::sqrt(x); }},
    {Op::kExp, Scale::kResult, [](Real x, Real) { return std::exp(x); }},
    {Op::kExpm1, Scale::kResult, [](Real x, Real) { return std::expm1(x); }},
    {Op::kLog, Scale::kResult, [](Real x, Real) { return std::log(x); }},
    {Op::kLog1p, Scale::kResult, [](Real x, Real) { return std::log1p(x); }},
    {Op::kSin, Scale::kResult, [](Real x, Real) { return std::sin(x); }},
    {Op::kCos, Scale::kResult, [](Real x, Real) { return std::cos(x); }},
    {Op::kTanh, Scale::kResult, [](Real x, Real) { return std::tanh(x); }},
    {Op::kErf, Scale::kResult, [](Real x, Real) { return std::erf(x); }},
    {Op::kAtan, Scale::kResult, [](Real x, Real) { return std::atan(x); }},
    {Op::kSigmoid, Scale::kResult, [](Real x, Real) { return Sigmoid(x); }},
    {Op::kAtan2, Scale::kResult, [](Real y, Real x) { return std::atan2(y, x); }},
    {Op::kHypot, Scale::kResult, [](Real x, Real y) { return std::hypot(x, y); }},
    {Op::kPow, Scale::kResult, [](Real x, Real y) { return std::pow(x, y); }},
    {Op::kSilu, Scale::kOperand, [](Real x, Real) { return x * Sigmoid(x); }},
    {Op::kGelu, Scale::kOperand, [](Real x, Real) { return x * std::erfc(-x / std::sqrt(2.0L)) / 2; }},
    {Op::kGeluTanh, Scale::kOperand, [](Real x, Real) { return GeluTanh(x); }},
    {Op::kLgamma, Scale::kResultOrOne, [](Real x, Real) { return std::lgamma(x); }},
    {Op::kFloor, Scale::kExact, [](Real x, Real) { return std::floor(x); }},
    {Op::kCeil, Scale::kExact, [](Real x, Real) { return std::ceil(x); }},
    {Op::kTrunc, Scale::kExact, [](Real x, Real) { return std::trunc(x); }},
    {Op::kRound, Scale::kExact, [](Real x, Real) { return std::nearbyint(x); }},
    {Op::kRelu, Scale::kExact, [](Real x, Real) { return x < 0 ? 0 : x; }},
    {Op::kStep, Scale::kExact, [](Real x, Real) { return Real(x > 0); }},
    {Op::kSign, Scale::kExact, [](Real x, Real) { return Real((x > 0) - (x < 0)); }},
    {Op::kFmod, Scale::kExact, [](Real x, Real y) { return std::fmod(x, y); }},
    {Op::kCopysign, Scale::kExact, [](Real x, Real y) { return std::copysign(x, y); }},
    {Op::kMaximum, Scale::kExact, [](Real x, Real y) { return std::isnan(x) || x >= y ? x : y; }},
    {Op::kMinimum, Scale::kExact, [](Real x, Real y) { return std::isnan(x) || x <= y ? x : y; }},
    {Op::kFmax, Scale::kExact, [](Real x, Real y) { return std::isnan(y) || x >= y ? x : y; }},
    {Op::kFmin, Scale::kExact, [](Real x, Real y) { return std::isnan(y) || x <= y ? x : y; }},
};
// clang-format on

// In units of eps times `scale`. A result may be flushed to 0 where it would be subnormal.
Real ErrorOf(DType dtype, Real got, Real want, Real scale) {
  if (Identical(got, Round(dtype, want))) return 0;
  if (want == 0 || !std::isfinite(got) || !std::isfinite(want)) return kInfinity;
  if (got == 0 && std::abs(want) < SmallestNormal(dtype)) return 0;
  return std::abs(got - want) / (Epsilon(dtype) * std::max(scale, SmallestNormal(dtype)));
}

Real ErrorOf(const Function& function, DType dtype, Real got, Real x, Real y) {
  const Real want = function.reference(x, y);
  switch (function.scale) {
    case Scale::kExact:
      return Identical(got, want) ? 0 : kInfinity;
    case Scale::kResult:
      return ErrorOf(dtype, got, want, std::abs(want));
    case Scale::kOperand:
      return ErrorOf(dtype, got, want, std::abs(x));
    default:
      return ErrorOf(dtype, got, want, 2 * std::max<Real>(std::abs(want), 1));
  }
}

// Remembers the largest error, so that a failure is reported once.
struct Worst {
  void Note(Real candidate, int64_t at) {
    if (candidate <= error) return;
    error = candidate;
    index = at;
  }

  std::string Describe(std::span<const Array> inputs, std::span<const Array> outputs) const {
    std::string text;
    for (const Array& input : inputs) text += Format("{} ", double(NumberAt(input, index)));
    text += "gives";
    for (const Array& output : outputs) text += Format(" {}", double(NumberAt(output, index)));
    return text;
  }

  Real error = 0;
  int64_t index = 0;
};

TEST_CASE("real functions keep their bounds, with the same bits at any width") {
  const Target target = EachTarget();
  const DType dtype = GENERATE(kF32, kF64);
  for (const Function& function : kFunctions) {
    const int64_t length = (function.scale == Scale::kExact ? 4 : 16) * kBatch;
    const auto inputs = SampleReals(dtype, Describe(function.op).min_inputs, length);
    const auto apply = [&](const Values& x) { return Values{ir::Elementwise(function.op, x)}; };
    const auto wide = Map(target, NativeLanes(target), inputs, apply);
    const auto scalar = Map(target, 1, inputs, apply);
    Worst worst;
    for (int64_t i = 0; i < length; ++i) {
      const Real got = NumberAt(wide[0], i);
      if (!Identical(got, NumberAt(scalar[0], i))) worst.Note(kInfinity, i);
      worst.Note(ErrorOf(function, dtype, got, NumberAt(inputs[0], i), NumberAt(inputs.back(), i)),
                 i);
    }
    CAPTURE(target.ToString(), NameOf(dtype), NameOf(function.op), worst.Describe(inputs, wide));
    CHECK(worst.error <= 8);
  }
}

TEST_CASE("pow keeps its bound when the result is near the end of the range") {
  const Target target = EachTarget();
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): tests must repeat.
  std::vector<Array> inputs = SampleReals(kF64, 2, 16 * kBatch);
  for (int64_t i = 0; i < 16 * kBatch; ++i) {
    const double x = std::uniform_real_distribution(0.5, 2.0)(random);
    inputs[0].elements<double>()[i] = x;
    inputs[1].elements<double>()[i] =
        std::uniform_real_distribution(-700.0, 700.0)(random) / std::log(x);
  }
  const auto got =
      Map(target, 4, inputs, [](const Values& x) { return Values{ir::Elementwise(Op::kPow, x)}; });
  Worst worst;
  for (int64_t i = 0; i < 16 * kBatch; ++i) {
    const Real want = std::pow(NumberAt(inputs[0], i), NumberAt(inputs[1], i));
    worst.Note(ErrorOf(kF64, NumberAt(got[0], i), want, want), i);
  }
  CAPTURE(target.ToString(), worst.Describe(inputs, got));
  CHECK(worst.error <= 8);
}

template <typename T>
T Rem(T a, T b) {
  const T remainder = std::fmod(a, b);
  return remainder != 0 && (remainder < 0) != (b < 0) ? remainder + b : remainder;
}

TEST_CASE("rem, nextafter and the helpers of folds follow their definitions") {
  const Target target = EachTarget();
  const DType dtype = GENERATE(kF32, kF64);
  const auto inputs = SampleReals(dtype, 2, 4 * kBatch);
  const auto got = Map(target, NativeLanes(target), inputs, [](const Values& x) {
    return Values{ir::Elementwise(Op::kRem, x), ir::Elementwise(Op::kNextafter, x),
                  ir::FoldCombine(FoldKind::kMax, x[0], x[1]),
                  ir::ExpOfNonPositive(-ir::Elementwise(Op::kAbs, x[0])), ir::PowI(x[0], -5)};
  });
  Worst worst;
  for (int64_t i = 0; i < 4 * kBatch; ++i) {
    const Real a = NumberAt(inputs[0], i);
    const Real b = NumberAt(inputs[1], i);
    const Real rem = dtype == kF32 ? Rem<float>(a, b) : Rem<double>(a, b);
    const Real next = dtype == kF32 ? std::nextafterf(a, b) : std::nextafter(double(a), double(b));
    const Real max = std::isunordered(a, b) ? NAN : std::max(a, b);
    const bool exact = Identical(NumberAt(got[0], i), rem) &&
                       Identical(NumberAt(got[1], i), next) &&
                       Identical(NumberAt(got[2], i) + 0.0L, max + 0.0L);
    if (!exact) worst.Note(kInfinity, i);
    const Real exp = std::exp(-std::abs(a));
    worst.Note(ErrorOf(dtype, NumberAt(got[3], i), exp, exp) / (4 + std::fmin(std::abs(a), 1e3)),
               i);
    const Real power = std::pow(a, -5.0L);
    worst.Note(ErrorOf(dtype, NumberAt(got[4], i), power, std::abs(power)) / 13, i);
  }
  CAPTURE(target.ToString(), NameOf(dtype), worst.Describe(inputs, got));
  CHECK(worst.error <= 1);
}

Complex ComplexReference(Op op, Complex z, Complex w) {
  if (op == Op::kMul) return z * w;
  if (op == Op::kDiv) return z / w;
  if (op == Op::kSqrt) return std::sqrt(z);
  if (op == Op::kExp) return std::exp(z);
  if (op == Op::kLog) return std::log(z);
  return w == Complex() ? 1 : std::exp(w * std::log(z));
}

bool IsFinite(Complex z) { return std::isfinite(z.real()) && std::isfinite(z.imag()); }
bool IsInfinite(Complex z) { return std::isinf(z.real()) || std::isinf(z.imag()); }

Real ComplexError(Op op, DType dtype, Complex got, Complex z, Complex w) {
  const Complex want = ComplexReference(op, z, w);
  // Annex G tells only whether a result is infinite, not what its other part is.
  if (IsInfinite(want) || !std::isfinite(Round(dtype, std::abs(want)))) {
    const bool is_huge = IsInfinite(got) || std::abs(got) > 1 / SmallestNormal(dtype);
    return is_huge == !std::isnan(std::abs(want)) || op == Op::kPow ? 0 : kInfinity;
  }
  Real scale = std::max(std::abs(want), SmallestNormal(dtype) / Epsilon(dtype));
  if (op == Op::kLog) scale += 1;
  if (op == Op::kPow && IsFinite(w * std::log(z))) {
    if (std::abs(w * std::log(z)) > 1e5) return 0;  // The bound allows nearly anything.
    scale *= 1 + std::abs(w * std::log(z));
  }
  return IsFinite(got) ? std::abs(got - want) / (Epsilon(dtype) * scale) : kInfinity;
}

TEST_CASE("complex functions keep their bounds and Annex G's special values") {
  const Target target = EachTarget();
  const DType dtype = GENERATE(kF32, kF64);
  for (const Op op : {Op::kMul, Op::kDiv, Op::kSqrt, Op::kExp, Op::kLog, Op::kPow}) {
    const size_t arity = Describe(op).min_inputs;
    const auto inputs = SampleReals(dtype, 2 * arity, 8 * kBatch);
    const auto got = Map(target, 4, inputs, [&](const Values& x) {
      const ir::ComplexValue operands[] = {{x[0], x[1]}, {x[x.size() - 2], x.back()}};
      const auto [re, im] = ir::ComplexElementwise(op, std::span(operands, arity));
      return Values{re, im};
    });
    Worst worst;
    for (int64_t i = 0; i < 8 * kBatch; ++i) {
      const auto at = [&](const Array* parts) {
        return Complex(NumberAt(parts[0], i), NumberAt(parts[1], i));
      };
      worst.Note(
          ComplexError(op, dtype, at(got.data()), at(inputs.data()), at(&inputs[2 * arity - 2])),
          i);
    }
    CAPTURE(target.ToString(), NameOf(dtype), NameOf(op), worst.Describe(inputs, got));
    CHECK(worst.error <= 16);
  }
}

}  // namespace
}  // namespace kiln::testing
