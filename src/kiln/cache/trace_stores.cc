#include "kiln/cache/trace_stores.h"

#include "kiln/cache/trace_ledger.h"

namespace kiln {
namespace {

bool TakesWrites(GuardedStore& store) {
  const EntryPtr probe = MakeEntry(Sha256("trace probe\n"), "");
  return store.Replace(probe) && store.Remove(probe->key).has_value();
}

}  // namespace

TraceStores::TraceStores(const std::vector<Store>& stores, CacheObserver& observer,
                         Duration retry) {
  for (const Store& store : stores) shelves_.emplace_front(store, observer, retry);
}

EntryPtr TraceStores::Shelf::Find(const Digest& owner, const Key& key) {
  EntryPtr entry = store.Find(key);
  if (!entry || !quota) return entry;
  return std::ranges::count(TraceLedger(store, owner).keys(), key) > 0 ? entry : nullptr;
}

bool TraceStores::Shelf::Write(const Digest& owner, const EntryPtr& entry) {
  const EntryPtr earlier = Find(owner, entry->key);
  if (earlier && earlier->digest == entry->digest) return true;
  if ((!quota || TraceLedger::Admit(store, owner, *entry, *quota)) && store.Replace(entry)) {
    return true;
  }
  if (earlier) store.Remove(entry->key);  // Its writer no longer wants it served.
  return false;
}

TraceStores::Sight TraceStores::Look(const TraceName& name, bool has_waited) {
  const Key key = name.ToKey();
  for (auto shelf = shelves_.begin(); shelf != shelves_.end(); ++shelf) {
    Sight sight{.decided = true, .origin = shelf->store.origin()};
    const auto finds = [&] {
      sight.trace = shelf->Find(name.owner, key);
      if (!sight.trace) sight.note = shelf->store.Find(name.ToNoteKey());
      return sight.trace != nullptr;
    };
    if (finds()) return sight;
    const std::optional<bool> granted = shelf->store.Lease(key);
    if (!granted) continue;
    if (!*granted) return sight;
    sight.lessor = &shelf->store;
    // The last holder may have finished since we looked.
    if (finds()) return sight;
    // A full disk grants leases, but passes on no trace and no note. Nobody must queue for those.
    if (has_waited && !TakesWrites(shelf->store)) {
      shelf->store.Release(key);
      continue;
    }
    while (++shelf != shelves_.end()) shelf->store.Remove(key);
    return sight;
  }
  return {};
}

bool TraceStores::Write(const Digest& owner, const EntryPtr& entry, Origin furthest) {
  bool written = false;
  for (Shelf& shelf : shelves_) {
    if (shelf.store.origin() <= furthest) written |= shelf.Write(owner, entry);
  }
  return written;
}

void TraceStores::Purge(const Digest& owner, const std::optional<Key>& key, PurgeTally& tally) {
  for (Shelf& shelf : shelves_) {
    if (key) {
      tally.RemoveFrom(shelf.store, TraceName{owner, *key}.ToKey());
      continue;
    }
    const TraceLedger ledger(shelf.store, owner);
    tally.RemoveFrom(shelf.store, TraceLedger::KeyOf(owner));
    for (const Key& listed : ledger.keys()) tally.RemoveFrom(shelf.store, listed);
  }
}

}  // namespace kiln
