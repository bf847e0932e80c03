#pragma once

#include "kiln/cache/trace_cache.h"
#include "kiln/client/options.h"
#include "kiln/client/trace_keeper.h"

namespace kiln::client {

class Replicas;

// The owners under which a node's disk keeps traces. Each service and credential has its own.
struct NodeOwners {
  static constexpr Digest kLocal{};  // With no server.

  // `replicas` is null with no server, and both owners are then kLocal.
  NodeOwners(const ClientOptions& options, Replicas* replicas);

  // Copies of what the service has, and what was traced while it was out.
  Digest served = kLocal;
  // What was traced while it refused us. An operator who turns traces off means the copies too.
  Digest refused = kLocal;
};

// Traces in the disk cache. A lease is a file lock.
class DiskTraces : public TraceKeeper {
 public:
  explicit DiskTraces(const StoreOptions& options);

  TraceAnswer Ask(const TraceName& name, const TraceQuery& query,
                  const OnTraceWait& on_wait) override;
  void Put(const TraceName& name, std::string_view trace) override;
  void GiveUp(const TraceName& name, const std::string& claimant) override;
  void Remove(const TraceName& name);

 private:
  CacheObserver unobserved_;  // Kernels warn of the same folder.
  TraceCache cache_;
};

}  // namespace kiln::client
