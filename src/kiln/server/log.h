#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace kiln::server {

enum class Level : uint8_t { kDebug, kInfo, kWarning, kError };

struct LogField {
  std::string_view name;
  std::variant<std::string_view, double> value;
};

// Never waits for stderr. If its reader stalls, lines are kept up to a bound, and then dropped.
void Log(Level level, std::string_view event, const std::vector<LogField>& fields = {});
// Waits until the lines so far are written, but no more than a second.
void AwaitLog();
uint64_t DroppedLogLines();

// Sends our log and gRPC's to stderr, one JSON object to a line. There is one for a
// process.
class Logging {
 public:
  // Throws kInvalid unless `level` is debug, info, warning or error.
  explicit Logging(const std::string& level);
  ~Logging() { AwaitLog(); }
};

}  // namespace kiln::server
