#include "kiln/base/setting.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>

#include "kiln/base/error.h"

namespace kiln {
namespace {

// Takes a number that is not negative off the front of `text`.
template <typename T>
std::optional<T> TakeNumber(std::string_view& text) {
  T number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || !(number >= 0)) return std::nullopt;
  text = std::string_view(end, text.end());
  return number;
}

std::string Lowercase(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

std::optional<double> BytesIn(const std::string& unit) {
  if (unit.empty() || unit == "b") return 1;
  const size_t power = std::string_view("kmgt").find(unit[0]);
  const std::string rest = unit.substr(1);
  if (power == std::string_view::npos) return std::nullopt;
  if (rest == "b") return std::pow(1000, power + 1);
  if (rest.empty() || rest == "i" || rest == "ib") return std::pow(1024, power + 1);
  return std::nullopt;
}

}  // namespace

void ParseSetting(std::string_view /*source*/, std::string_view text, std::string& value) {
  value = text;
}

void ParseSetting(std::string_view source, std::string_view text, bool& value) {
  const std::string word = Lowercase(text);
  value = word == "1" || word == "true" || word == "yes" || word == "on";
  if (!value && word != "0" && word != "false" && word != "no" && word != "off") {
    Invalid("{}: expected 1 or 0, not {}", source, Quote(text));
  }
}

void ParseSetting(std::string_view source, std::string_view text, int& value) {
  std::string_view rest = text;
  const auto number = TakeNumber<int>(rest);
  if (!number || !rest.empty()) Invalid("{}: expected a count, not {}", source, Quote(text));
  value = *number;
}

void ParseSetting(std::string_view source, std::string_view text, Duration& value) {
  constexpr double kYearInSeconds = 365 * 24 * 3600;
  std::string_view unit = text;
  const auto seconds = TakeNumber<double>(unit);
  if (!seconds || *seconds > kYearInSeconds || !(unit.empty() || unit == "s")) {
    Invalid("{}: expected seconds, such as 30 or 0.5, not {}", source, Quote(text));
  }
  value = Duration(std::llround(*seconds * 1000));
}

void ParseSetting(std::string_view source, std::string_view text, ByteSize& value) {
  std::string_view unit = text;
  const auto count = TakeNumber<double>(unit);
  const auto scale = BytesIn(Lowercase(unit));
  if (!count || !scale || *count * *scale > 0x1p60) {
    Invalid("{}: expected a size, such as 512MiB or 4GiB, not {}", source, Quote(text));
  }
  value.bytes = static_cast<uint64_t>(*count * *scale);
}

std::optional<std::string> Environment(const std::string& variable) {
  const char* text = std::getenv(variable.c_str());
  if (text == nullptr || *text == '\0') return std::nullopt;
  return text;
}

}  // namespace kiln
