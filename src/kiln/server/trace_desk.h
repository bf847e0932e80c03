#pragma once

#include "kiln/cache/caller.h"
#include "kiln/cache/trace_cache.h"
#include "kiln/server/server.h"
#include "kiln/server/telemetry.h"
#include "kiln/v1/compiler.pb.h"

namespace kiln::server {

// Answers the calls about traces, for callers whose `owner` the gatekeeper has told. No method
// blocks. Each either throws, or calls `done` once, on any thread. Thread-safe.
class TraceDesk {
 public:
  // `shared` may be null.
  TraceDesk(const ServerOptions& options, std::shared_ptr<ArtifactStore> shared,
            Telemetry& telemetry);

  struct Answer {
    v1::ClaimTraceResponse message;
    EntryPtr trace;  // Apart, so that it can be sent without a copy.
  };
  using Claimed = std::variant<Answer, Error>;
  void Claim(const Digest& owner, const Caller& caller, const v1::ClaimTraceRequest& request,
             std::function<void(const Claimed&)> done);

  using Done = std::function<void(const google::protobuf::Message&)>;
  void Put(const Digest& owner, const Caller& caller, v1::PutTraceRequest request, Done done);
  void GiveUp(const Digest& owner, const Caller& caller, const v1::GiveUpTraceRequest& request,
              Done done);

  TraceCache& cache() { return cache_; }

 private:
  // Why we keep no traces for this owner, or nothing.
  std::string_view RefusalOf(const Digest& owner) const;

  const TraceOptions options_;
  Telemetry& telemetry_;
  TraceCache cache_;
};

}  // namespace kiln::server
