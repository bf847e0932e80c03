#include <catch2/generators/catch_generators.hpp>
#include <random>

#include "kiln/cache/trace_cache.h"
#include "kiln/cache/trace_ledger.h"
#include "tests/cache/faulty_store.h"
#include "tests/cache/rig.h"

namespace kiln::test {
namespace {

using enum TraceAnswer::State;

const TraceName kName{KeyOf(1), KeyOf(2)};
constexpr uint64_t kQuota = 256 << 10;

// A replica, or a process on a node. Each has its own DiskStore, and so its own file locks.
struct Keeper {
  explicit Keeper(const TraceCache::Options& options) : cache(options, counts) {}
  explicit Keeper(const TemporaryFolder& folder, Duration lease_life = kLeaseLife)
      : Keeper({.stores = {{DiskIn(folder), kQuota}},
                .memory_bytes = 1 << 20,
                .memory_life = Duration(),
                .turn = Duration(100),
                .lease_life = lease_life}) {}

  template <typename Result, typename Start>
  static std::future<Result> Begin(const Start& start) {
    const auto promise = std::make_shared<std::promise<Result>>();
    std::future<Result> future = promise->get_future();
    start([promise](const Result& result) { promise->set_value(result); });
    return future;
  }

  std::future<TraceCache::Outcome> Ask(const TraceQuery& query, const TraceName& name = kName) {
    return Begin<TraceCache::Outcome>([&](const auto& done) { cache.Claim(name, query, done); });
  }
  TraceAnswer Turn(const TraceQuery& query, const TraceName& name = kName) {
    return std::get<TraceAnswer>(Ask(query, name).get());
  }
  TraceAnswer Claim(TraceQuery query, const TraceName& name = kName) {
    while (true) {
      TraceAnswer answer = Turn(query, name);
      if (answer.state != kAskAgain) return answer;
      query.round = answer.round;
    }
  }
  // Empty for a miss.
  std::string Read(const TraceName& name = kName) {
    const TraceAnswer answer = Claim({"reader"}, name);
    return answer.trace ? answer.trace->artifact : "";
  }
  bool Put(const std::string& trace, const TraceName& name = kName) {
    return Begin<bool>([&](const auto& done) { cache.Put(name, trace, done); }).get();
  }
  bool GiveUp(const std::string& claimant, const TraceName& name = kName) {
    return Begin<bool>([&](const auto& done) { cache.GiveUp(name, claimant, done); }).get();
  }
  Purged Purge(const Digest& owner, const std::optional<Key>& key) {
    return Begin<Purged>([&](const auto& done) { cache.Purge({owner}, key, done); }).get();
  }

  Counts counts;
  TraceCache cache;
};

TEST_CASE("a thousand claimants wait for one trace, and cost the store one poll") {
  const auto store = std::make_shared<FaultyStore>();
  Keeper keeper({.stores = {{store, kQuota}}, .turn = Duration(60'000)});
  REQUIRE(keeper.Claim({"holder"}).state == kLeased);
  std::vector<std::future<TraceCache::Outcome>> waiters;
  waiters.reserve(1024);
  for (int i = 0; i < 1024; ++i) waiters.push_back(keeper.Ask({std::to_string(i)}));
  CHECK(keeper.Put("trace"));
  for (auto& waiter : waiters) {
    const auto answer = std::get<TraceAnswer>(waiter.get());
    REQUIRE((answer.trace->artifact == "trace" && answer.origin == Origin::kJoined));
  }
  CHECK(store->calls < 50);
}

TEST_CASE("the end of a lease reaches waiters here and in other processes") {
  const TemporaryFolder folder;
  Keeper first(folder, /*lease_life=*/Duration(60'000));
  Keeper second(folder);
  const TraceAnswer lease = first.Claim({"holder"});
  REQUIRE(lease.state == kLeased);
  Keeper& keeper = GENERATE(true, false) ? first : second;
  const TraceAnswer waited = keeper.Turn({"a"});
  REQUIRE(waited.state == kAskAgain);

  SECTION("a put") {
    first.Put("trace");
    CHECK(keeper.Claim({"a", waited.round}).origin == Origin::kJoined);
    CHECK(first.Claim({"holder", lease.round, /*renews=*/true}).state == kGoAhead);
  }
  SECTION("giving up, even between their turns, and even once another holds the lease") {
    CHECK_FALSE(first.GiveUp("a"));
    CHECK(first.GiveUp("holder"));
    CHECK(keeper.Claim({"a", waited.round}).state == kGoAhead);
    CHECK(first.Claim({"holder", lease.round, /*renews=*/true}).state == kGoAhead);
    CHECK(keeper.Claim({"later"}).state == kLeased);
    CHECK(keeper.Claim({"b", waited.round}).state == kGoAhead);
    CHECK(keeper.Turn({"later still"}).state == kAskAgain);
  }
  SECTION("a put that the store does not take") {
    CHECK_FALSE(first.Put(std::string(2 << 20, 'x')));
    CHECK(keeper.Claim({"a", waited.round}).state == kGoAhead);
  }
  SECTION("the holder's death, after which one takes over") {
    first.Ask({"holder", lease.round, /*renews=*/true, [] { return true; }}).wait();
    CHECK(keeper.Claim({"a", waited.round}).state == kLeased);
    CHECK(keeper.Turn({"b", waited.round}).state == kAskAgain);
  }
}

TEST_CASE("processes do not take turns at the lease of a disk that keeps nothing") {
  const TemporaryFolder folder;
  const auto make = [&] {
    const StoreOptions full{.cache_dir = folder.path(), .disk_cache = {1}};
    return Keeper({.stores = {{std::make_shared<DiskStore>(full)}}, .turn = Duration(10)});
  };
  std::array keepers{make(), make(), make()};
  REQUIRE(keepers[0].Claim({"holder"}).state == kLeased);
  const TraceAnswer waited = keepers[1].Turn({"a"});
  REQUIRE(waited.state == kAskAgain);
  CHECK_FALSE(keepers[0].Put("trace"));
  CHECK(keepers[1].Turn({"a", waited.round}).state == kLeased);
  CHECK(keepers[2].Turn({"b", waited.round}).state == kLeased);
}

TEST_CASE("the lease of a silent holder lapses") {
  const TemporaryFolder folder;
  Keeper keeper(folder, /*lease_life=*/Duration(50));
  CHECK(keeper.Claim({"silent"}).state == kLeased);
  CHECK(keeper.Claim({"next"}).state == kLeased);
}

TEST_CASE("a trace is its owner's, can be replaced, and is never a kernel") {
  const TemporaryFolder folder;
  Rig rig(FakeWorkers(1), {DiskIn(folder)});
  const CompileJob job = Rig::JobOf("kernel");
  const TraceName name{{}, job.parts.ToKey()};
  Keeper keeper(folder);
  keeper.Put("first", name);
  CHECK(rig.Get("kernel").origin == Origin::kCompiled);
  CHECK(keeper.Read({KeyOf(1), name.key}).empty());
  Keeper(folder).Put("second", name);
  CHECK(keeper.Read(name) == "second");
  CHECK_THROWS_AS(keeper.Put(std::string(kMaxTraceBytes + 1, 'x')), Error);
}

TEST_CASE("an owner's traces keep to its quota, and push out nobody else's") {
  const TemporaryFolder folder;
  Keeper first(folder);
  Keeper second(folder);
  first.Put("other's", {KeyOf(-1), KeyOf(0)});
  const std::string trace(kQuota / 4, 'x');
  const auto flood = [&](Keeper& keeper, int from) {
    for (int i = from; i < from + 20; ++i) {
      keeper.Put(trace, {kName.owner, KeyOf(i)});
      keeper.Claim({"quitter"}, {kName.owner, KeyOf(-i)});
      keeper.GiveUp("quitter", {kName.owner, KeyOf(-i)});
    }
  };
  auto other = std::async(std::launch::async, flood, std::ref(second), 100);
  flood(first, 200);
  other.get();
  CHECK(first.Put(trace));
  CHECK_FALSE(first.Put(std::string(kQuota + 1, 'x'), {kName.owner, KeyOf(0)}));
  CHECK(DiskStore({.cache_dir = folder.path()}).Measure().bytes < kQuota + (32 << 10));
  CHECK(second.Read() == trace);
  CHECK(second.Read({KeyOf(-1), KeyOf(0)}) == "other's");
}

TEST_CASE("a trace that is purged, damaged or not in its ledger is a miss") {
  const TemporaryFolder folder;
  const auto disk = DiskIn(folder);
  const TraceName others{KeyOf(-1), kName.key};
  Keeper keeper({.stores = {{disk, kQuota}}, .memory_bytes = 1 << 20});
  keeper.Put("trace");
  keeper.Put("other's", others);
  CHECK(keeper.Claim({"a"}).origin == Origin::kMemory);
  SECTION("purged") {
    const Purged purged =
        keeper.Purge(kName.owner, GENERATE(std::optional(kName.key), std::nullopt));
    CHECK(std::get<0>(purged) == std::vector{Origin::kDisk, Origin::kMemory});
    CHECK(keeper.Read().empty());
    keeper.GiveUp("reader");
  }
  SECTION("damaged") { disk->Replace(kName.ToKey(), *disk->Get(others.ToKey())); }
  SECTION("unlisted") { disk->Remove(TraceLedger::KeyOf(kName.owner)); }
  CHECK(Keeper(folder).Read().empty());
  CHECK(Keeper(folder).Read(others) == "other's");
}

TEST_CASE("the shared store decides, and the disk stands in while it is down") {
  const TemporaryFolder folder;
  const auto shared = std::make_shared<FaultyStore>();
  Keeper({.stores = {{shared, kQuota}}}).Put("trace");
  Keeper keeper({.stores = {{DiskIn(folder), kQuota}, {shared, kQuota}}});
  CHECK(keeper.Claim({"a"}).origin == Origin::kShared);
  Await([&] { return DiskIn(folder)->Get(kName.ToKey()).has_value(); });
  shared->fault = FaultyStore::Fault::kDown;
  CHECK(keeper.Claim({"a"}).origin == Origin::kDisk);
  CHECK(std::holds_alternative<Error>(keeper.Purge(KeyOf(-1), std::nullopt)));
  shared->fault = FaultyStore::Fault::kNone;
  shared->Remove(kName.ToKey());
  CHECK(keeper.Read().empty());
  CHECK_FALSE(DiskIn(folder)->Get(kName.ToKey()));
}

TEST_CASE("with no store, memory keeps traces, and stopping answers those who wait") {
  Keeper keeper({.memory_bytes = 1 << 20, .turn = Duration(60'000)});
  CHECK(keeper.Put("trace", {}));
  CHECK(keeper.Read({}) == "trace");
  REQUIRE(keeper.Claim({"holder"}).state == kLeased);
  auto waiter = keeper.Ask({"waiter"});
  keeper.cache.Stop();
  CHECK(std::get<Error>(waiter.get()).code() == ErrorCode::kUnavailable);
  CHECK(std::holds_alternative<Error>(keeper.Ask({"later"}).get()));
}

TEST_CASE("claims, puts and purges at random all end, with their own key's trace") {
  const TemporaryFolder folder;
  std::array keepers{Keeper(folder), Keeper(folder)};
  const auto work = [&](int seed) {
    std::mt19937 random(seed);
    bool right = true;
    for (int i = 0; i < 25; ++i) {
      Keeper& keeper = keepers[random() % 2];
      const TraceName name{kName.owner, KeyOf(static_cast<int>(random() % 3))};
      const std::string claimant = Format("{} {}", seed, i);
      const TraceAnswer answer = keeper.Claim({claimant}, name);
      if (answer.trace) {
        right = right && answer.trace->artifact == ToHex(name.key);
        keeper.Purge(name.owner, name.key);
      } else {
        random() % 2 == 0 ? keeper.Put(ToHex(name.key), name) : keeper.GiveUp(claimant, name);
      }
    }
    return right;
  };
  std::array<std::future<bool>, 6> threads;
  for (int i = 0; i < 6; ++i) threads[i] = std::async(std::launch::async, work, i);
  for (auto& thread : threads) CHECK(thread.get());
}

}  // namespace
}  // namespace kiln::test
