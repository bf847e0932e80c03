#include <fstream>

#include "kiln/cache/disk_store.h"
#include "kiln/cache/valkey_store.h"
#include "tests/cache/faulty_store.h"
#include "tests/cache/rig.h"

namespace kiln::test {
namespace {

namespace fs = std::filesystem;

using enum FaultyStore::Fault;

TEST_CASE("any change to an entry, or another key, is noticed") {
  const std::string bytes = Encode(*MakeEntry(KeyOf(1), "artifact"));
  CHECK(Decode(KeyOf(1), bytes)->artifact == "artifact");
  CHECK(Decode(KeyOf(2), bytes) == nullptr);
  CHECK(Decode(KeyOf(1), bytes + "x") == nullptr);
  for (size_t i = 0; i < bytes.size(); ++i) {
    std::string flipped = bytes;
    flipped[i] ^= 1;
    CHECK(Decode(KeyOf(1), flipped) == nullptr);
    CHECK(Decode(KeyOf(1), bytes.substr(0, i)) == nullptr);
  }
}

TEST_CASE("each part of a key changes it") {
  const KeyParts parts{KeyOf(1), Target(), "build"};
  CHECK(parts.ToKey() != KeyParts{KeyOf(2), Target(), "build"}.ToKey());
  CHECK(parts.ToKey() != KeyParts{KeyOf(1), Target::Parse("cuda:sm_90"), "build"}.ToKey());
  CHECK(parts.ToKey() != KeyParts{KeyOf(1), Target(), "other"}.ToKey());
}

TEST_CASE("a store that is down or silent is counted, bypassed and tried again") {
  for (const auto fault : {kDown, kSilent}) {
    const auto store = std::make_shared<FaultyStore>();
    Counts counts;
    GuardedStore guard(store, counts, /*retry=*/Duration(500), /*deadline=*/Duration(300));
    guard.Publish(MakeEntry(KeyOf(1), "a"));
    store->fault = fault;
    CHECK(guard.Find(KeyOf(1)) == nullptr);
    const int calls = store->calls;
    CHECK(guard.Find(KeyOf(1)) == nullptr);
    CHECK(guard.Lease(KeyOf(1)) == std::nullopt);
    CHECK(store->calls == calls);
    CHECK(counts.store_errors == 1);
    store->fault = kNone;
    Await([&] { return guard.Find(KeyOf(1)) != nullptr; });
  }
}

TEST_CASE("a full store still serves what it has") {
  const auto store = std::make_shared<FaultyStore>();
  Counts counts;
  GuardedStore guard(store, counts, Duration(60'000));
  guard.Publish(MakeEntry(KeyOf(1), "a"));
  store->fault = kFull;
  CHECK(guard.Publish(MakeEntry(KeyOf(2), "b"))->artifact == "b");
  CHECK(guard.Find(KeyOf(1)) != nullptr);
  CHECK(counts.store_errors == 1);
}

TEST_CASE("the first entry published wins, unless it is damaged") {
  const auto store = std::make_shared<FaultyStore>();
  Counts counts;
  GuardedStore guard(store, counts, Duration(60'000));
  store->Add(KeyOf(1), "damaged");
  CHECK(guard.Publish(MakeEntry(KeyOf(1), "first"))->artifact == "first");
  CHECK(guard.Publish(MakeEntry(KeyOf(1), "second"))->artifact == "first");
  CHECK(counts.store_errors == 1);
}

TEST_CASE("the disk stays within its bound, whoever writes") {
  const TemporaryFolder folder;
  // Both more and fewer entries than one eviction looks at.
  for (const uint64_t entries : {8, 600}) {
    const StoreOptions options{.cache_dir = folder.path(), .disk_cache = {entries * 4096}};
    const auto write = [&](int first) {
      DiskStore store(options);
      for (int i = first; i < first + 500; ++i) store.Add(KeyOf(i), "value");
    };
    auto other = std::async(std::launch::async, write, 1000);
    write(0);
    other.get();
    DiskStore store(options);
    store.Add(KeyOf(-1), "newest");
    CHECK(store.Get(KeyOf(-1)) == "newest");
    CHECK(store.Measure().bytes <= options.disk_cache.bytes + 4096);
    CHECK(store.Measure().entries >= entries / 2);
    store.Purge();
  }
}

TEST_CASE("eviction spares what was used lately, and purging what kiln did not write") {
  const TemporaryFolder folder;
  DiskStore store({.cache_dir = folder.path(), .disk_cache = {4 * 4096}});
  for (int i = 0; i < 4; ++i) store.Add(KeyOf(i), "value");
  for (const auto& item : fs::recursive_directory_iterator(folder.path())) {
    fs::last_write_time(item, fs::last_write_time(item) - std::chrono::hours(1));
  }
  store.Get(KeyOf(0));
  store.Add(KeyOf(4), "value");
  store.Add(KeyOf(5), "value");
  CHECK(store.Get(KeyOf(0)) == "value");

  const fs::path foreign = folder.path() / "artifacts" / ToHex(KeyOf(0)).substr(0, 2) / "notes";
  std::ofstream(foreign) << "mine";
  CHECK(store.Purge().entries > 0);
  CHECK(store.Measure().entries == 0);
  CHECK(fs::exists(foreign));
}

TEST_CASE("a folder that others can write is used only on trust") {
  const TemporaryFolder folder;
  DiskStore wary({.cache_dir = folder.path()});
  wary.Add(KeyOf(1), "value");
  fs::permissions(folder.path(), fs::perms::all);
  CHECK_THROWS_AS(wary.Get(KeyOf(1)), Error);
  CHECK(DiskStore({.cache_dir = folder.path(), .trust_cache_dir = true}).Get(KeyOf(1)) == "value");
}

TEST_CASE("the lease of a frozen process runs out") {
  const TemporaryFolder folder;
  DiskStore frozen({.cache_dir = folder.path()});
  DiskStore other({.cache_dir = folder.path()});
  CHECK(frozen.Lease(KeyOf(1)));
  CHECK_FALSE(other.Lease(KeyOf(1)));
  for (const auto& item : fs::recursive_directory_iterator(folder.path())) {
    fs::last_write_time(item, fs::last_write_time(item) - 2 * kLeaseLife);
  }
  CHECK(other.Lease(KeyOf(1)));
}

TEST_CASE("Valkey needs TLS and a password") {
  CHECK_NOTHROW(ValkeyStore({.url = "rediss://user:p%40ss@[::1]:6380/2"}, false));
  CHECK_NOTHROW(ValkeyStore({.url = "redis://localhost"}, true));
  CHECK_THROWS_AS(ValkeyStore({.url = "redis://:password@localhost"}, false), Error);
  CHECK_THROWS_AS(ValkeyStore({.url = "rediss://localhost"}, false), Error);
  CHECK_THROWS_AS(ValkeyStore({.url = "localhost:6379"}, true), Error);
}

}  // namespace
}  // namespace kiln::test
