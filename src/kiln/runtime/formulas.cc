#include "kiln/runtime/formulas.h"

#include <algorithm>
#include <bit>
#include <optional>

namespace kiln {
namespace {

std::optional<int64_t> Divide(int64_t a, int64_t b, bool round_up) {
  if (b == 0) return 0;
  if (a == INT64_MIN && b == -1) return std::nullopt;
  const int64_t truncated = a / b;
  const bool positive = (a < 0) == (b < 0);
  if (a % b == 0 || positive != round_up) return truncated;
  return round_up ? truncated + 1 : truncated - 1;
}

}  // namespace

std::optional<int64_t> Evaluate(const Formula& formula, std::span<const int64_t> table) {
  using enum Formula::Op;
  if (formula.op == kConstant) return formula.a;
  const int64_t a = table[formula.a];
  const int64_t b = table[formula.b];
  int64_t result = 0;
  switch (formula.op) {
    case kAdd:
      return __builtin_add_overflow(a, b, &result) ? std::nullopt : std::optional(result);
    case kMul:
      return __builtin_mul_overflow(a, b, &result) ? std::nullopt : std::optional(result);
    case kFloorDiv:
    case kCeilDiv:
      return Divide(a, b, formula.op == kCeilDiv);
    case kMin:
      return std::min(a, b);
    case kMax:
      return std::max(a, b);
    case kLessEqual:
      return a <= b ? 1 : 0;
    case kCeilLog2:
      return a < 2 ? 0 : std::bit_width(static_cast<uint64_t>(a - 1));
    case kShiftLeft:
      if (b < 0 || b > 62) return std::nullopt;
      return __builtin_mul_overflow(a, int64_t{1} << b, &result) ? std::nullopt
                                                                 : std::optional(result);
    case kConstant:
      break;
  }
  return std::nullopt;
}

bool EvaluateFormulas(const Plan& plan, std::span<int64_t> table) {
  size_t slot = plan.symbol_count;
  for (const Formula& formula : plan.formulas) {
    const std::optional<int64_t> value = Evaluate(formula, table);
    if (!value) return false;
    table[slot++] = *value;
  }
  return true;
}

}  // namespace kiln
