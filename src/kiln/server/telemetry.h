#pragma once

#include <atomic>
#include <ctime>
#include <functional>
#include <memory>
#include <string>

#include "kiln/cache/observer.h"
#include "kiln/cache/trace.h"

namespace kiln::server {

// Turns what happens in a server into Prometheus metrics and log lines. Thread-safe.
class Telemetry : public CacheObserver {
 public:
  Telemetry();
  ~Telemetry() override;

  void OnAnswer(const std::string& team, Origin origin, double seconds);
  // `team` is empty if the caller did not get in.
  void OnFailure(const std::string& team, const Error& error);
  void OnAbandoned();
  void OnCompile(const KeyParts& parts, const std::string& team, double seconds,
                 const Error* error) override;
  void OnStoreCall(Origin store, double seconds) override;
  void OnStoreError(Origin store, const std::string& message) override;
  void OnWorkerRestart(std::string_view reason) override;
  // `outcome` is a hit's origin, or "leased", "unleased" or "refused".
  void OnTraceClaim(std::string_view outcome);
  void OnTracePut(const TraceName& name, const std::string& team, size_t bytes, bool stored);
  void OnTraceGivenUp(const TraceName& name, const std::string& team);
  // When what is wrong with a file of credentials changes. `flaw` is empty once nothing is.
  void OnReload(std::string_view file, const std::string& flaw);

  void SetExpiry(std::string_view file, time_t expiry);
  void SetReady(bool ready);

  // Counts the events that cast doubt on this machine's workers.
  uint64_t worker_mishaps() const { return worker_mishaps_; }

  struct Levels {
    int workers = 0;
    int compiles_in_flight = 0;
    size_t queue_depth = 0;
    size_t memory_cache_bytes = 0;
    int connections = 0;
    int max_connections = 0;
  };
  struct Endpoint {
    int port = 0;
    std::shared_ptr<void> server;  // Serves until it is dropped.
  };
  // Serves /metrics at HOST:PORT, calling `levels` for each scrape.
  Endpoint Expose(const std::string& address, const std::string& fingerprint,
                  std::function<Levels()> levels);

 private:
  struct Metrics;
  std::shared_ptr<Metrics> metrics_;
  std::atomic<uint64_t> worker_mishaps_ = 0;
};

}  // namespace kiln::server
