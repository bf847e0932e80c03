#include "kiln/server/telemetry.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <map>

#include "kiln/server/log.h"

namespace kiln::server {
namespace {

// By ErrorCode, from 1.
constexpr auto kFailureNames = std::to_array<std::string_view>(
    {"invalid", "fault", "incompatible", "busy", "unavailable", "denied", "internal"});
constexpr auto kStoreNames = std::to_array({NameOf(Origin::kDisk), NameOf(Origin::kShared)});
constexpr auto kRestartReasons =
    std::to_array<std::string_view>({"died", "timeout", "memory", "recycled"});

using Counters = std::map<std::string_view, prometheus::Counter*>;

double ResidentBytes() {
  double mapped_pages = 0;
  double resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * static_cast<double>(sysconf(_SC_PAGESIZE));
}

}  // namespace

struct Telemetry::Metrics : prometheus::Collectable {
  prometheus::Registry registry;
  std::function<Levels()> levels;

  // Every label exists from the start, so that rate() sees its first event.
  Counters Labelled(const std::string& name, const std::string& help, const std::string& label,
                    std::span<const std::string_view> values) {
    auto& family = prometheus::BuildCounter().Name(name).Help(help).Register(registry);
    Counters counters;
    for (const std::string_view value : values) {
      counters[value] = &family.Add({{label, std::string(value)}});
    }
    return counters;
  }

  prometheus::Gauge& Gauge(const std::string& name, const std::string& help,
                           const prometheus::Labels& labels = {}) {
    return prometheus::BuildGauge().Name(name).Help(help).Register(registry).Add(labels);
  }

  Counters requests =
      Labelled("kiln_requests_total", "Graphs answered with an artifact.", "origin", kOriginNames);
  Counters failures =
      Labelled("kiln_request_errors_total", "Requests that failed.", "cause", kFailureNames);
  Counters store_errors =
      Labelled("kiln_store_errors_total",
               "Store calls that failed, timed out or met a damaged entry.", "store", kStoreNames);
  Counters restarts =
      Labelled("kiln_worker_restarts_total", "Workers replaced.", "reason", kRestartReasons);
  prometheus::Counter& compiles = prometheus::BuildCounter()
                                      .Name("kiln_compiles_total")
                                      .Help("Graphs compiled.")
                                      .Register(registry)
                                      .Add({});
  prometheus::Histogram& compile_seconds =
      prometheus::BuildHistogram()
          .Name("kiln_compile_seconds")
          .Help("Time on a worker, failed compiles included.")
          .Register(registry)
          .Add({}, prometheus::Histogram::BucketBoundaries{0.0025, 0.005, 0.01, 0.025, 0.05, 0.1,
                                                           0.25, 0.5, 1, 2.5, 10, 30, 120});
  prometheus::Gauge& workers = Gauge("kiln_workers", "Compiles that can run at once.");
  prometheus::Gauge& in_flight = Gauge("kiln_compiles_in_flight", "Compiles running.");
  prometheus::Gauge& queue_depth = Gauge("kiln_queue_depth", "Compiles waiting for a worker.");
  prometheus::Gauge& memory_cache = Gauge("kiln_memory_cache_bytes", "Size of the memory cache.");
  prometheus::Gauge& resident =
      Gauge("process_resident_memory_bytes", "Resident memory, without the workers'.");

  std::vector<prometheus::MetricFamily> Collect() const override {
    const Levels now = levels();
    workers.Set(now.workers);
    in_flight.Set(now.compiles_in_flight);
    queue_depth.Set(static_cast<double>(now.queue_depth));
    memory_cache.Set(static_cast<double>(now.memory_cache_bytes));
    resident.Set(ResidentBytes());
    return registry.Collect();
  }
};

Telemetry::Telemetry() : metrics_(std::make_shared<Metrics>()) {}

Telemetry::~Telemetry() = default;

void Telemetry::OnAnswer(Origin origin) { metrics_->requests.at(NameOf(origin))->Increment(); }

// A thousand ranks meet each failure together, so the metric is loud and the log is not.
void Telemetry::OnFailure(const Error& error) {
  const std::string_view cause = kFailureNames[static_cast<size_t>(error.code()) - 1];
  metrics_->failures.at(cause)->Increment();
  Log(Level::kDebug, "request_failed", {{"cause", cause}, {"message", error.what()}});
}

void Telemetry::OnCompile(const KeyParts& parts, double seconds, const Error* error) {
  metrics_->compile_seconds.Observe(seconds);
  const std::string key = ToHex(parts.ToKey());
  const std::string target = parts.target.ToString();
  if (error != nullptr) {
    Log(Level::kError, "compile_failed",
        {{"key", key}, {"target", target}, {"message", error->what()}});
    return;
  }
  metrics_->compiles.Increment();
  Log(Level::kInfo, "compiled", {{"key", key}, {"target", target}, {"seconds", seconds}});
}

void Telemetry::OnStoreError(Origin store, const std::string& message) {
  metrics_->store_errors.at(NameOf(store))->Increment();
  Log(Level::kWarning, "store_error", {{"store", NameOf(store)}, {"message", message}});
}

void Telemetry::OnWorkerRestart(std::string_view reason) {
  metrics_->restarts.at(reason)->Increment();
  Log(reason == "recycled" ? Level::kInfo : Level::kWarning, "worker_restart",
      {{"reason", reason}});
}

Telemetry::Endpoint Telemetry::Expose(const std::string& address, const std::string& fingerprint,
                                      std::function<Levels()> levels) {
  metrics_->levels = std::move(levels);
  metrics_->Gauge("kiln_build_info", "The compiler.", {{"fingerprint", fingerprint}}).Set(1);
  // The HTTP server takes only numeric addresses.
  const bool is_local = address.starts_with("localhost:");
  const std::string numeric = is_local ? "127.0.0.1" + address.substr(address.find(':')) : address;
  try {
    const auto exposer = std::make_shared<prometheus::Exposer>(numeric);
    exposer->RegisterCollectable(metrics_);
    return {exposer->GetListeningPorts().at(0), exposer};
  } catch (const std::exception&) {
    Fail(ErrorCode::kUnavailable, "--metrics: cannot listen on {}; is it a free IP:PORT of ours?",
         Quote(address));
  }
}

}  // namespace kiln::server
