#pragma once

#include <functional>
#include <memory>
#include <string>

#include "kiln/cache/observer.h"

namespace kiln::server {

// Turns what happens in a server into Prometheus metrics and log lines. Thread-safe.
class Telemetry : public CacheObserver {
 public:
  Telemetry();
  ~Telemetry() override;

  void OnAnswer(Origin origin);
  void OnFailure(const Error& error);
  void OnCompile(const KeyParts& parts, double seconds, const Error* error) override;
  void OnStoreError(Origin store, const std::string& message) override;
  void OnWorkerRestart(std::string_view reason) override;

  struct Levels {
    int workers = 0;
    int compiles_in_flight = 0;
    size_t queue_depth = 0;
    size_t memory_cache_bytes = 0;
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
};

}  // namespace kiln::server
