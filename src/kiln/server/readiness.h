#pragma once

#include <future>
#include <memory>
#include <string>

#include "kiln/cache/pipeline/pipeline.h"
#include "kiln/server/gatekeeper.h"
#include "kiln/server/telemetry.h"

namespace kiln::server {

// Keeps the credentials fresh, and finds out whether the replica can serve: a client can get in,
// and a worker can compile. A busy replica is not a sick one. It is for one thread.
class Readiness {
 public:
  Readiness(Pipeline& pipeline, std::shared_ptr<Gatekeeper> gatekeeper, Telemetry& telemetry);

  // Call it several times a second. It never blocks: it starts checks, and takes in those that
  // have ended.
  bool Check();

 private:
  void ReloadCredentials();
  void ProbeWorkers();

  Pipeline& pipeline_;
  const std::shared_ptr<Gatekeeper> gatekeeper_;
  Telemetry& telemetry_;
  std::string trouble_;

  TaskRunner reloader_;
  std::future<Gatekeeper::Flaws> reload_;
  Clock::time_point reloaded_at_ = Clock::now();
  Gatekeeper::Flaws flaws_;

  std::future<Pipeline::Answer> probe_;
  Clock::time_point probed_at_ = Clock::now();
  uint64_t mishaps_before_probe_ = 0;
  std::string worker_trouble_;
};

}  // namespace kiln::server
