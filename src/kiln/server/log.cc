#include "kiln/server/log.h"

#include <absl/log/globals.h>
#include <absl/log/initialize.h>
#include <absl/log/log_sink.h>
#include <absl/log/log_sink_registry.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "kiln/base/error.h"

namespace kiln::server {
namespace {

constexpr auto kLevelNames = std::to_array<std::string_view>({"debug", "info", "warning", "error"});

spdlog::level::level_enum ToSpdlog(Level level) {
  return static_cast<spdlog::level::level_enum>(spdlog::level::debug + static_cast<int>(level));
}

// Never destroyed: gRPC's threads may log while the process exits.
spdlog::logger& Logger() {
  static auto* logger =
      new spdlog::logger("kiln", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  return *logger;
}

std::string ToJsonText(const nlohmann::json& value) {
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

class GrpcSink : public absl::LogSink {
  void Send(const absl::LogEntry& entry) override {
    const bool is_error = entry.log_severity() >= absl::LogSeverity::kError;
    Log(is_error ? Level::kWarning : Level::kDebug, "grpc", {{"message", entry.text_message()}});
  }
};

}  // namespace

void StartLogging(const std::string& level) {
  const auto* name = std::ranges::find(kLevelNames, level);
  if (name == kLevelNames.end()) {
    Invalid("--log-level: expected debug, info, warning or error, not {}", Quote(level));
  }
  Logger().set_level(ToSpdlog(static_cast<Level>(name - kLevelNames.begin())));
  Logger().set_pattern(R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l",%v})",
                       spdlog::pattern_time_type::utc);
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(new GrpcSink);
}

void Log(Level level, std::string_view event, std::initializer_list<LogField> fields) {
  if (!Logger().should_log(ToSpdlog(level))) return;
  std::string text = "\"event\":" + ToJsonText(event);
  for (const LogField& field : fields) {
    const auto json = std::visit([](auto value) { return nlohmann::json(value); }, field.value);
    text += Format(",\"{}\":{}", field.name, ToJsonText(json));
  }
  Logger().log(ToSpdlog(level), spdlog::string_view_t(text));
}

}  // namespace kiln::server
