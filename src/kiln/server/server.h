#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kiln/cache/options.h"
#include "kiln/cache/quotas.h"
#include "kiln/cache/valkey_store.h"
#include "kiln/rpc/options.h"

namespace kiln::server {

struct TraceOptions {
  bool enabled = true;
  bool for_strangers = false;  // Callers over TCP that have no credential.
  ByteSize quota{128 << 20};   // For each credential, in each store.
};

struct ServerOptions {
  std::vector<std::string> listen;  // Empty means a Unix socket that is private to the user.
  std::string metrics;              // HOST:PORT, or empty.
  std::string log_level = "info";
  SecurityOptions security;
  std::vector<std::string> operators;  // The teams that may purge.
  Quotas quotas;
  // What connections may hold, with the requests that they are receiving or awaiting answers to.
  ByteSize network_memory{1 << 30};
  StoreOptions stores;
  WorkerOptions workers;
  ValkeyOptions valkey;
  TraceOptions traces;
  // After SIGTERM: how long to go on accepting calls while balancers learn that we are leaving,
  // and then how long calls may take to finish.
  Duration drain_delay{0};
  Duration drain_timeout{120'000};
  // As ClientOptions::local_fingerprint.
  std::function<std::string(const Target&)> fingerprint;

  // For the log: each option with its value, and each KILN_ variable that is no option's.
  std::vector<std::pair<std::string, std::string>> settings;
  struct UnknownVariable {
    std::string name;
    std::string nearest;  // May be empty.
  };
  std::vector<UnknownVariable> unknown_variables;
};

// Prints its addresses on stdout once it is ready, and serves until SIGTERM or SIGINT. Call it on
// the main thread, before any other is started.
void Serve(const ServerOptions& options);

}  // namespace kiln::server
