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
#include <mutex>

#include "kiln/server/log.h"
#include "kiln/server/socket.h"

namespace kiln::server {
namespace {

// By ErrorCode, from 1.
constexpr auto kFailureNames = std::to_array<std::string_view>(
    {"invalid", "fault", "incompatible", "busy", "unavailable", "denied", "internal"});
constexpr auto kStoreNames = std::to_array({NameOf(Origin::kDisk), NameOf(Origin::kShared)});
constexpr auto kRestartReasons =
    std::to_array<std::string_view>({"died", "stalled", "timeout", "memory", "recycled"});
constexpr auto kClaimOutcomes = std::to_array<std::string_view>(
    {"memory", "disk", "shared", "joined", "leased", "unleased", "refused"});
constexpr auto kTraceOutcomes = std::to_array<std::string_view>({"stored", "unstored", "given_up"});
constexpr auto kFileNames = std::to_array<std::string_view>({"token-file", "tls-cert", "tls-ca"});
// An authority may give each pod a name of its own. Teams past this many share the label "other".
constexpr size_t kMaxTeams = 1000;

using Counters = std::map<std::string_view, prometheus::Counter*>;
using Histograms = std::map<std::string_view, prometheus::Histogram*>;
using Buckets = prometheus::Histogram::BucketBoundaries;

const Buckets kWaitBuckets{0.0001, 0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 60, 120};

struct TeamCounters {
  prometheus::Counter& requests;
  prometheus::Counter& failures;
  prometheus::Counter& compile_seconds;
};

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

  prometheus::Family<prometheus::Counter>& CounterFamily(const std::string& name,
                                                         const std::string& help) {
    return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
  }

  prometheus::Family<prometheus::Gauge>& GaugeFamily(const std::string& name,
                                                     const std::string& help) {
    return prometheus::BuildGauge().Name(name).Help(help).Register(registry);
  }

  // Every label exists from the start, so that rate() sees its first event.
  Counters Labelled(const std::string& name, const std::string& help, const std::string& label,
                    std::span<const std::string_view> values) {
    auto& family = CounterFamily(name, help);
    Counters counters;
    for (const std::string_view value : values) {
      counters[value] = &family.Add({{label, std::string(value)}});
    }
    return counters;
  }

  Histograms Waits(const std::string& name, const std::string& help, const std::string& label,
                   std::span<const std::string_view> values) {
    auto& family = prometheus::BuildHistogram().Name(name).Help(help).Register(registry);
    Histograms histograms;
    for (const std::string_view value : values) {
      histograms[value] = &family.Add({{label, std::string(value)}}, kWaitBuckets);
    }
    return histograms;
  }

  prometheus::Gauge& Gauge(const std::string& name, const std::string& help) {
    return GaugeFamily(name, help).Add({});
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
  Counters reload_failures =
      Labelled("kiln_reload_failures_total", "Times that a file of credentials went bad.", "file",
               kFileNames);
  Counters trace_claims = Labelled("kiln_trace_claims_total", "Claims of a trace that ended.",
                                   "outcome", kClaimOutcomes);
  Counters traces = Labelled("kiln_traces_total", "Traces that clients put or gave up.", "outcome",
                             kTraceOutcomes);
  Histograms request_seconds = Waits(
      "kiln_request_seconds", "From a graph's arrival to its artifact.", "origin", kOriginNames);
  Histograms store_seconds =
      Waits("kiln_store_seconds", "Store calls that ended.", "store", kStoreNames);
  prometheus::Counter& compiles = CounterFamily("kiln_compiles_total", "Graphs compiled.").Add({});
  prometheus::Counter& abandoned =
      CounterFamily("kiln_abandoned_total", "Graphs dropped because their caller left.").Add({});
  prometheus::Counter& trace_bytes =
      CounterFamily("kiln_trace_bytes_total", "Bytes of the traces that clients put.").Add({});
  prometheus::Counter& dropped_lines =
      CounterFamily("kiln_log_lines_dropped_total", "Lines that stderr did not take.").Add({});
  prometheus::Histogram& compile_seconds =
      prometheus::BuildHistogram()
          .Name("kiln_compile_seconds")
          .Help("Time on a worker, failed compiles included.")
          .Register(registry)
          .Add({}, Buckets{0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120});
  prometheus::Gauge& workers = Gauge("kiln_workers", "Compiles that can run at once.");
  prometheus::Gauge& in_flight = Gauge("kiln_compiles_in_flight", "Compiles running.");
  prometheus::Gauge& queue_depth = Gauge("kiln_queue_depth", "Compiles waiting for a worker.");
  prometheus::Gauge& memory_cache = Gauge("kiln_memory_cache_bytes", "Size of the memory cache.");
  prometheus::Gauge& resident =
      Gauge("process_resident_memory_bytes", "Resident memory, without the workers'.");
  prometheus::Gauge& ready = Gauge("kiln_ready", "1 while the health check passes.");
  prometheus::Gauge& connections = Gauge("kiln_connections", "Clients' open connections.");
  prometheus::Gauge& max_connections = Gauge("kiln_max_connections", "More are refused.");
  prometheus::Family<prometheus::Gauge>& expiries = GaugeFamily(
      "kiln_certificate_expiry_timestamp_seconds", "When the certificate in service expires.");
  prometheus::Family<prometheus::Gauge>& flawed_files =
      GaugeFamily("kiln_reload_failing", "1 while a file of credentials is bad.");

  prometheus::Family<prometheus::Counter>& team_requests =
      CounterFamily("kiln_team_requests_total", "Graphs answered with an artifact.");
  prometheus::Family<prometheus::Counter>& team_failures =
      CounterFamily("kiln_team_request_errors_total", "Requests that failed.");
  prometheus::Family<prometheus::Counter>& team_seconds =
      CounterFamily("kiln_team_compile_seconds_total", "Time on workers.");
  std::map<std::string, TeamCounters> teams;
  std::mutex teams_mutex;
  mutable std::mutex scrape_mutex;

  TeamCounters Team(const std::string& name) {
    const std::scoped_lock lock(teams_mutex);
    if (const auto known = teams.find(name); known != teams.end()) return known->second;
    const std::string label = teams.size() < kMaxTeams ? name : "other";
    const prometheus::Labels labels{{"team", label}};
    const TeamCounters counters{team_requests.Add(labels), team_failures.Add(labels),
                                team_seconds.Add(labels)};
    return teams.emplace(label, counters).first->second;
  }

  std::vector<prometheus::MetricFamily> Collect() const override {
    const std::scoped_lock lock(scrape_mutex);
    const Levels now = levels();
    workers.Set(now.workers);
    in_flight.Set(now.compiles_in_flight);
    queue_depth.Set(static_cast<double>(now.queue_depth));
    memory_cache.Set(static_cast<double>(now.memory_cache_bytes));
    connections.Set(now.connections);
    max_connections.Set(now.max_connections);
    dropped_lines.Increment(static_cast<double>(DroppedLogLines()) - dropped_lines.Value());
    resident.Set(ResidentBytes());
    return registry.Collect();
  }
};

Telemetry::Telemetry() : metrics_(std::make_shared<Metrics>()) {
  for (const std::string_view file : kFileNames)
    metrics_->flawed_files.Add({{"file", std::string(file)}});
}

Telemetry::~Telemetry() = default;

void Telemetry::OnAnswer(const std::string& team, Origin origin, double seconds) {
  metrics_->requests.at(NameOf(origin))->Increment();
  metrics_->request_seconds.at(NameOf(origin))->Observe(seconds);
  metrics_->Team(team).requests.Increment();
}

// A thousand ranks meet each failure together, so the metric is loud and the log is not.
void Telemetry::OnFailure(const std::string& team, const Error& error) {
  const std::string_view cause = kFailureNames[static_cast<size_t>(error.code()) - 1];
  metrics_->failures.at(cause)->Increment();
  if (!team.empty()) metrics_->Team(team).failures.Increment();
  Log(Level::kDebug, "request_failed",
      {{"team", team}, {"cause", cause}, {"message", error.what()}});
}

void Telemetry::OnAbandoned() { metrics_->abandoned.Increment(); }

void Telemetry::OnCompile(const KeyParts& parts, const std::string& team, double seconds,
                          const Error* error) {
  metrics_->compile_seconds.Observe(seconds);
  metrics_->Team(team).compile_seconds.Increment(seconds);
  const std::string key = ToHex(parts.ToKey());
  const std::string target = parts.target.ToString();
  if (error != nullptr) {
    if (error->code() == ErrorCode::kUnavailable) ++worker_mishaps_;
    Log(Level::kError, "compile_failed",
        {{"key", key}, {"target", target}, {"team", team}, {"message", error->what()}});
    return;
  }
  metrics_->compiles.Increment();
  Log(Level::kInfo, "compiled",
      {{"key", key}, {"target", target}, {"team", team}, {"seconds", seconds}});
}

void Telemetry::OnStoreCall(Origin store, double seconds) {
  metrics_->store_seconds.at(NameOf(store))->Observe(seconds);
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

void Telemetry::OnTraceClaim(std::string_view outcome) {
  metrics_->trace_claims.at(outcome)->Increment();
}

void Telemetry::OnTracePut(const TraceName& name, const std::string& team, size_t bytes,
                           bool stored) {
  metrics_->traces.at(stored ? "stored" : "unstored")->Increment();
  metrics_->trace_bytes.Increment(static_cast<double>(bytes));
  Log(stored ? Level::kInfo : Level::kWarning, stored ? "trace_stored" : "trace_unstored",
      {{"key", ToHex(name.key)},
       {"owner", ToHex(name.owner)},
       {"team", team},
       {"bytes", static_cast<double>(bytes)}});
}

void Telemetry::OnTraceGivenUp(const TraceName& name, const std::string& team) {
  metrics_->traces.at("given_up")->Increment();
  Log(Level::kInfo, "trace_given_up",
      {{"key", ToHex(name.key)}, {"owner", ToHex(name.owner)}, {"team", team}});
}

void Telemetry::OnReload(std::string_view file, const std::string& flaw) {
  metrics_->flawed_files.Add({{"file", std::string(file)}}).Set(flaw.empty() ? 0 : 1);
  if (flaw.empty()) return Log(Level::kInfo, "reloaded", {{"file", file}});
  metrics_->reload_failures.at(file)->Increment();
  Log(Level::kError, "reload_failed", {{"file", file}, {"message", flaw}});
}

void Telemetry::SetExpiry(std::string_view file, time_t expiry) {
  metrics_->expiries.Add({{"file", std::string(file)}}).Set(static_cast<double>(expiry));
}

void Telemetry::SetReady(bool ready) { metrics_->ready.Set(ready ? 1 : 0); }

Telemetry::Endpoint Telemetry::Expose(const std::string& address, const std::string& fingerprint,
                                      std::function<Levels()> levels) {
  metrics_->levels = std::move(levels);
  metrics_->GaugeFamily("kiln_build_info", "The compiler.")
      .Add({{"fingerprint", fingerprint}})
      .Set(1);
  const std::string numeric = WithNumericHost(address);  // The HTTP server takes no other.
  try {
    // A scraper that stalls holds one of its two threads for no longer than this.
    const auto exposer = std::make_shared<prometheus::Exposer>(std::vector<std::string>{
        "listening_ports", numeric, "num_threads", "2", "request_timeout_ms", "3000"});
    exposer->RegisterCollectable(metrics_);
    return {exposer->GetListeningPorts().at(0), exposer};
  } catch (const std::exception&) {
    Fail(ErrorCode::kUnavailable, "--metrics: cannot listen on {}; is it a free HOST:PORT of ours?",
         Quote(address));
  }
}

}  // namespace kiln::server
