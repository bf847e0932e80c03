#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace kiln {

using Duration = std::chrono::milliseconds;

// A size, which a user may write as 4096, 512MiB or 4G.
struct ByteSize {
  uint64_t bytes = 0;
};

// Each reads an option's text into `value`, or throws kInvalid naming `source`.
void ParseSetting(std::string_view source, std::string_view text, std::string& value);
void ParseSetting(std::string_view source, std::string_view text, bool& value);
void ParseSetting(std::string_view source, std::string_view text, int& value);       // From 0.
void ParseSetting(std::string_view source, std::string_view text, Duration& value);  // Seconds.
void ParseSetting(std::string_view source, std::string_view text, ByteSize& value);

// An environment variable's text. An empty one counts as unset.
std::optional<std::string> Environment(const std::string& variable);

// The default of an option that the environment can set.
template <typename T = std::string>
T Setting(const std::string& variable, T fallback = {}) {
  if (const auto text = Environment(variable)) ParseSetting(variable, *text, fallback);
  return fallback;
}

}  // namespace kiln
