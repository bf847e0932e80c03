#include "kiln/cli/flags.h"

#include <cctype>
#include <ranges>

namespace kiln::cli {

std::string Flag::Variable() const {
  std::string variable = "KILN_";
  for (const char c : name.substr(2))
    variable += c == '-' ? '_' : static_cast<char>(std::toupper(c));
  return variable;
}

std::string ShowSetting(const std::string& value) { return value; }

std::string ShowSetting(int value) { return std::to_string(value); }

std::string ShowSetting(Duration value) {
  return Format("{}", std::chrono::duration<double>(value).count());
}

std::string ShowSetting(ByteSize value) {
  constexpr uint64_t kMebibyte = 1 << 20;
  return value.bytes % kMebibyte == 0 ? Format("{}MiB", value.bytes / kMebibyte)
                                      : std::to_string(value.bytes);
}

std::vector<std::string> SplitAtCommas(const std::vector<std::string>& texts) {
  std::vector<std::string> items;
  for (const std::string& text : texts) {
    for (const auto item : std::views::split(text, ','))
      items.emplace_back(item.begin(), item.end());
  }
  return items;
}

}  // namespace kiln::cli
