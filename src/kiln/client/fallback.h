#pragma once

#include "kiln/client/job.h"
#include "kiln/client/service.h"
#include "kiln/client/source.h"

namespace kiln::client {

// While it lasts, graphs go straight to the local compiler.
struct Outage {
  Error cause;
  Target target;
  Clock::time_point probe_from;  // It lasts at least until then.
};

// Compiles on this node when the service cannot be used, and finds out when it can again.
// Thread-safe.
class Fallback {
 public:
  Fallback(const ClientOptions& options, Replicas& replicas, Job& job, Warn warn);

  // Reports each of `order.left`. A success begins the outage, if it has not begun.
  void Compile(const Order& order, const Outage& outage, const Client::OnResult& on_result);
  uint64_t count() const { return count_; }

  // The local compiler's. Empty if there is none, or if it may not be used.
  std::string Fingerprint(const Target& target);
  bool HasOwnBuild(const Target& target);
  // Job::Reconsider, with more patience if the job can compile with its own build meanwhile.
  Job::Fate Reconsider(const std::string& lost, const Census& census, const Target& target);

  void Begin(const Outage& outage);
  std::optional<Outage> outage();
  // The same, for a graph that is about to be compiled. It may take a look at the service.
  std::optional<Outage> OutageFor(const Target& target);
  // Ends the outage if the job can be served. It waits for the service, so call it in the
  // background.
  void Probe();

 private:
  LocalSource& local();
  void End();

  const ClientOptions& options_;
  Replicas& replicas_;
  Job& job_;
  const Warn warn_;
  std::atomic<uint64_t> count_ = 0;
  std::mutex mutex_;
  std::optional<Outage> outage_;
  std::unique_ptr<LocalSource> local_;
};

}  // namespace kiln::client
