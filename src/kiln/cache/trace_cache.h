#pragma once

#include <atomic>
#include <unordered_map>

#include "kiln/cache/lru.h"
#include "kiln/cache/trace_stores.h"

namespace kiln {

// Keeps traces, and has one claimant make each while the others wait. The server and a client's
// disk cache both use this one way. A waiter costs no thread, and each key costs the stores one
// poll however many wait. No method blocks, and each calls `done` once, on any thread, perhaps
// before it returns. Thread-safe.
class TraceCache {
 public:
  struct Options {
    std::vector<TraceStores::Store> stores;
    Duration store_retry{};
    size_t memory_bytes = 0;
    // How long memory may answer for the stores, if other processes write to them too.
    std::optional<Duration> memory_life;
    // A turn ends before a client would doubt its replica, or a holder's lease would lapse.
    Duration turn{2'000};
    Duration lease_life = kLeaseLife;
  };

  TraceCache(const Options& options, CacheObserver& observer);
  ~TraceCache() { Stop(); }

  // Claims fail, now and later. Writes are finished first.
  void Stop();

  using Outcome = std::variant<TraceAnswer, Error>;
  using Done = std::function<void(const Outcome&)>;
  void Claim(const TraceName& name, TraceQuery query, Done done);

  // Replaces the trace, whoever holds its lease. `done` hears whether it will outlive this process.
  // Throws kInvalid if it is too large, and kBusy if too many wait to be written.
  using Written = std::function<void(bool)>;
  void Put(const TraceName& name, std::string trace, Written done);
  // Sends all who wait ahead. It does nothing, and gives false, unless `claimant` is the holder.
  void GiveUp(const TraceName& name, const std::string& claimant, Written done);

  // Drops a key of each of these owners, or with none all that they have.
  void Purge(std::vector<Digest> owners, const std::optional<Key>& key,
             std::function<void(const Purged&)> done);

  size_t memory_bytes() const { return memory_.bytes(); }

 private:
  struct Flight;
  using FlightPtr = std::shared_ptr<Flight>;
  class Lock;
  struct Remembered {
    Digest owner;
    EntryPtr entry;
    Clock::time_point confirmed;
  };

  FlightPtr Open(const TraceName& name, Lock& lock);
  void Conclude(const FlightPtr& flight, const EntryPtr& entry, Written done);
  void KeepTending(const FlightPtr& flight);
  bool Tend(Flight& flight);
  void Search(Flight& flight, bool has_waited);
  void Apply(Flight& flight, const TraceStores::Sight& sight, Lock& lock);
  void Write(const Digest& owner, const EntryPtr& entry, Origin furthest, Written done);
  void Remember(const Digest& owner, const EntryPtr& entry);
  EntryPtr Recall(const Key& key);

  const Options options_;
  TraceStores stores_;
  Lru<Remembered> memory_;
  std::mutex mutex_;
  std::unordered_map<Key, FlightPtr, DigestHash> flights_;
  size_t unwritten_bytes_ = 0;
  std::atomic<uint64_t> purges_ = 0;
  bool stopping_ = false;
  TaskRunner tenders_;
  TaskRunner writer_;
};

}  // namespace kiln
