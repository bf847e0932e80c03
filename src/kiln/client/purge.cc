#include "kiln/client/purge.h"

#include "kiln/client/node_cache.h"
#include "kiln/client/replicas.h"
#include "kiln/rpc/transport.h"
#include "kiln/v1/compiler.pb.h"

namespace kiln::client {
namespace {

// A replica waits up to a second for each of its stores.
constexpr Duration kLongestPurge = kLongestSilence + Duration(2'000);

std::vector<Origin> PurgeOne(const Key& key, const std::shared_ptr<Link>& link,
                             Replicas& replicas) {
  v1::PurgeRequest request;
  request.set_key(ToHex(key));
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

}  // namespace

void PurgeOnService(const Key& key, const ClientOptions& options, const OnPurged& on_purged) {
  Replicas replicas(options);
  // This also tells of a name that could not be resolved. Another artifact ABI is no obstacle.
  std::optional<Error> failure = replicas.Survey("", kLongestSilence, kLongestSilence).error;
  if (failure && failure->code() == ErrorCode::kIncompatible) failure.reset();
  std::set<std::string> tried;
  while (const std::shared_ptr<Link> link = replicas.Pick("", tried, Replicas::Among::kAll)) {
    tried.insert(link->route().target);
    try {
      on_purged(link->route().target, PurgeOne(key, link, replicas));
    } catch (const Error& error) {
      failure = error;
    }
  }
  if (failure) throw *failure;
}

Key KeyOnNode(const Key& key, const ClientOptions& options) {
  return NodeCache(options, {}).KeyOf(BytesOf(key));
}

}  // namespace kiln::client
