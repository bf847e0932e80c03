#pragma once

#include <array>
#include <memory>
#include <mutex>

#include "kiln/cache/observer.h"
#include "kiln/cache/store.h"
#include "kiln/cache/task_runner.h"

namespace kiln {

// Makes a store harmless: nothing throws, nothing waits more than `deadline` for a silent store,
// and entries are verified. A store that fails, or stays slow, is reported and then bypassed until
// `retry` has passed. One bad entry is only removed.
class GuardedStore {
 public:
  // Leaves room within the second that a silent store may cost a request.
  static constexpr Duration kDeadline{900};

  GuardedStore(std::shared_ptr<ArtifactStore> store, CacheObserver& observer, Duration retry,
               Duration deadline = kDeadline);

  Origin origin() const { return store_->origin(); }

  // An operator's call insists: it goes to a bypassed store too, unless that would make it wait.
  enum class Manner : uint8_t { kUsual, kInsist };

  EntryPtr Find(const Key& key);
  // Returns the entry that won, so that all who share the store hand out the same bytes.
  EntryPtr Publish(const EntryPtr& entry, Manner manner = Manner::kUsual);
  // Whether it was written. It insists, since the old value would go on being served.
  bool Replace(const EntryPtr& entry);

  // Whether it held the key, and whether it granted the lease. Empty if the store cannot say.
  std::optional<bool> Remove(const Key& key, Manner manner = Manner::kUsual);
  std::optional<bool> Lease(const Key& key);
  void Release(const Key& key);

 private:
  // A full or read-only store still serves reads, so the two fail apart.
  enum Access : uint8_t { kRead, kWrite };
  using Bytes = std::optional<std::string>;
  struct Reply {
    enum Kind : uint8_t { kDone, kBadEntry, kFailed } kind = kFailed;
    Bytes bytes;
    std::string message;
    Clock::duration taken{};

    std::optional<bool> AsFlag() const;
  };
  using Operation = std::function<Bytes(ArtifactStore&)>;

  Reply Call(Access access, Operation operation, Manner manner = Manner::kUsual,
             size_t bytes_sent = 0);
  bool Admit(Access access, Manner manner);
  void Settle(Access access, const Reply& reply, Clock::duration allowance);
  void Bypass(const std::string& cause);
  EntryPtr Verify(const Key& key, Reply reply);

  const std::shared_ptr<ArtifactStore> store_;
  CacheObserver& observer_;
  const Duration retry_;
  const Duration deadline_;
  TaskRunner runner_;
  std::mutex mutex_;
  std::array<std::optional<Clock::time_point>, 2> bypassed_until_;  // By Access.
  std::optional<Clock::time_point> slow_since_;
  bool stalls_ = false;  // Whether it is bypassed for being slow or silent.
};

}  // namespace kiln
