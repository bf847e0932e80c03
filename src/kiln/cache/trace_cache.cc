#include "kiln/cache/trace_cache.h"

#include <random>
#include <utility>

#include "kiln/cache/failure.h"

namespace kiln {
namespace {

using State = TraceAnswer::State;

constexpr int kTenders = 8;
constexpr size_t kMaxFlights = 4096;
constexpr size_t kMaxUnwrittenBytes = 128 << 20;
constexpr Duration kFirstPoll(5);
constexpr Duration kLongestPoll(50);

TraceAnswer AnswerWith(const EntryPtr& trace, Origin origin, const TraceQuery& query) {
  if (query.renews) return {.state = State::kGoAhead};
  return {.state = State::kFound, .trace = trace, .origin = query.round ? Origin::kJoined : origin};
}

// Its text names the round that it begins.
EntryPtr MakeNote(const TraceName& name) {
  std::random_device random;
  return MakeEntry(name.ToNoteKey(), Format("{:x}-{:x}", random(), random()));
}

Error Crowded() { return {ErrorCode::kBusy, "too many traces are under way; try again later"}; }

}  // namespace

// Holds the cache's mutex, and does what may call back into the cache only once it has let go.
class TraceCache::Lock {
 public:
  explicit Lock(TraceCache& cache) : lock_(cache.mutex_) {}
  ~Lock() {
    lock_.unlock();
    for (const auto& task : later_) task();
  }

  void Later(std::function<void()> task) { later_.push_back(std::move(task)); }
  void Answer(Done done, Outcome outcome) {
    Later([done = std::move(done), outcome = std::move(outcome)] { done(outcome); });
  }

 private:
  std::unique_lock<std::mutex> lock_;
  std::vector<std::function<void()>> later_;
};

// The work on one key. It lasts while anyone waits, holds the lease or writes.
struct TraceCache::Flight {
  struct Waiter {
    TraceQuery query;
    Done done;
    Clock::time_point turn_ends;
  };

  TraceName name;
  Duration poll = kFirstPoll;

  // Under TraceCache::mutex_.
  std::list<Waiter> waiters;
  std::optional<std::string> round;  // Known once a search has missed.
  std::string holder;
  Clock::time_point holder_lapses;
  int writes = 0;
  bool closed = false;

  // Held during calls on the stores, and taken before TraceCache::mutex_.
  std::mutex tending;
  GuardedStore* lessor = nullptr;
  Clock::time_point renewed;

  bool is_taken() const { return !holder.empty() || writes > 0; }
  bool has_waited() const { return !waiters.empty() && waiters.front().query.round; }
  bool IsPast(const TraceQuery& query) const { return !round->empty() && query.round != round; }

  // Answers those for whom `decide` has an outcome.
  template <typename Decide>
  void Answer(Lock& lock, const Decide& decide) {
    waiters.remove_if([&](Waiter& waiter) {
      std::optional<Outcome> outcome = decide(waiter);
      if (outcome) lock.Answer(std::move(waiter.done), std::move(*outcome));
      return outcome.has_value();
    });
  }

  // Sends ahead those who have waited since before a holder gave up.
  void BeginRound(std::string next, Lock& lock) {
    round = std::move(next);
    Answer(lock, [&](Waiter& waiter) -> std::optional<Outcome> {
      if (!waiter.query.round) waiter.query.round = round;
      if (!IsPast(waiter.query)) return std::nullopt;
      return TraceAnswer{.state = State::kGoAhead};
    });
  }

  void Serve(const EntryPtr& trace, Origin origin, Lock& lock) {
    Answer(lock, [&](const Waiter& waiter) { return AnswerWith(trace, origin, waiter.query); });
  }

  // Drops those who have left, and a holder that is silent, and ends the turns that are over.
  void Sweep(Lock& lock) {
    const Clock::time_point now = Clock::now();
    if (now > holder_lapses) holder.clear();
    Answer(lock, [&](const Waiter& waiter) -> std::optional<Outcome> {
      if (waiter.query.has_left && waiter.query.has_left()) {
        if (waiter.query.claimant == holder) holder.clear();
        return Abandoned();
      }
      if (!waiter.query.round || now < waiter.turn_ends) return std::nullopt;
      return TraceAnswer{.round = *waiter.query.round};
    });
  }
};

TraceCache::TraceCache(const Options& options, CacheObserver& observer)
    : options_(options),
      stores_(options.stores, observer, options.store_retry),
      memory_(options.memory_bytes),
      tenders_(kTenders),
      writer_(1) {}

void TraceCache::Stop() {
  {
    const Lock lock(*this);
    stopping_ = true;
  }
  writer_.Stop();
  tenders_.Stop();
}

void TraceCache::Claim(const TraceName& name, TraceQuery query, Done done) {
  Lock lock(*this);
  const Clock::time_point now = Clock::now();
  const std::optional<Remembered> known = memory_.Find(name.ToKey());
  if (known && (!options_.memory_life || now < known->confirmed + *options_.memory_life)) {
    return lock.Answer(std::move(done), AnswerWith(known->entry, Origin::kMemory, query));
  }
  const FlightPtr flight = Open(name, lock);
  if (!flight) return lock.Answer(std::move(done), stopping_ ? ShuttingDown() : Crowded());

  Duration turn = options_.turn;
  if (!query.round) query.round = flight->round;
  if (query.claimant == flight->holder) {
    flight->holder_lapses = now + options_.lease_life;
    // If it does not know, the answer that said so was lost.
    if (!query.renews) {
      return lock.Answer(std::move(done), TraceAnswer{State::kLeased, *flight->round});
    }
    turn /= 2;
  } else if (!flight->holder.empty() && flight->IsPast(query)) {
    // With no holder here, the next search tells: the claimant may know a later round than we do.
    return lock.Answer(std::move(done), TraceAnswer{.state = State::kGoAhead});
  }
  // A holder whose replica has gone is first in line here.
  const auto place = query.renews ? flight->waiters.begin() : flight->waiters.end();
  flight->waiters.insert(place, {std::move(query), std::move(done), now + turn});
}

void TraceCache::Put(const TraceName& name, std::string trace, Written done) {
  CheckTraceSize(trace.size());
  const EntryPtr entry = MakeEntry(name.ToKey(), std::move(trace));
  Lock lock(*this);
  const FlightPtr flight = unwritten_bytes_ < kMaxUnwrittenBytes ? Open(name, lock) : nullptr;
  if (!flight) throw stopping_ ? ShuttingDown() : Crowded();
  flight->Serve(entry, Origin::kMemory, lock);
  Conclude(flight, entry, std::move(done));
}

void TraceCache::GiveUp(const TraceName& name, const std::string& claimant, Written done) {
  Lock lock(*this);
  const auto open = flights_.find(name.ToKey());
  if (stopping_ || open == flights_.end() || open->second->holder != claimant) {
    return lock.Later([done = std::move(done)] { done(false); });
  }
  const EntryPtr note = MakeNote(name);
  open->second->BeginRound(note->artifact, lock);
  Conclude(open->second, note, [done = std::move(done)](bool /*written*/) { done(true); });
}

void TraceCache::Purge(std::vector<Digest> owners, const std::optional<Key>& key,
                       std::function<void(const Purged&)> done) {
  writer_.Post([this, owners = std::move(owners), key, done = std::move(done)] {
    PurgeTally tally;
    for (const Digest& owner : owners) {
      stores_.Purge(owner, key, tally);
      const Lock lock(*this);
      ++purges_;
      const auto is_owners = [&](const Remembered& known) { return known.owner == owner; };
      if (key ? memory_.Remove(TraceName{owner, *key}.ToKey()) : memory_.RemoveIf(is_owners)) {
        tally.Note(Origin::kMemory);
      }
    }
    done(tally.result());
  });
}

// Null if there is no room for another.
TraceCache::FlightPtr TraceCache::Open(const TraceName& name, Lock& lock) {
  if (stopping_) return nullptr;
  const Key key = name.ToKey();
  if (const auto open = flights_.find(key); open != flights_.end()) return open->second;
  if (flights_.size() == kMaxFlights) return nullptr;
  const auto flight = std::make_shared<Flight>();
  flight->name = name;
  lock.Later([this, flight] { tenders_.Post([this, flight] { KeepTending(flight); }); });
  return flights_[key] = flight;
}

// The lease lasts until the entry is written, or another process would take it and find nothing.
void TraceCache::Conclude(const FlightPtr& flight, const EntryPtr& entry, Written done) {
  Remember(flight->name.owner, entry);
  flight->holder.clear();
  ++flight->writes;
  const auto finish = [this, flight, done = std::move(done)](bool written) {
    // Or other processes would trace one after another.
    if (!written) stores_.Write(flight->name.owner, MakeNote(flight->name));
    {
      const std::scoped_lock both(flight->tending, mutex_);
      --flight->writes;
    }
    Tend(*flight);
    done(written);
  };
  Write(flight->name.owner, entry, Origin::kShared, finish);
}

void TraceCache::KeepTending(const FlightPtr& flight) {
  if (!Tend(*flight)) return;
  const Duration poll = std::exchange(flight->poll, std::min(2 * flight->poll, kLongestPoll));
  tenders_.Post([this, flight] { KeepTending(flight); }, poll);
}

// False once the flight needs no more tending.
bool TraceCache::Tend(Flight& flight) {
  const std::scoped_lock tending(flight.tending);
  const auto has = [&](const auto& condition) {
    const Lock lock(*this);
    return condition();
  };
  {
    Lock lock(*this);
    if (flight.closed) return false;
    flight.Sweep(lock);
    if (stopping_) {
      flight.holder.clear();
      flight.Answer(lock, [](const Flight::Waiter&) { return ShuttingDown(); });
    }
  }
  if (has([&] { return !flight.is_taken() && !flight.waiters.empty(); })) {
    Search(flight, has([&] { return flight.has_waited(); }));
  }

  if (flight.lessor != nullptr && !has([&] { return flight.is_taken(); })) {
    std::exchange(flight.lessor, nullptr)->Release(flight.name.ToKey());
  } else if (flight.lessor != nullptr && Clock::now() > flight.renewed + kLeaseLife / 5) {
    flight.lessor->Lease(flight.name.ToKey());
    flight.renewed = Clock::now();
  }

  const Lock lock(*this);
  if (flight.lessor != nullptr || flight.is_taken() || !flight.waiters.empty()) {
    return !stopping_ || flight.writes == 0;  // The writer tends it once more.
  }
  flight.closed = true;
  flights_.erase(flight.name.ToKey());
  return false;
}

void TraceCache::Search(Flight& flight, bool has_waited) {
  const uint64_t purges = purges_;
  const TraceStores::Sight sight = stores_.Look(flight.name, has_waited);
  if (sight.lessor != nullptr) {
    flight.lessor = sight.lessor;
    flight.renewed = Clock::now();
  }
  Lock lock(*this);
  // A put or a purge since the look may have made it untrue.
  if (flight.writes == 0 && purges == purges_ && !stopping_) Apply(flight, sight, lock);
}

void TraceCache::Apply(Flight& flight, const TraceStores::Sight& sight, Lock& lock) {
  const TraceName& name = flight.name;
  const EntryPtr known = Recall(name.ToKey());
  if (sight.trace) {
    flight.Serve(sight.trace, sight.origin, lock);
    Remember(name.owner, sight.trace);
    const bool is_news = !known || known->digest != sight.trace->digest;
    if (is_news && sight.origin == Origin::kShared && unwritten_bytes_ < kMaxUnwrittenBytes) {
      Write(name.owner, sight.trace, Origin::kDisk, [](bool /*written*/) {});
    }
    return;
  }
  if (known && !sight.decided) return flight.Serve(known, Origin::kMemory, lock);
  memory_.Remove(name.ToKey());

  const EntryPtr note = sight.note ? sight.note : Recall(name.ToNoteKey());
  flight.BeginRound(note ? note->artifact : "", lock);
  // If no store can say, we go ahead without its lease.
  if (flight.waiters.empty() || (sight.decided && sight.lessor == nullptr)) return;
  Flight::Waiter& first = flight.waiters.front();
  flight.holder = first.query.claimant;
  flight.holder_lapses = Clock::now() + options_.lease_life;
  lock.Answer(std::move(first.done), TraceAnswer{State::kLeased, *flight.round});
  flight.waiters.pop_front();
}

// Under the lock, so that puts reach the stores in the order in which they reached memory. Not once
// we are stopping, when the writer would run it here.
void TraceCache::Write(const Digest& owner, const EntryPtr& entry, Origin furthest, Written done) {
  unwritten_bytes_ += entry->artifact.size();
  writer_.Post([this, owner, entry, furthest, done = std::move(done)] {
    const bool written = stores_.Write(owner, entry, furthest) || stores_.empty();
    {
      const Lock lock(*this);
      unwritten_bytes_ -= entry->artifact.size();
    }
    done(written);
  });
}

void TraceCache::Remember(const Digest& owner, const EntryPtr& entry) {
  memory_.Remove(entry->key);  // Even if the new one is too large to keep.
  memory_.Put(entry->key, {owner, entry, Clock::now()}, sizeof(Entry) + entry->artifact.capacity());
}

EntryPtr TraceCache::Recall(const Key& key) {
  return memory_.Find(key).value_or(Remembered()).entry;
}

}  // namespace kiln
