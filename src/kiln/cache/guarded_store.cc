#include "kiln/cache/guarded_store.h"

#include <future>

namespace kiln {
namespace {

// Also bounds the threads that a hung file system can take from us for good.
constexpr int kMaxThreads = 32;
constexpr Duration kPatienceAtExit(100);
// A compile waits for four calls, so a call is slow if four such would pass the deadline.
constexpr int kCallsForACompile = 4;

// A link that moves data at 256 KiB/s or more is alive, and its calls get that much longer.
Clock::duration TimeToMove(uint64_t bytes) {
  constexpr uint64_t kBytesPerMillisecond = 256;
  return std::min(Duration(bytes / kBytesPerMillisecond), Duration(10'000));
}

std::optional<std::string> FlagOf(bool value) {
  return value ? std::optional<std::string>("") : std::nullopt;
}

}  // namespace

std::optional<bool> GuardedStore::Reply::AsFlag() const {
  return kind == kDone ? std::optional(bytes.has_value()) : std::nullopt;
}

GuardedStore::GuardedStore(std::shared_ptr<ArtifactStore> store, CacheObserver& observer,
                           Duration retry, Duration deadline)
    : store_(std::move(store)),
      observer_(observer),
      retry_(retry),
      deadline_(deadline),
      runner_(kMaxThreads, kPatienceAtExit) {}

// A system call on a hung mount, or a name lookup, cannot be interrupted. So the operation runs on
// another thread, which we can walk away from.
GuardedStore::Reply GuardedStore::Call(Access access, Operation operation, Manner manner,
                                       size_t bytes_sent) {
  if (!Admit(access, manner)) return {};
  const auto promise = std::make_shared<std::promise<Reply>>();
  std::future<Reply> future = promise->get_future();
  const uint64_t received_before = store_->bytes_received();
  const Clock::time_point deadline = Clock::now() + deadline_;
  runner_.Post([store = store_, promise, deadline, operation = std::move(operation)] {
    const Clock::time_point start = Clock::now();
    Reply reply;
    try {
      if (start > deadline) Fail(ErrorCode::kUnavailable, "earlier calls are stuck");
      reply = {.kind = Reply::kDone, .bytes = operation(*store)};
    } catch (const BadEntry& error) {
      reply = {.kind = Reply::kBadEntry, .message = error.what()};
    } catch (const std::exception& error) {
      reply.message = error.what();
    }
    reply.taken = Clock::now() - start;
    promise->set_value(std::move(reply));
  });

  const auto allowance = [&] {
    return TimeToMove(bytes_sent + store_->bytes_received() - received_before);
  };
  while (future.wait_until(deadline + allowance()) != std::future_status::ready) {
    if (Clock::now() < deadline + allowance()) continue;
    Bypass(Format("no answer within {} ms", deadline_.count()));
    return {};
  }
  Reply reply = future.get();
  observer_.OnStoreCall(origin(), std::chrono::duration<double>(reply.taken).count());
  if (reply.kind != Reply::kDone) observer_.OnStoreError(origin(), reply.message);
  Settle(access, reply, allowance());
  return reply;
}

bool GuardedStore::Admit(Access access, Manner manner) {
  const std::scoped_lock lock(mutex_);
  if (manner == Manner::kInsist && !stalls_) return true;
  std::optional<Clock::time_point>& until =
      bypassed_until_[bypassed_until_[kRead] ? kRead : access];
  if (!until) return true;
  if (Clock::now() < *until) return false;
  until = Clock::now() + retry_;  // One caller probes; the rest stay away until it succeeds.
  return true;
}

// One pause of the machine slows every call under way, so it takes slow calls one after another,
// with no quick one between, to show that the store is slow.
void GuardedStore::Settle(Access access, const Reply& reply, Clock::duration allowance) {
  const Clock::time_point now = Clock::now();
  std::unique_lock lock(mutex_);
  if (reply.taken < deadline_ / kCallsForACompile + allowance) {
    slow_since_.reset();
  } else if (!slow_since_) {
    slow_since_ = now;
  } else if (now - reply.taken >= *slow_since_) {
    lock.unlock();
    return Bypass(Format("it is slow: calls take {} ms", reply.taken / Duration(1)));
  } else {
    return;
  }
  stalls_ = false;
  if (reply.kind == Reply::kFailed) {
    bypassed_until_[access] = now + retry_;
  } else {
    bypassed_until_[access] = bypassed_until_[kRead] = std::nullopt;
  }
}

void GuardedStore::Bypass(const std::string& cause) {
  {
    const std::scoped_lock lock(mutex_);
    bypassed_until_.fill(Clock::now() + retry_);
    stalls_ = true;
  }
  observer_.OnStoreError(origin(), cause);
}

// The entry in the reply, if any. One that is bad is removed.
EntryPtr GuardedStore::Verify(const Key& key, Reply reply) {
  if (reply.bytes) {
    if (EntryPtr entry = Decode(key, std::move(*reply.bytes))) return entry;
    observer_.OnStoreError(origin(), Format("the entry for {} is damaged", ToHex(key)));
  }
  if (reply.bytes || reply.kind == Reply::kBadEntry) Remove(key);
  return nullptr;
}

EntryPtr GuardedStore::Find(const Key& key) {
  return Verify(key, Call(kRead, [key](ArtifactStore& store) { return store.Get(key); }));
}

EntryPtr GuardedStore::Publish(const EntryPtr& entry, Manner manner) {
  const auto add = [&] {
    const auto operation = [entry](ArtifactStore& store) {
      return store.Add(entry->key, Encode(*entry));
    };
    return Call(kWrite, operation, manner, entry->artifact.size());
  };
  Reply reply = add();
  if (!reply.bytes && reply.kind != Reply::kBadEntry) return entry;
  if (EntryPtr winner = Verify(entry->key, std::move(reply))) return winner;
  add();
  return entry;
}

bool GuardedStore::Replace(const EntryPtr& entry) {
  const auto operation = [entry](ArtifactStore& store) {
    return FlagOf(store.Replace(entry->key, Encode(*entry)));
  };
  return Call(kWrite, operation, Manner::kInsist, entry->artifact.size()).AsFlag().value_or(false);
}

std::optional<bool> GuardedStore::Remove(const Key& key, Manner manner) {
  return Call(
             kWrite, [key](ArtifactStore& store) { return FlagOf(store.Remove(key)); }, manner)
      .AsFlag();
}

std::optional<bool> GuardedStore::Lease(const Key& key) {
  return Call(kWrite, [key](ArtifactStore& store) { return FlagOf(store.Lease(key)); }).AsFlag();
}

void GuardedStore::Release(const Key& key) {
  // A full store can still release, and others are waiting.
  Call(kRead, [key](ArtifactStore& store) {
    store.Release(key);
    return Bytes();
  });
}

}  // namespace kiln
