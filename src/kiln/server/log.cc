#include "kiln/server/log.h"

#include <absl/log/globals.h>
#include <absl/log/initialize.h>
#include <absl/log/log_sink.h>
#include <absl/log/log_sink_registry.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <nlohmann/json.hpp>

#include "kiln/base/error.h"
#include "kiln/cache/task_runner.h"

namespace kiln::server {
namespace {

constexpr auto kLevelNames = std::to_array<std::string_view>({"debug", "info", "warning", "error"});
constexpr size_t kMaxUnwrittenBytes = 4 << 20;
constexpr Duration kLongestWait(1'000);

std::atomic<Level> threshold = Level::kInfo;
std::atomic<size_t> unwritten_bytes = 0;
std::atomic<uint64_t> dropped_lines = 0;

// Never destroyed: gRPC's threads may log while the process exits.
TaskRunner& Writer() {
  static auto* writer = new TaskRunner(1);
  return *writer;
}

// Not through stdio, whose lock a stalled write would hold while the process tries to exit.
bool WriteLine(std::string_view line) {
  while (!line.empty()) {
    const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
    if (written >= 0) {
      line.remove_prefix(written);
    } else if (pollfd stream{STDERR_FILENO, POLLOUT}; errno != EAGAIN || poll(&stream, 1, -1) < 0) {
      return false;
    }
  }
  return true;
}

class GrpcSink : public absl::LogSink {
  void Send(const absl::LogEntry& entry) override {
    const bool is_error = entry.log_severity() >= absl::LogSeverity::kError;
    Log(is_error ? Level::kWarning : Level::kDebug, "grpc", {{"message", entry.text_message()}});
  }
};

}  // namespace

Logging::Logging(const std::string& level) {
  const auto* name = std::ranges::find(kLevelNames, level);
  if (name == kLevelNames.end()) {
    Invalid("--log-level: expected debug, info, warning or error, not {}", Quote(level));
  }
  Writer();
  threshold = static_cast<Level>(name - kLevelNames.begin());
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(new GrpcSink);
}

void Log(Level level, std::string_view event, const std::vector<LogField>& fields) {
  if (level < threshold) return;
  const auto now = std::chrono::floor<Duration>(std::chrono::system_clock::now());
  nlohmann::ordered_json object{{"time", Format("{:%FT%T}Z", now)},
                                {"level", kLevelNames[static_cast<size_t>(level)]},
                                {"event", event}};
  for (const LogField& field : fields) {
    std::visit([&](auto value) { object[field.name] = value; }, field.value);
  }
  std::string line = object.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
  if (unwritten_bytes > kMaxUnwrittenBytes) {
    ++dropped_lines;
    return;
  }
  unwritten_bytes += line.size();
  Writer().Post([line = std::move(line)] {
    if (!WriteLine(line)) ++dropped_lines;
    unwritten_bytes -= line.size();
  });
}

void AwaitLog() {
  const auto written = std::make_shared<std::promise<void>>();
  Writer().Post([written] { written->set_value(); });
  written->get_future().wait_for(kLongestWait);
}

uint64_t DroppedLogLines() { return dropped_lines; }

}  // namespace kiln::server
