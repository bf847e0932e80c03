#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kiln/cache/options.h"
#include "kiln/cache/valkey_store.h"
#include "kiln/rpc/options.h"

namespace kiln::server {

struct ServerOptions {
  std::vector<std::string> listen;  // Empty means a Unix socket that is private to the user.
  std::string metrics;              // HOST:PORT, or empty.
  std::string log_level = "info";
  SecurityOptions security;
  StoreOptions stores;
  WorkerOptions workers;
  ValkeyOptions valkey;
  // After SIGTERM: how long to go on accepting calls while balancers learn that we are leaving,
  // and then how long calls may take to finish.
  Duration drain_delay{0};
  Duration drain_timeout{120'000};
  // As ClientOptions::local_fingerprint.
  std::function<std::string(const Target&)> fingerprint;
};

// Prints its addresses on stdout once it is ready, and serves until SIGTERM or SIGINT. Call it on
// the main thread, before any other is started.
void Serve(const ServerOptions& options);

}  // namespace kiln::server
