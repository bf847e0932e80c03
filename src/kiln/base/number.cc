#include "kiln/base/number.h"

#include <charconv>
#include <cmath>

#include "kiln/base/format.h"

namespace kiln {
namespace {

template <typename T>
std::optional<Number> ParseAs(std::string_view text) {
  T value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return value;
}

}  // namespace

std::optional<Number> ParseNumber(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  if (text == "-0") return -0.0;
  if (auto number = ParseAs<int64_t>(text)) return number;
  if (auto number = ParseAs<uint64_t>(text)) return number;
  return ParseAs<double>(text);
}

std::string ToString(const Number& number) {
  return std::visit([](auto value) { return Format("{}", value); }, number);
}

double ToDouble(const Number& number) {
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

std::optional<uint64_t> ToIntegerBits(const Number& number, DType dtype) {
  using Wide = __int128;
  if (const auto* real = std::get_if<double>(&number)) {
    if (!(std::abs(*real) <= 0x1p64) || std::trunc(*real) != *real) return std::nullopt;
  }
  const Wide value = std::visit([](auto whole) { return static_cast<Wide>(whole); }, number);
  const Wide limit = Wide{1} << (BitsOf(dtype) - (IsSigned(dtype) ? 1 : 0));
  if (value >= limit || value < (IsSigned(dtype) ? -limit : 0)) return std::nullopt;
  return static_cast<uint64_t>(value);
}

}  // namespace kiln
