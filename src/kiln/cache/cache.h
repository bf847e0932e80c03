#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <variant>
#include <vector>

#include "kiln/cache/guarded_store.h"
#include "kiln/cache/lru.h"
#include "kiln/cache/purge_tally.h"
#include "kiln/cache/quarantine.h"
#include "kiln/cache/task_runner.h"
#include "kiln/cache/worker_pool.h"
#include "kiln/cache/worker_protocol.h"

namespace kiln {

struct CompileJob {
  KeyParts parts;
  // Gives the worker's input. It is called only if no cache has the key, on any thread, and before
  // the job is answered.
  std::function<std::string()> payload;
  Caller caller;
  bool use_cache = true;
  // Puts a hit into every store that lacks it, too.
  bool warm = false;
  std::string_view verb = worker_protocol::kCompile;
};

struct Found {
  EntryPtr entry;
  Origin origin = Origin::kCompiled;
};
using Outcome = std::variant<Found, Error>;

// Gets an artifact, or compiles it once however many ask:
//
//   memory > join a flight > each store > the queue > a lease > a worker > publish
//
// Only the compile itself holds a worker, so a hit never waits behind a compile, nor a compile
// behind a store. A flight outlives any one of its callers, but is dropped if all have left before
// its compile begins. Thread-safe.
class Cache {
 public:
  // `stores` go from the nearest to the most widely shared.
  Cache(const StoreOptions& options, const std::vector<std::shared_ptr<ArtifactStore>>& stores,
        WorkerPool& pool, CacheObserver& observer);
  ~Cache() { Stop(); }

  // Stops the pool too. Requests that still need a compile fail, now and later.
  void Stop();

  EntryPtr FindInMemory(const Key& key) { return memory_.Find(key).value_or(nullptr); }

  // Never blocks. Calls `done` once, on any thread, perhaps before it returns.
  using Done = std::function<void(const Outcome&)>;
  void Get(CompileJob job, Done done);
  // The same, but it searches the stores on the calling thread, which saves a warm start two hops.
  void GetHere(CompileJob job, Done done);

  // Forgets a key's artifact or failure, and says which caches held it. It fails if a store cannot
  // be reached. Never blocks.
  void Purge(const Key& key, std::function<void(const Purged&)> done);

  size_t memory_bytes() const { return memory_.bytes(); }
  int compiles_in_flight() const { return compiles_in_flight_; }

 private:
  struct Flight;
  using FlightPtr = std::shared_ptr<Flight>;
  using Manner = GuardedStore::Manner;

  FlightPtr Begin(CompileJob job, Done done);
  Done ThenFillStores(Done done);
  std::optional<Outcome> Remembered(const Key& key);
  void Search(const FlightPtr& flight);
  void Enqueue(const FlightPtr& flight);
  void Claim(const FlightPtr& flight, const std::function<void(bool)>& proceed);
  void AwaitOtherProcess(const FlightPtr& flight);
  Outcome Compile(const Flight& flight, Worker& worker);
  void Conclude(const FlightPtr& flight, Outcome outcome);
  void Finish(Flight& flight, const Outcome& outcome);
  bool CloseIfAbandoned(Flight& flight);
  void Close(const Flight& flight);

  std::optional<Found> FindInStores(const Key& key);
  EntryPtr Publish(EntryPtr entry, Manner manner);
  bool TakeLease(Flight& flight);
  void KeepLease(const std::weak_ptr<Flight>& flight);
  void ReleaseLease(Flight& flight);

  WorkerPool& pool_;
  CacheObserver& observer_;
  Lru<EntryPtr> memory_;
  Quarantine quarantine_;
  std::list<GuardedStore> stores_;
  std::atomic<int> compiles_in_flight_ = 0;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::unordered_map<Key, FlightPtr, DigestHash> flights_;
  TaskRunner store_calls_;
};

}  // namespace kiln
