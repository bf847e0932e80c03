#include "kiln/client/traces.h"

#include <random>

namespace kiln::client {
namespace {

using State = TraceAnswer::State;

constexpr const char* kNoDisk = "the disk cache is off";

bool IsRefusal(const TraceTrouble& trouble) { return trouble.code() == ErrorCode::kDenied; }

}  // namespace

Traces::Traces(const ClientOptions& options, Replicas* replicas)
    : options_(options), replicas_(replicas) {
  if (replicas != nullptr) service_.emplace(options, *replicas);
  if (options.stores.disk_cache.bytes > 0 && !(service_ && options.always_ask)) {
    disk_.emplace(options.stores);
  }
}

TraceClaim Traces::Claim(const Key& key, const OnTraceWait& on_wait) {
  const Clock::time_point deadline = Clock::now() + options_.trace_wait;
  const NodeOwners owners(options_, replicas_);
  TraceName name{owners.served, key};
  std::string cause;
  if (service_) {
    try {
      TraceClaim claim = ClaimFrom(*service_, name, deadline, on_wait);
      if (claim.trace) PutOnDisk(name, claim.trace->artifact);
      if (!claim.trace && disk_) disk_->Remove(name);
      return claim;
    } catch (const TraceTrouble& trouble) {
      cause = trouble.what();
      if (IsRefusal(trouble)) name.owner = owners.refused;
    }
  }
  TraceClaim claim{.trouble = kNoDisk};
  try {
    if (disk_) claim = ClaimFrom(*disk_, name, deadline, on_wait);
  } catch (const TraceTrouble& trouble) {
    claim.trouble = trouble.what();
  }
  if (!cause.empty()) claim.trouble = cause;
  return claim;
}

std::string Traces::Put(const Key& key, std::string_view trace) {
  try {
    CheckTraceSize(trace.size());
  } catch (const Error& error) {
    return error.what();
  }
  const NodeOwners owners(options_, replicas_);
  if (!service_) return PutOnDisk({owners.served, key}, trace);
  try {
    service_->Put({owners.served, key}, trace);
    PutOnDisk({owners.served, key}, trace);
    return {};
  } catch (const TraceTrouble& trouble) {
    PutOnDisk({IsRefusal(trouble) ? owners.refused : owners.served, key}, trace);
    return trouble.what();
  }
}

TraceClaim Traces::ClaimFrom(TraceKeeper& keeper, const TraceName& name, Clock::time_point deadline,
                             const OnTraceWait& on_wait) {
  std::random_device random;
  TraceQuery query{.claimant = Format("{:x}-{:x}-{:x}", random(), random(), random())};
  do {
    const TraceAnswer answer = keeper.Ask(name, query, on_wait);
    query.round = answer.round;
    if (answer.state == State::kLeased) {
      return {.lease = std::make_unique<TraceLease>(keeper, name, query, options_.trace_wait)};
    }
    if (answer.state != State::kAskAgain) return {answer.trace, answer.origin};
  } while (Clock::now() < deadline);
  return {.trouble = "another process took too long to trace"};
}

std::string Traces::PutOnDisk(const TraceName& name, std::string_view trace) {
  if (!disk_) return kNoDisk;
  try {
    disk_->Put(name, trace);
    return {};
  } catch (const TraceTrouble& trouble) {
    return trouble.what();
  }
}

}  // namespace kiln::client
