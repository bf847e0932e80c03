#include "kiln/server/trace_desk.h"

#include "kiln/cache/disk_store.h"
#include "kiln/server/gatekeeper.h"

namespace kiln::server {
namespace {

using State = TraceAnswer::State;

constexpr size_t kMaxNameBytes = 64;
// Traces have this part of --memory-cache again, and one owner's at most this part of the disk.
constexpr uint64_t kShare = 4;
// So a job's start costs the shared store one read a second, and a replaced trace soon spreads.
constexpr Duration kSharedMemoryLife(1'000);

TraceCache::Options CacheOptions(const ServerOptions& server,
                                 std::shared_ptr<ArtifactStore> shared) {
  TraceCache::Options options{.store_retry = server.stores.store_retry,
                              .memory_bytes = server.stores.memory_cache.bytes / kShare};
  const uint64_t quota = server.traces.quota.bytes;
  if (const uint64_t disk = server.stores.disk_cache.bytes; disk > 0) {
    options.stores.push_back(
        {std::make_shared<DiskStore>(server.stores), std::min(quota, disk / kShare)});
  }
  if (shared) {
    options.stores.push_back({std::move(shared), quota});
    options.memory_life = kSharedMemoryLife;
  }
  return options;
}

void CheckClaimant(const std::string& claimant) {
  if (claimant.empty() || claimant.size() > kMaxNameBytes) {
    Invalid("a claimant must have 1 to {} bytes", kMaxNameBytes);
  }
}

TraceDesk::Answer Describe(const TraceAnswer& answer) {
  v1::ClaimTraceResponse message;
  message.set_state(static_cast<v1::ClaimTraceResponse::State>(answer.state));
  message.set_round(answer.round);
  if (answer.trace) {
    message.set_origin(static_cast<v1::Origin>(answer.origin));
    message.set_trace_sha256(BytesOf(answer.trace->digest));
  }
  return {std::move(message), answer.trace};
}

std::string_view OutcomeOf(const TraceAnswer& answer) {
  if (answer.state == State::kFound) return NameOf(answer.origin);
  return answer.state == State::kLeased ? "leased" : "unleased";
}

}  // namespace

TraceDesk::TraceDesk(const ServerOptions& options, std::shared_ptr<ArtifactStore> shared,
                     Telemetry& telemetry)
    : options_(options.traces),
      telemetry_(telemetry),
      cache_(CacheOptions(options, std::move(shared)), telemetry) {}

void TraceDesk::Claim(const Digest& owner, const Caller& caller,
                      const v1::ClaimTraceRequest& request,
                      std::function<void(const Claimed&)> done) {
  const TraceName name{owner, ParseKey(request.key())};
  CheckClaimant(request.claimant());
  if (request.round().size() > kMaxNameBytes) Invalid("the round is none that a server gave");
  if (const std::string_view refusal = RefusalOf(owner); !refusal.empty()) {
    telemetry_.OnTraceClaim("refused");
    Answer answer;
    answer.message.set_refusal(refusal);
    return done(answer);
  }
  TraceQuery query{
      .claimant = request.claimant(), .renews = request.renews(), .has_left = caller.has_left};
  if (request.has_round()) query.round = request.round();
  auto answer = [this, caller, renews = query.renews,
                 done = std::move(done)](const TraceCache::Outcome& outcome) {
    if (const Error* error = std::get_if<Error>(&outcome)) {
      if (!caller.HasLeft()) telemetry_.OnFailure(caller.team, *error);
      return done(*error);
    }
    const auto& given = std::get<TraceAnswer>(outcome);
    if (!renews && given.state != State::kAskAgain) telemetry_.OnTraceClaim(OutcomeOf(given));
    done(Describe(given));
  };
  cache_.Claim(name, std::move(query), std::move(answer));
}

void TraceDesk::Put(const Digest& owner, const Caller& caller, v1::PutTraceRequest request,
                    Done done) {
  const TraceName name{owner, ParseKey(request.key())};
  if (const std::string_view refusal = RefusalOf(owner); !refusal.empty()) {
    v1::PutTraceResponse response;
    response.set_refusal(refusal);
    return done(response);
  }
  if (BytesOf(Sha256(request.trace())) != request.trace_sha256()) {
    Invalid("the trace does not match its digest");
  }
  auto answer = [this, name, team = caller.team, bytes = request.trace().size(),
                 done = std::move(done)](bool stored) {
    telemetry_.OnTracePut(name, team, bytes, stored);
    v1::PutTraceResponse response;
    response.set_stored(stored);
    done(response);
  };
  cache_.Put(name, std::move(*request.mutable_trace()), std::move(answer));
}

void TraceDesk::GiveUp(const Digest& owner, const Caller& caller,
                       const v1::GiveUpTraceRequest& request, Done done) {
  const TraceName name{owner, ParseKey(request.key())};
  CheckClaimant(request.claimant());
  cache_.GiveUp(name, request.claimant(),
                [this, name, team = caller.team, done = std::move(done)](bool held) {
                  if (held) telemetry_.OnTraceGivenUp(name, team);
                  done(v1::GiveUpTraceResponse());
                });
}

std::string_view TraceDesk::RefusalOf(const Digest& owner) const {
  if (!options_.enabled) return "the server keeps no traces";
  if (!options_.for_strangers && owner == Gatekeeper::Strangers()) {
    return "the server keeps no traces for a client with no credential";
  }
  return {};
}

}  // namespace kiln::server
