#include "kiln/base/format.h"

namespace kiln {

std::string FormatArguments(std::string_view pattern, std::format_args arguments) {
  return std::vformat(pattern, arguments);
}

std::string Join(std::span<const std::string> parts, std::string_view separator) {
  std::string text;
  for (const std::string& part : parts) text.append(text.empty() ? "" : separator).append(part);
  return text;
}

std::string Quote(std::string_view text) {
  constexpr size_t kLongest = 200;
  std::string quoted = "'";
  for (const unsigned char byte : text.substr(0, kLongest)) {
    const bool is_control = byte < ' ' || byte == 0x7f;
    quoted += is_control ? Format("\\x{:02x}", byte) : std::string(1, static_cast<char>(byte));
  }
  return quoted + (text.size() > kLongest ? "...'" : "'");
}

}  // namespace kiln
