#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <variant>

namespace kiln::server {

enum class Level : uint8_t { kDebug, kInfo, kWarning, kError };

struct LogField {
  std::string_view name;
  std::variant<std::string_view, double> value;
};

// Sends our log and gRPC's to stderr, one JSON object to a line. Throws kInvalid unless `level` is
// debug, info, warning or error.
void StartLogging(const std::string& level);

void Log(Level level, std::string_view event, std::initializer_list<LogField> fields = {});

}  // namespace kiln::server
