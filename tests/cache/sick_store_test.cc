// Stores that are slow, or wrong in one place.

#include <sys/stat.h>

#include <catch2/generators/catch_generators.hpp>
#include <fstream>

#include "tests/cache/faulty_store.h"
#include "tests/cache/rig.h"

namespace kiln::test {
namespace {

namespace fs = std::filesystem;
using enum FaultyStore::Fault;

fs::path PathOf(const TemporaryFolder& folder, const Key& key) {
  return folder.path() / "artifacts" / ToHex(key).substr(0, 2) / ToHex(key);
}

TEST_CASE("a store that stays slow is bypassed until it is quick again") {
  const auto store = std::make_shared<FaultyStore>();
  Counts counts;
  GuardedStore guard(store, counts, /*retry=*/Duration(300));
  guard.Publish(MakeEntry(KeyOf(1), "a"));
  store->latency_ms = 250;
  CHECK(guard.Find(KeyOf(1)) != nullptr);
  CHECK(counts.store_errors == 0);
  CHECK(guard.Find(KeyOf(1)) != nullptr);
  CHECK(counts.store_errors == 1);
  CHECK(guard.Find(KeyOf(1)) == nullptr);
  store->latency_ms = 0;
  Await([&] { return guard.Find(KeyOf(1)) != nullptr; });
  CHECK(guard.Find(KeyOf(1)) != nullptr);
}

TEST_CASE("a store that was silent comes back for a write, with no read before it") {
  const auto store = std::make_shared<FaultyStore>();
  Counts counts;
  GuardedStore guard(store, counts, /*retry=*/Duration(50), /*deadline=*/Duration(200));
  store->fault = kSilent;
  CHECK(guard.Find(KeyOf(1)) == nullptr);
  CHECK(guard.Remove(KeyOf(1), GuardedStore::Manner::kInsist) == std::nullopt);
  store->fault = kNone;
  Await([&] { return guard.Remove(KeyOf(1)).has_value(); });
}

TEST_CASE("a slow link that moves data is waited for") {
  const auto store = std::make_shared<FaultyStore>();
  Counts counts;
  GuardedStore guard(store, counts, Duration(60'000), /*deadline=*/Duration(200));
  guard.Publish(MakeEntry(KeyOf(1), "a"));
  store->latency_ms = 300;
  store->bytes_each_ms = 4096;
  for (int i = 0; i < 2; ++i) CHECK(guard.Find(KeyOf(1)) != nullptr);
  CHECK(counts.store_errors == 0);
}

TEST_CASE("a worker goes on compiling while the store keeps it waiting") {
  const auto store = std::make_shared<FaultyStore>();
  Rig rig(FakeWorkers(1), {store});
  rig.Get("starts the worker");
  store->fault = kSilentOnWrites;
  std::vector<std::future<Outcome>> requests(8);
  for (size_t i = 0; i < requests.size(); ++i) requests[i] = rig.Ask(std::to_string(i));
  Await([&] { return rig.counts.compiles == 9; });
  CHECK(rig.counts.store_errors == 0);  // No write has timed out yet.
  store->fault = kNone;
  for (auto& request : requests) CHECK(std::holds_alternative<Found>(request.get()));
}

TEST_CASE("a lease is renewed while its compile runs, and given up while that waits") {
  const auto store = std::make_shared<FaultyStore>();
  store->latency_ms = 50;  // So both are leased before either compile begins.
  const Gate one;
  const Gate other;
  Rig rig(FakeWorkers(1), {store});
  std::array requests{rig.Ask(one.payload()), rig.Ask(other.payload())};
  Await([&] { return store->leases >= 3 && store->releases == 1; });
  one.Open();
  other.Open();
  for (auto& request : requests) CHECK(std::holds_alternative<Found>(request.get()));
  CHECK(rig.counts.compiles == 2);
}

TEST_CASE("one bad entry on disk costs one compile") {
  const TemporaryFolder folder;
  Rig rig(FakeWorkers(1), {DiskIn(folder)}, {.memory_cache = {0}});
  rig.Get("good");
  const fs::path path = PathOf(folder, rig.Get("bad").entry->key);
  SECTION("that others can write") { fs::permissions(path, fs::perms::all); }
  SECTION("that is no file") {
    fs::remove(path);
    switch (GENERATE(0, 1, 2)) {
      case 0:
        fs::create_directory(path);
        break;
      case 1:
        fs::create_symlink(path, path);
        break;
      default:
        mkfifo(path.c_str(), S_IRWXU);
    }
  }
  SECTION("that is huge") { fs::resize_file(path, uint64_t{2} << 30); }
  CHECK(rig.Get("bad").origin == Origin::kCompiled);
  CHECK(rig.Get("good").origin == Origin::kDisk);
  CHECK(rig.Get("bad").origin == Origin::kDisk);
  CHECK(rig.counts.store_errors == 1);
}

TEST_CASE("one bad shard costs only its own keys") {
  const TemporaryFolder folder;
  Rig rig(FakeWorkers(1), {DiskIn(folder)}, {.memory_cache = {0}});
  const fs::path shard = PathOf(folder, rig.Get("bad").entry->key).parent_path();
  rig.Get("good");
  Await([&] { return std::distance(fs::directory_iterator(shard), {}) == 1; });
  fs::remove_all(shard);
  std::ofstream(shard) << "in the way";
  CHECK(rig.Get("bad").origin == Origin::kCompiled);
  CHECK(rig.Get("good").origin == Origin::kDisk);
  rig.Get("new");
  CHECK(rig.Get("new").origin == Origin::kDisk);
}

TEST_CASE("the disk's bound stays true whatever a cleaner deletes") {
  constexpr int kRoom = 1200;
  const TemporaryFolder folder;
  DiskStore store({.cache_dir = folder.path(), .disk_cache = {kRoom * 4096}});
  for (int i = 0; i < kRoom; ++i) store.Add(KeyOf(i), "value");
  SECTION("entries") {
    for (int i = 400; i < kRoom; ++i) fs::remove(PathOf(folder, KeyOf(i)));
    for (int i = 1; i <= 600; ++i) store.Add(KeyOf(-i), "value");
    CHECK(store.Measure().entries == 1000);
  }
  SECTION("the ledger") {
    fs::remove(folder.path() / "artifacts/total");
    for (int i = 1; i <= 600; ++i) store.Add(KeyOf(-i), "value");
    CHECK(store.Measure().entries <= kRoom);
  }
}

TEST_CASE("warming fills a store that lost the key, and purging empties them all") {
  const TemporaryFolder folder;
  const auto shared = std::make_shared<FaultyStore>();
  Rig rig(FakeWorkers(1), {DiskIn(folder), shared});
  const Key key = rig.Get("a").entry->key;
  shared->fault = kDown;
  rig.Get("finds it down");
  shared->fault = kNone;
  shared->Remove(key);
  fs::remove(PathOf(folder, key));
  CompileJob job = Rig::JobOf("a");
  job.warm = true;
  CHECK(std::get<Found>(rig.Ask(job).get()).origin == Origin::kMemory);

  const auto purge = [&] {
    const auto promise = std::make_shared<std::promise<Purged>>();
    rig.cache.Purge(key, [promise](const Purged& purged) { promise->set_value(purged); });
    return promise->get_future().get();
  };
  CHECK(std::get<0>(purge()) == std::vector{Origin::kShared, Origin::kDisk, Origin::kMemory});
  CHECK(rig.Get("a").origin == Origin::kCompiled);
  shared->fault = kDown;
  CHECK(std::holds_alternative<Error>(purge()));
}

}  // namespace
}  // namespace kiln::test
