#include "kiln/client/purge.h"

#include "kiln/cache/disk_store.h"
#include "kiln/client/disk_traces.h"
#include "kiln/client/node_cache.h"
#include "kiln/client/replicas.h"
#include "kiln/rpc/transport.h"
#include "kiln/v1/compiler.pb.h"

namespace kiln::client {
namespace {

// A replica waits up to a second for each of its stores.
constexpr Duration kLongestPurge = kLongestSilence + Duration(2'000);

std::vector<Origin> PurgeOne(const v1::PurgeRequest& request, const std::shared_ptr<Link>& link,
                             Replicas& replicas) {
  const auto bell = std::make_shared<Bell>();
  Call call(link, "/kiln.v1.Compiler/Purge", request.SerializeAsString(),
            replicas.HeadersFor(*link), bell);
  for (const auto end = Clock::now() + kLongestPurge; !call.has_ended() && Clock::now() < end;) {
    bell->Wait(Duration(100));
  }
  const Call::News news = call.Look();
  const grpc::Status status = news.status.value_or(rpc::Unavailable("it does not answer"));
  if (!status.ok()) throw link->ErrorFrom(status);
  v1::PurgeResponse response;
  if (news.replies.size() != 1 || !response.ParseFromString(news.replies[0])) {
    throw link->ErrorFrom(rpc::Unavailable("its answer is damaged"));
  }
  std::vector<Origin> held;
  for (const int origin : response.removed_from()) {
    if (v1::Origin_IsValid(origin)) held.push_back(static_cast<Origin>(origin));
  }
  return held;
}

void PurgeOnService(const v1::PurgeRequest& request, Replicas& replicas,
                    const OnPurged& on_purged) {
  // This also tells of a name that could not be resolved. Another artifact ABI is no obstacle.
  std::optional<Error> failure = replicas.Survey("", kLongestSilence, kLongestSilence).error;
  if (failure && failure->code() == ErrorCode::kIncompatible) failure.reset();
  std::set<std::string> tried;
  while (const std::shared_ptr<Link> link = replicas.Pick("", tried, Replicas::Among::kAll)) {
    tried.insert(link->route().target);
    try {
      on_purged(link->route().target, PurgeOne(request, link, replicas));
    } catch (const Error& error) {
      failure = error;
    }
  }
  if (failure) throw *failure;
}

void PurgeOnNode(const Key& key, const ClientOptions& options, Replicas* replicas,
                 const OnPurged& on_purged) {
  const NodeOwners owners(options, replicas);
  DiskStore store(options.stores);
  bool held = false;
  for (const Key& stored :
       {key, NodeCache(options, {}).KeyOf(BytesOf(key)), TraceName{NodeOwners::kLocal, key}.ToKey(),
        TraceName{owners.served, key}.ToKey(), TraceName{owners.refused, key}.ToKey()}) {
    held |= store.Remove(stored);
  }
  on_purged(store.folder(), held ? std::vector{Origin::kDisk} : std::vector<Origin>());
}

}  // namespace

void Purge(const std::optional<Key>& key, const std::optional<Digest>& trace_owner,
           const ClientOptions& options, const OnPurged& on_purged) {
  std::optional<Replicas> replicas;
  if (!options.server.empty()) replicas.emplace(options);
  if (!trace_owner) PurgeOnNode(*key, options, replicas ? &*replicas : nullptr, on_purged);
  if (!replicas) return;
  v1::PurgeRequest request;
  if (key) request.set_key(ToHex(*key));
  if (trace_owner) request.set_trace_owner(ToHex(*trace_owner));
  PurgeOnService(request, *replicas, on_purged);
}

}  // namespace kiln::client
