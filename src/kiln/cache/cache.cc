#include "kiln/cache/cache.h"

#include <ranges>

#include "kiln/cache/worker_protocol.h"

namespace kiln {
namespace {

constexpr int kSearchThreads = 16;
// A graph that beat the compiler is refused for this long, so that it cannot hold every worker.
constexpr Duration kQuarantine(60'000);
constexpr size_t kRefusalBytes = 1 << 20;
constexpr Duration kFirstPoll(5);
constexpr Duration kLongestPoll(200);

}  // namespace

// The work on one key. One thread at a time moves it along.
struct Cache::Flight {
  CompileJob job;
  Key key{};
  WorkerRequest request;
  Duration poll = kFirstPoll;
  // Set at the first sight of another's lease. No honest holder takes longer than this.
  std::optional<Clock::time_point> patience;
  std::vector<Done> waiters;  // Under Cache::mutex_.
};

Cache::Cache(const StoreOptions& options, const std::vector<std::shared_ptr<ArtifactStore>>& stores,
             WorkerPool& pool, CacheObserver& observer)
    : pool_(pool),
      observer_(observer),
      memory_(options.memory_cache.bytes),
      refusals_(kRefusalBytes),
      searches_(kSearchThreads) {
  for (const auto& store : stores) stores_.emplace_back(store, observer, options.store_retry);
}

void Cache::Stop() {
  pool_.Stop();
  stopping_ = true;
  searches_.Stop();
}

void Cache::Get(CompileJob job, Done done) {
  if (FlightPtr flight = Begin(std::move(job), std::move(done))) {
    searches_.Post([this, flight] { Search(flight); });
  }
}

void Cache::GetHere(CompileJob job, Done done) {
  if (const FlightPtr flight = Begin(std::move(job), std::move(done))) Search(flight);
}

bool Cache::Join(const Key& key, Done done) {
  const std::scoped_lock lock(mutex_);
  const auto flight = flights_.find(key);
  if (flight == flights_.end()) return false;
  flight->second->waiters.push_back(std::move(done));
  return true;
}

// Returns a new flight, or null if the job was answered or joined one.
Cache::FlightPtr Cache::Begin(CompileJob job, Done done) {
  auto flight = std::make_shared<Flight>();
  flight->key = job.parts.ToKey();
  flight->job = std::move(job);
  if (flight->job.use_cache) {
    std::unique_lock lock(mutex_);
    if (const std::optional<Outcome> known = Remembered(flight->key)) {
      lock.unlock();
      done(*known);
      return nullptr;
    }
    const auto [first, is_new] = flights_.try_emplace(flight->key, flight);
    first->second->waiters.push_back(std::move(done));
    return is_new ? flight : nullptr;
  }
  flight->waiters.push_back(std::move(done));
  return flight;
}

std::optional<Outcome> Cache::Remembered(const Key& key) {
  if (EntryPtr entry = FindInMemory(key)) return Found{std::move(entry), Origin::kMemory};
  const std::optional<Refusal> refusal = refusals_.Find(key);
  if (refusal && Clock::now() < refusal->until) return refusal->error;
  return std::nullopt;
}

void Cache::Search(const FlightPtr& flight) {
  if (const auto found = flight->job.use_cache ? FindInStores(flight->key) : std::nullopt) {
    Finish(*flight, *found);
    return;
  }
  try {
    const auto payload = std::exchange(flight->job.payload, nullptr);
    flight->request = {worker_protocol::kCompile, flight->job.parts.target, payload()};
  } catch (const std::exception& error) {
    Finish(*flight, Error(ErrorCode::kInternal, error.what()));
    return;
  }
  Enqueue(flight);
}

void Cache::Enqueue(const FlightPtr& flight) {
  const auto run = [this, flight](Worker& worker) -> std::function<void()> {
    if (std::optional<Outcome> outcome = Build(*flight, worker)) {
      return [this, flight, outcome = std::move(*outcome)] { Finish(*flight, outcome); };
    }
    return [this, flight] { AwaitOtherProcess(flight); };
  };
  const auto refuse = [this, flight](const Error& error) { Finish(*flight, error); };
  pool_.Submit(flight->job.client, {run, refuse, flight->request.payload.size()});
}

// Empty if another process is compiling the key. The lease is taken only once a worker is free, so
// replicas that are asked for the same keys share them out.
std::optional<Outcome> Cache::Build(Flight& flight, Worker& worker) {
  if (!flight.job.use_cache) return Compile(flight, worker, nullptr);
  const std::optional<GuardedStore*> lessor = Lease(flight);
  if (!lessor) return std::nullopt;

  // It may have been published while we queued.
  std::optional<Outcome> outcome = FindInStores(flight.key);
  if (!outcome) {
    outcome = Compile(flight, worker, *lessor);
    if (Found* found = std::get_if<Found>(&*outcome)) {
      for (GuardedStore& store : std::views::reverse(stores_)) {
        found->entry = store.Publish(found->entry);
      }
    }
  }
  if (*lessor != nullptr) (*lessor)->Release(flight.key);
  return outcome;
}

void Cache::AwaitOtherProcess(const FlightPtr& flight) {
  if (!flight->patience) {
    flight->patience = Clock::now() + pool_.options().compile_timeout + 2 * kLeaseLife;
  }
  const auto look = [this, flight] {
    if (stopping_) return Enqueue(flight);
    if (const auto found = FindInStores(flight->key)) return Finish(*flight, *found);
    const std::optional<GuardedStore*> lessor = Lease(*flight);
    if (!lessor) return AwaitOtherProcess(flight);
    // The holder has gone. Nothing would renew this lease in the queue.
    if (*lessor != nullptr) (*lessor)->Release(flight->key);
    Enqueue(flight);
  };
  searches_.Post(look, std::exchange(flight->poll, std::min(flight->poll * 2, kLongestPoll)));
}

void Cache::Finish(Flight& flight, const Outcome& outcome) {
  const Found* found = std::get_if<Found>(&outcome);
  std::vector<Done> waiters;
  {
    const std::scoped_lock lock(mutex_);
    waiters = std::move(flight.waiters);
    if (flight.job.use_cache) {
      flights_.erase(flight.key);
      if (found != nullptr) {
        memory_.Put(flight.key, found->entry, sizeof(Entry) + found->entry->artifact.capacity());
      } else if (const auto& error = std::get<Error>(outcome);
                 error.code() == ErrorCode::kInternal) {
        refusals_.Put(flight.key, {error, Clock::now() + kQuarantine}, std::strlen(error.what()));
      }
    }
  }
  const bool compiled = found != nullptr && found->origin == Origin::kCompiled;
  const Outcome joined = compiled ? Found{found->entry, Origin::kJoined} : outcome;
  for (size_t i = 0; i < waiters.size(); ++i) waiters[i](i == 0 ? outcome : joined);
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

// The store that granted the lease, null to go ahead without one, or empty if another holds it.
std::optional<GuardedStore*> Cache::Lease(const Flight& flight) {
  if (flight.patience && Clock::now() > *flight.patience) return nullptr;
  for (GuardedStore& store : std::views::reverse(stores_)) {
    if (const std::optional<bool> granted = store.Lease(flight.key)) {
      return *granted ? std::optional(&store) : std::nullopt;
    }
  }
  return nullptr;
}

Outcome Cache::Compile(const Flight& flight, Worker& worker, GuardedStore* lessor) {
  const KeyParts& parts = flight.job.parts;
  const Clock::time_point start = Clock::now();
  Outcome outcome;
  ++compiles_in_flight_;
  try {
    WorkerReply reply = worker.Call(flight.request, [&] {
      if (lessor != nullptr) lessor->Lease(flight.key);
    });
    if (reply.fingerprint != parts.fingerprint) {
      Fail(ErrorCode::kIncompatible, "the compiler changed from {} to {} under this process",
           parts.fingerprint, reply.fingerprint);
    }
    outcome = Found{MakeEntry(flight.key, std::move(reply.payload))};
  } catch (const Error& error) {
    outcome = error;
  } catch (const std::exception& error) {
    outcome = Error(ErrorCode::kInternal, error.what());
  }
  --compiles_in_flight_;
  const std::chrono::duration<double> taken = Clock::now() - start;
  observer_.OnCompile(parts, taken.count(), std::get_if<Error>(&outcome));
  return outcome;
}

}  // namespace kiln
