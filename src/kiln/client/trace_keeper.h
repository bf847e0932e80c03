#pragma once

#include "kiln/cache/trace.h"

namespace kiln::client {

// Why a keeper of traces is of no use for now. Its message is a phrase for a user's report.
class TraceTrouble : public Error {
 public:
  // kDenied means that the keeper is there, and will not serve us.
  using Error::Error;
};

// Called several times a second while a claim waits. It may throw to abandon the claim.
using OnTraceWait = std::function<void()>;

// The service, or this node's disk. Calls block, and throw TraceTrouble. Thread-safe.
class TraceKeeper {
 public:
  virtual ~TraceKeeper() = default;

  // One turn of a claim.
  virtual TraceAnswer Ask(const TraceName& name, const TraceQuery& query,
                          const OnTraceWait& on_wait) = 0;
  virtual void Put(const TraceName& name, std::string_view trace) = 0;
  virtual void GiveUp(const TraceName& name, const std::string& claimant) = 0;
};

}  // namespace kiln::client
