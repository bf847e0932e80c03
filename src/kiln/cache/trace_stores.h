#pragma once

#include <list>

#include "kiln/cache/purge_tally.h"
#include "kiln/cache/trace.h"

namespace kiln {

// Traces in stores. Unlike an artifact, a trace can be replaced, so the furthest store that answers
// decides, and nearer ones keep copies for when it does not. Calls block, and never throw. Only one
// thread at a time may write.
class TraceStores {
 public:
  struct Store {
    std::shared_ptr<ArtifactStore> store;
    std::optional<uint64_t> quota;  // For each owner. Without it, only the store's bound holds.
  };
  // `stores` go from the nearest to the most widely shared.
  TraceStores(const std::vector<Store>& stores, CacheObserver& observer, Duration retry);

  bool empty() const { return shelves_.empty(); }

  struct Sight {
    bool decided = false;  // Whether any store could say.
    EntryPtr trace;
    Origin origin = Origin::kDisk;
    EntryPtr note;
    GuardedStore* lessor = nullptr;  // If it granted the lease, even beside a trace.
  };
  // Finds a trace, or else tries to take its lease for this process. `has_waited` says that another
  // may have held it.
  Sight Look(const TraceName& name, bool has_waited);

  // Writes to the stores up to `furthest`. False if none took it.
  bool Write(const Digest& owner, const EntryPtr& entry, Origin furthest = Origin::kShared);
  // With no key, all that the owner has.
  void Purge(const Digest& owner, const std::optional<Key>& key, PurgeTally& tally);

 private:
  struct Shelf {
    GuardedStore store;
    std::optional<uint64_t> quota;

    Shelf(const Store& from, CacheObserver& observer, Duration retry)
        : store(from.store, observer, retry), quota(from.quota) {}
    EntryPtr Find(const Digest& owner, const Key& key);
    bool Write(const Digest& owner, const EntryPtr& entry);
  };

  std::list<Shelf> shelves_;  // The furthest is first.
};

}  // namespace kiln
