#pragma once

#include <format>
#include <span>
#include <string>
#include <string_view>

namespace kiln {

std::string FormatArguments(std::string_view pattern, std::format_args arguments);

// std::format, with its machinery compiled once instead of in every file.
template <typename... Args>
std::string Format(std::format_string<const Args&...> pattern, const Args&... arguments) {
  return FormatArguments(pattern.get(), std::make_format_args(arguments...));
}

std::string Join(std::span<const std::string> parts, std::string_view separator = ", ");

// A user's text, quoted, escaped and shortened so that it fits in a one-line message.
std::string Quote(std::string_view text);

}  // namespace kiln
