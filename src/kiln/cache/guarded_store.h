#pragma once

#include <array>
#include <memory>
#include <mutex>

#include "kiln/cache/observer.h"
#include "kiln/cache/store.h"
#include "kiln/cache/task_runner.h"

namespace kiln {

// Makes a store harmless: nothing throws, nothing takes more than `deadline`, and entries are
// verified. A store that fails is reported, and is then bypassed until `retry` has passed.
class GuardedStore {
 public:
  // Leaves room within the second that a silent store may cost a request.
  static constexpr Duration kDeadline{900};

  GuardedStore(std::shared_ptr<ArtifactStore> store, CacheObserver& observer, Duration retry,
               Duration deadline = kDeadline);

  Origin origin() const { return store_->origin(); }

  EntryPtr Find(const Key& key);
  // Returns the entry that won, so that all who share the store hand out the same bytes.
  EntryPtr Publish(const EntryPtr& entry);

  // Empty if the store cannot say.
  std::optional<bool> Lease(const Key& key);
  void Release(const Key& key);

 private:
  // A full or read-only store still serves reads, so the two fail apart.
  enum Access : uint8_t { kRead, kWrite };

  template <typename Result>
  std::optional<Result> Call(Access access, std::function<Result(ArtifactStore&)> operation);
  bool Admit(Access access);
  void Settle(Access access, bool healthy);
  EntryPtr Verify(const Key& key, std::string bytes);

  const std::shared_ptr<ArtifactStore> store_;
  CacheObserver& observer_;
  const Duration retry_;
  const Duration deadline_;
  TaskRunner runner_;
  std::mutex mutex_;
  std::array<std::optional<Clock::time_point>, 2> bypassed_until_;  // By Access.
};

}  // namespace kiln
