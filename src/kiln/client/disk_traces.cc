#include "kiln/client/disk_traces.h"

#include <future>

#include "kiln/cache/disk_store.h"
#include "kiln/client/node_cache.h"
#include "kiln/client/replicas.h"

namespace kiln::client {
namespace {

constexpr Duration kTick(100);

std::string CertificateOf(const SecurityOptions& security) {
  try {
    return security.tls_cert.empty() ? "" : ReadCredentials(security.tls_cert);
  } catch (const Error&) {
    return security.tls_cert;  // As in mid-renewal.
  }
}

// Gives `start` a callback, and returns what that is called with.
template <typename Result, typename Start>
Result Await(const Start& start, const OnTraceWait& on_wait = [] {}) {
  const auto promise = std::make_shared<std::promise<Result>>();
  std::future<Result> future = promise->get_future();
  start([promise](const Result& result) { promise->set_value(result); });
  while (future.wait_for(kTick) != std::future_status::ready) on_wait();
  return future.get();
}

}  // namespace

NodeOwners::NodeOwners(const ClientOptions& options, Replicas* replicas) {
  if (replicas == nullptr) return;
  served = Sha256(Format("{}{}\n{}", ScopeOf(options.server), replicas->token(),
                         CertificateOf(options.security)));
  refused = Sha256(BytesOf(served));
}

// Other processes replace and purge traces, so memory answers only while the disk cannot.
DiskTraces::DiskTraces(const StoreOptions& options)
    : cache_({.stores = {{std::make_shared<DiskStore>(options)}},
              .store_retry = options.store_retry,
              .memory_bytes = kMaxTraceBytes,
              .memory_life = Duration()},
             unobserved_) {}

TraceAnswer DiskTraces::Ask(const TraceName& name, const TraceQuery& query,
                            const OnTraceWait& on_wait) {
  const auto here = std::make_shared<char>();
  TraceQuery watched = query;
  watched.has_left = [here = std::weak_ptr(here)] { return here.expired(); };
  const auto claim = [&](auto done) { cache_.Claim(name, std::move(watched), std::move(done)); };
  const auto outcome = Await<TraceCache::Outcome>(claim, on_wait);
  if (const Error* error = std::get_if<Error>(&outcome)) {
    throw TraceTrouble(error->code(), error->what());
  }
  return std::get<TraceAnswer>(outcome);
}

void DiskTraces::Put(const TraceName& name, std::string_view trace) {
  try {
    const auto put = [&](auto done) { cache_.Put(name, std::string(trace), std::move(done)); };
    if (Await<bool>(put)) return;
  } catch (const Error& error) {
    throw TraceTrouble(error.code(), error.what());
  }
  throw TraceTrouble(ErrorCode::kUnavailable, "the disk cache could not store the trace");
}

void DiskTraces::GiveUp(const TraceName& name, const std::string& claimant) {
  Await<bool>([&](auto done) { cache_.GiveUp(name, claimant, std::move(done)); });
}

void DiskTraces::Remove(const TraceName& name) {
  Await<Purged>([&](auto done) { cache_.Purge({name.owner}, name.key, std::move(done)); });
}

}  // namespace kiln::client
