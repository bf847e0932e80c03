#pragma once

#include <atomic>
#include <thread>

#include "kiln/base/setting.h"
#include "kiln/client/trace_keeper.h"

namespace kiln::client {

// Keeps the lease on a trace, from a thread of its own, until the trace is put. It gives the lease
// up after `longest`, or when it is destroyed.
class TraceLease {
 public:
  TraceLease(TraceKeeper& keeper, const TraceName& name, TraceQuery query, Duration longest);
  ~TraceLease();

 private:
  void Renew(TraceQuery query, Duration longest);

  TraceKeeper& keeper_;
  const TraceName name_;
  const std::string claimant_;
  std::atomic<bool> ended_ = false;
  std::thread renewer_;
};

}  // namespace kiln::client
