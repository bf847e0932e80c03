#include "kiln/cache/guarded_store.h"

#include <future>
#include <variant>

namespace kiln {
namespace {

using Bytes = std::optional<std::string>;

// Also bounds the threads that a hung file system can take from us for good.
constexpr int kMaxThreads = 64;
constexpr Duration kPatienceAtExit(100);

}  // namespace

GuardedStore::GuardedStore(std::shared_ptr<ArtifactStore> store, CacheObserver& observer,
                           Duration retry, Duration deadline)
    : store_(std::move(store)),
      observer_(observer),
      retry_(retry),
      deadline_(deadline),
      runner_(kMaxThreads, kPatienceAtExit) {}

// A system call on a hung mount, or a name lookup, cannot be interrupted. So the operation runs on
// another thread, which we can walk away from.
template <typename Result>
std::optional<Result> GuardedStore::Call(Access access,
                                         std::function<Result(ArtifactStore&)> operation) {
  if (!Admit(access)) return std::nullopt;
  using Outcome = std::variant<Result, Error>;
  const auto promise = std::make_shared<std::promise<Outcome>>();
  std::future<Outcome> future = promise->get_future();
  const Clock::time_point deadline = Clock::now() + deadline_;
  runner_.Post([store = store_, promise, deadline, operation = std::move(operation)] {
    try {
      if (Clock::now() > deadline) Fail(ErrorCode::kUnavailable, "earlier calls are stuck");
      promise->set_value(operation(*store));
    } catch (const std::exception& error) {
      promise->set_value(Error(ErrorCode::kUnavailable, error.what()));
    }
  });

  if (future.wait_until(deadline) != std::future_status::ready) {
    Settle(kRead, false);
    Settle(kWrite, false);
    observer_.OnStoreError(origin(), Format("no answer within {} ms", deadline_.count()));
    return std::nullopt;
  }
  Outcome outcome = future.get();
  const Error* error = std::get_if<Error>(&outcome);
  Settle(access, error == nullptr);
  if (error == nullptr) return std::get<Result>(std::move(outcome));
  observer_.OnStoreError(origin(), error->what());
  return std::nullopt;
}

bool GuardedStore::Admit(Access access) {
  const std::scoped_lock lock(mutex_);
  if (access == kWrite && bypassed_until_[kRead]) return false;
  std::optional<Clock::time_point>& until = bypassed_until_[access];
  if (!until) return true;
  if (Clock::now() < *until) return false;
  until = Clock::now() + retry_;  // One caller probes; the rest stay away until it succeeds.
  return true;
}

void GuardedStore::Settle(Access access, bool healthy) {
  const std::scoped_lock lock(mutex_);
  bypassed_until_[access] = healthy ? std::nullopt : std::optional(Clock::now() + retry_);
}

EntryPtr GuardedStore::Verify(const Key& key, std::string bytes) {
  if (EntryPtr entry = Decode(key, std::move(bytes))) return entry;
  observer_.OnStoreError(origin(), Format("the entry for {} is damaged", ToHex(key)));
  Call<bool>(kWrite, [key](ArtifactStore& store) {
    store.Remove(key);
    return true;
  });
  return nullptr;
}

EntryPtr GuardedStore::Find(const Key& key) {
  Bytes bytes =
      Call<Bytes>(kRead, [key](ArtifactStore& store) { return store.Get(key); }).value_or(Bytes());
  return bytes ? Verify(key, std::move(*bytes)) : nullptr;
}

EntryPtr GuardedStore::Publish(const EntryPtr& entry) {
  const auto add = [entry](ArtifactStore& store) { return store.Add(entry->key, Encode(*entry)); };
  Bytes earlier = Call<Bytes>(kWrite, add).value_or(Bytes());
  if (!earlier) return entry;
  if (EntryPtr winner = Verify(entry->key, std::move(*earlier))) return winner;
  Call<Bytes>(kWrite, add);
  return entry;
}

std::optional<bool> GuardedStore::Lease(const Key& key) {
  return Call<bool>(kWrite, [key](ArtifactStore& store) { return store.Lease(key); });
}

void GuardedStore::Release(const Key& key) {
  // A full store can still release, and others are waiting.
  Call<bool>(kRead, [key](ArtifactStore& store) {
    store.Release(key);
    return true;
  });
}

}  // namespace kiln
