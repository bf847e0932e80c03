#pragma once

#include "kiln/client/disk_traces.h"
#include "kiln/client/service_traces.h"
#include "kiln/client/trace_lease.h"

namespace kiln::client {

struct TraceClaim {
  EntryPtr trace;  // Null for a miss.
  Origin origin = Origin::kJoined;
  std::string trouble;                // A phrase for the user's report, if anything went wrong.
  std::unique_ptr<TraceLease> lease;  // Other claimants wait while it lives.
};

// Where a client keeps traces: on the service, and on this node's disk when that cannot be used.
// The service is asked first, so that a run always warms it and a purge there reaches every node.
// Trouble with storage is never an error. Thread-safe.
class Traces {
 public:
  // `replicas` is null with no server.
  Traces(const ClientOptions& options, Replicas* replicas);

  // Waits while another claimant holds the lease, up to `options.trace_wait`.
  TraceClaim Claim(const Key& key, const OnTraceWait& on_wait = [] {});
  // Needs no lease. Returns the trouble, if any.
  std::string Put(const Key& key, std::string_view trace);

 private:
  TraceClaim ClaimFrom(TraceKeeper& keeper, const TraceName& name, Clock::time_point deadline,
                       const OnTraceWait& on_wait);
  std::string PutOnDisk(const TraceName& name, std::string_view trace);

  const ClientOptions& options_;
  Replicas* const replicas_;
  std::optional<ServiceTraces> service_;
  std::optional<DiskTraces> disk_;
};

}  // namespace kiln::client
