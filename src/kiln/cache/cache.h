#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <variant>
#include <vector>

#include "kiln/cache/guarded_store.h"
#include "kiln/cache/lru.h"
#include "kiln/cache/task_runner.h"
#include "kiln/cache/worker_pool.h"

namespace kiln {

struct CompileJob {
  KeyParts parts;
  // Gives the worker's input. It is called only if no cache has the key, on any thread.
  std::function<std::string()> payload;
  std::string client;  // Clients take turns in the queue.
  bool use_cache = true;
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
// A flight does not depend on its callers, and only its last three steps hold a worker, so a hit
// never waits behind a compile. Thread-safe.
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
  // The same for a key that is already under way, which takes no job. False for any other.
  bool Join(const Key& key, Done done);

  size_t memory_bytes() const { return memory_.bytes(); }
  int compiles_in_flight() const { return compiles_in_flight_; }

 private:
  struct Flight;
  using FlightPtr = std::shared_ptr<Flight>;
  struct Refusal {
    Error error;
    Clock::time_point until;
  };

  FlightPtr Begin(CompileJob job, Done done);
  std::optional<Outcome> Remembered(const Key& key);
  void Search(const FlightPtr& flight);
  void Enqueue(const FlightPtr& flight);
  std::optional<Outcome> Build(Flight& flight, Worker& worker);
  void AwaitOtherProcess(const FlightPtr& flight);
  void Finish(Flight& flight, const Outcome& outcome);

  std::optional<Found> FindInStores(const Key& key);
  std::optional<GuardedStore*> Lease(const Flight& flight);
  Outcome Compile(const Flight& flight, Worker& worker, GuardedStore* lessor);

  WorkerPool& pool_;
  CacheObserver& observer_;
  Lru<EntryPtr> memory_;
  Lru<Refusal> refusals_;
  std::list<GuardedStore> stores_;
  std::atomic<int> compiles_in_flight_ = 0;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::unordered_map<Key, FlightPtr, DigestHash> flights_;
  TaskRunner searches_;
};

}  // namespace kiln
