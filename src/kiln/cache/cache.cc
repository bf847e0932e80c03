#include "kiln/cache/cache.h"

#include <ranges>

#include "kiln/cache/failure.h"

namespace kiln {
namespace {

constexpr int kStoreThreads = 16;
constexpr size_t kMaxFlights = 1 << 16;
constexpr Duration kFirstPoll(5);
constexpr Duration kLongestPoll(200);
constexpr Duration kRenewalPeriod = kLeaseLife / 5;

}  // namespace

// The work on one key. One thread at a time moves it along.
struct Cache::Flight {
  struct Waiter {
    Caller caller;
    Done done;
  };

  CompileJob job;
  Key key{};
  WorkerRequest request;
  Duration poll = kFirstPoll;
  // Set at the first sight of another's lease. No honest holder takes longer than this.
  std::optional<Clock::time_point> patience;
  std::vector<Waiter> waiters;  // Under Cache::mutex_.

  // Held during calls on the lease, or a late renewal could take back one that was released.
  std::mutex lease_mutex;
  GuardedStore* lessor = nullptr;
  // A lease lapses if its compile has not begun by the first renewal, because the worker that was
  // free took a long one meanwhile. Another replica may then have it.
  enum class Turn : uint8_t { kWaiting, kTaken, kLapsed };
  std::atomic<Turn> turn = Turn::kWaiting;

  // Ends the wait one way, unless it has ended the other.
  bool Settle(Turn wanted) {
    Turn found = Turn::kWaiting;
    return turn.compare_exchange_strong(found, wanted) || found == wanted;
  }
};

Cache::Cache(const StoreOptions& options, const std::vector<std::shared_ptr<ArtifactStore>>& stores,
             WorkerPool& pool, CacheObserver& observer)
    : pool_(pool),
      observer_(observer),
      memory_(options.memory_cache.bytes),
      store_calls_(kStoreThreads) {
  for (const auto& store : stores) stores_.emplace_back(store, observer, options.store_retry);
}

void Cache::Stop() {
  pool_.Stop();
  stopping_ = true;
  store_calls_.Stop();
}

void Cache::Get(CompileJob job, Done done) {
  if (FlightPtr flight = Begin(std::move(job), std::move(done))) {
    store_calls_.Post([this, flight] { Search(flight); });
  }
}

void Cache::GetHere(CompileJob job, Done done) {
  if (const FlightPtr flight = Begin(std::move(job), std::move(done))) Search(flight);
}

// Returns a new flight, or null if the job was answered or joined one.
Cache::FlightPtr Cache::Begin(CompileJob job, Done done) {
  if (job.warm && !stores_.empty()) done = ThenFillStores(std::move(done));
  const Key key = job.parts.ToKey();
  std::unique_lock lock(mutex_);
  if (job.use_cache) {
    if (const auto under_way = flights_.find(key); under_way != flights_.end()) {
      under_way->second->waiters.push_back({std::move(job.caller), std::move(done)});
      return nullptr;
    }
    if (const std::optional<Outcome> known = Remembered(key)) {
      lock.unlock();
      done(*known);
      return nullptr;
    }
  }
  auto flight = std::make_shared<Flight>();
  flight->key = key;
  flight->waiters.push_back({job.caller, std::move(done)});
  flight->job = std::move(job);
  if (flight->job.use_cache) flights_.emplace(key, flight);
  return flight;
}

// What was compiled for this job, or came from the furthest store, is in all of them already.
Cache::Done Cache::ThenFillStores(Done done) {
  return [this, done = std::move(done)](const Outcome& outcome) {
    const Found* found = std::get_if<Found>(&outcome);
    if (found == nullptr || found->origin == Origin::kCompiled ||
        found->origin == stores_.back().origin()) {
      return done(outcome);
    }
    store_calls_.Post([this, done, found = *found] {
      Publish(found.entry, Manner::kInsist);
      done(found);
    });
  };
}

std::optional<Outcome> Cache::Remembered(const Key& key) {
  if (EntryPtr entry = FindInMemory(key)) return Found{std::move(entry), Origin::kMemory};
  if (std::optional<Error> refusal = quarantine_.Find(key)) return *refusal;
  if (flights_.size() < kMaxFlights) return std::nullopt;
  return Error(ErrorCode::kBusy, "too many graphs are under way; try again later");
}

void Cache::Search(const FlightPtr& flight) {
  if (CloseIfAbandoned(*flight)) return Finish(*flight, Abandoned());
  if (const auto found = flight->job.use_cache ? FindInStores(flight->key) : std::nullopt) {
    return Finish(*flight, *found);
  }
  try {
    const auto payload = std::exchange(flight->job.payload, nullptr);
    flight->request = {flight->job.verb, flight->job.parts.target, payload()};
  } catch (const std::exception& error) {
    return Finish(*flight, AsError(error));
  }
  Enqueue(flight);
}

void Cache::Enqueue(const FlightPtr& flight) {
  flight->turn = Flight::Turn::kWaiting;
  WorkerPool::Task task{.caller = flight->job.caller, .bytes = flight->request.payload.size()};
  task.caller.has_left = [this, flight] { return CloseIfAbandoned(*flight); };
  task.run = [this, flight](Worker& worker) -> std::function<void()> {
    if (!flight->Settle(Flight::Turn::kTaken)) return [this, flight] { Enqueue(flight); };
    return [this, flight, outcome = Compile(*flight, worker)] { Conclude(flight, outcome); };
  };
  task.refuse = [this, flight](const Error& error) { Conclude(flight, error); };
  if (flight->job.use_cache && !stores_.empty()) {
    task.prepare = [this, flight](std::function<void(bool)> proceed) {
      store_calls_.Post([this, flight, proceed = std::move(proceed)] { Claim(flight, proceed); });
    };
  }
  pool_.Submit(std::move(task));
}

// The lease is taken only once a worker is free, so replicas that are asked for the same keys share
// them out.
void Cache::Claim(const FlightPtr& flight, const std::function<void(bool)>& proceed) {
  if (!TakeLease(*flight)) {
    proceed(false);
    return AwaitOtherProcess(flight);
  }
  // It may have been published while we queued.
  if (const std::optional<Found> found = FindInStores(flight->key)) {
    proceed(false);
    Finish(*flight, *found);
    return ReleaseLease(*flight);
  }
  KeepLease(flight);
  proceed(true);
}

void Cache::AwaitOtherProcess(const FlightPtr& flight) {
  if (!flight->patience) {
    flight->patience = Clock::now() + pool_.options().compile_timeout + 2 * kLeaseLife;
  }
  const auto look = [this, flight] {
    if (stopping_) return Finish(*flight, ShuttingDown());
    if (CloseIfAbandoned(*flight)) return Finish(*flight, Abandoned());
    if (const auto found = FindInStores(flight->key)) return Finish(*flight, *found);
    if (!TakeLease(*flight)) return AwaitOtherProcess(flight);
    // The holder has gone. Another replica may have a free worker before we do.
    ReleaseLease(*flight);
    Enqueue(flight);
  };
  store_calls_.Post(look, std::exchange(flight->poll, std::min(flight->poll * 2, kLongestPoll)));
}

Outcome Cache::Compile(const Flight& flight, Worker& worker) {
  const KeyParts& parts = flight.job.parts;
  const Clock::time_point start = Clock::now();
  Outcome outcome;
  ++compiles_in_flight_;
  try {
    WorkerReply reply = worker.Call(flight.request);
    if (reply.fingerprint != parts.fingerprint) {
      Fail(ErrorCode::kIncompatible, "the compiler changed from {} to {} under this process",
           parts.fingerprint, reply.fingerprint);
    }
    outcome = Found{MakeEntry(flight.key, std::move(reply.payload))};
  } catch (const std::exception& error) {
    outcome = AsError(error);
  }
  --compiles_in_flight_;
  const std::chrono::duration<double> taken = Clock::now() - start;
  observer_.OnCompile(parts, flight.job.caller.team, taken.count(), std::get_if<Error>(&outcome));
  return outcome;
}

// Ends a flight that reached the queue.
void Cache::Conclude(const FlightPtr& flight, Outcome outcome) {
  if (!flight->job.use_cache) return Finish(*flight, outcome);
  store_calls_.Post([this, flight, outcome = std::move(outcome)]() mutable {
    if (Found* found = std::get_if<Found>(&outcome)) {
      found->entry = Publish(found->entry, flight->job.warm ? Manner::kInsist : Manner::kUsual);
    }
    Finish(*flight, outcome);
    ReleaseLease(*flight);
  });
}

void Cache::Finish(Flight& flight, const Outcome& outcome) {
  const Found* found = std::get_if<Found>(&outcome);
  std::vector<Flight::Waiter> waiters;
  {
    const std::scoped_lock lock(mutex_);
    waiters = std::move(flight.waiters);
    Close(flight);
    if (flight.job.use_cache && found != nullptr) {
      memory_.Put(flight.key, found->entry, sizeof(Entry) + found->entry->artifact.capacity());
    } else if (flight.job.use_cache) {
      quarantine_.Note(flight.key, std::get<Error>(outcome));
    }
  }
  const bool compiled = found != nullptr && found->origin == Origin::kCompiled;
  const Outcome joined = compiled ? Found{found->entry, Origin::kJoined} : outcome;
  for (size_t i = 0; i < waiters.size(); ++i) waiters[i].done(i == 0 ? outcome : joined);
}

// If true, the flight must be finished, and whoever asks for the key next starts another.
bool Cache::CloseIfAbandoned(Flight& flight) {
  const std::scoped_lock lock(mutex_);
  if (!std::ranges::all_of(flight.waiters, &Caller::HasLeft, &Flight::Waiter::caller)) return false;
  Close(flight);
  return true;
}

// Under mutex_.
void Cache::Close(const Flight& flight) {
  const auto open = flights_.find(flight.key);
  if (open != flights_.end() && open->second.get() == &flight) flights_.erase(open);
}

// From the furthest cache inwards, or a request could fill a near one again from a far one.
void Cache::Purge(const Key& key, std::function<void(const Purged&)> done) {
  store_calls_.Post([this, key, done = std::move(done)] {
    PurgeTally tally;
    for (GuardedStore& store : std::views::reverse(stores_)) tally.RemoveFrom(store, key);
    if (memory_.Remove(key)) tally.Note(Origin::kMemory);
    quarantine_.Lift(key);
    done(tally.result());
  });
}

std::optional<Found> Cache::FindInStores(const Key& key) {
  for (auto store = stores_.begin(); store != stores_.end(); ++store) {
    if (const EntryPtr entry = store->Find(key)) {
      for (auto nearer = stores_.begin(); nearer != store; ++nearer) nearer->Publish(entry);
      return Found{entry, store->origin()};
    }
  }
  return std::nullopt;
}

// Returns the entry that won.
EntryPtr Cache::Publish(EntryPtr entry, Manner manner) {
  for (GuardedStore& store : std::views::reverse(stores_)) entry = store.Publish(entry, manner);
  return entry;
}

// False if another process has it. If no store can say, we go ahead without one.
bool Cache::TakeLease(Flight& flight) {
  if (flight.patience && Clock::now() > *flight.patience) return true;
  const std::scoped_lock lock(flight.lease_mutex);
  for (GuardedStore& store : std::views::reverse(stores_)) {
    if (const std::optional<bool> granted = store.Lease(flight.key)) {
      if (*granted) flight.lessor = &store;
      return *granted;
    }
  }
  return true;
}

void Cache::KeepLease(const std::weak_ptr<Flight>& flight) {
  const auto renew = [this, flight] {
    const FlightPtr alive = flight.lock();
    if (!alive || stopping_) return;
    std::unique_lock lock(alive->lease_mutex);
    if (alive->lessor == nullptr) return;
    if (alive->Settle(Flight::Turn::kLapsed)) {
      return std::exchange(alive->lessor, nullptr)->Release(alive->key);
    }
    alive->lessor->Lease(alive->key);
    lock.unlock();
    KeepLease(flight);
  };
  store_calls_.Post(renew, kRenewalPeriod);
}

void Cache::ReleaseLease(Flight& flight) {
  const std::scoped_lock lock(flight.lease_mutex);
  if (GuardedStore* lessor = std::exchange(flight.lessor, nullptr)) lessor->Release(flight.key);
}

}  // namespace kiln
