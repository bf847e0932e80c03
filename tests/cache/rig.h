#pragma once

#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <filesystem>
#include <future>
#include <map>

#include "kiln/cache/cache.h"
#include "kiln/cache/disk_store.h"
#include "tests/cache/temporary_folder.h"

namespace kiln::test {

struct Counts : CacheObserver {
  void OnCompile(const KeyParts& /*parts*/, const std::string& /*team*/, double /*seconds*/,
                 const Error* /*error*/) override {
    ++compiles;
  }
  void OnStoreError(Origin /*store*/, const std::string& /*message*/) override { ++store_errors; }
  void OnWorkerRestart(std::string_view /*reason*/) override { ++restarts; }

  std::atomic<int> compiles = 0;
  std::atomic<int> store_errors = 0;
  std::atomic<int> restarts = 0;
};

inline WorkerOptions FakeWorkers(int count) { return {.workers = count, .program = FAKE_WORKER}; }

inline Key KeyOf(int number) { return Sha256(std::to_string(number)); }

inline std::shared_ptr<ArtifactStore> DiskIn(const TemporaryFolder& folder) {
  return std::make_shared<DiskStore>(StoreOptions{.cache_dir = folder.path()});
}

// A cache in front of fake workers, as one replica has.
struct Rig {
  explicit Rig(const WorkerOptions& workers,
               const std::vector<std::shared_ptr<ArtifactStore>>& stores = {},
               const StoreOptions& options = {}, const Quotas& quotas = {})
      : pool(workers, counts, quotas), cache(options, stores, pool, counts) {}

  static CompileJob JobOf(const std::string& payload, Caller caller = {}) {
    return {{Sha256(payload), Target(), "fake"}, [payload] { return payload; }, std::move(caller)};
  }
  std::future<Outcome> Ask(CompileJob job) {
    const auto promise = std::make_shared<std::promise<Outcome>>();
    std::future<Outcome> future = promise->get_future();
    cache.Get(std::move(job), [promise](const Outcome& outcome) { promise->set_value(outcome); });
    return future;
  }
  std::future<Outcome> Ask(const std::string& payload, const std::string& client = "",
                           bool use_cache = true) {
    CompileJob job = JobOf(payload, {.client = client});
    job.use_cache = use_cache;
    return Ask(std::move(job));
  }
  Found Get(const std::string& payload) { return std::get<Found>(Ask(payload).get()); }
  Error Failure(const std::string& payload) { return std::get<Error>(Ask(payload).get()); }

  Counts counts;
  WorkerPool pool;
  Cache cache;
};

template <typename Condition>
void Await(const Condition& condition) {
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(20);
  while (!condition() && Clock::now() < deadline) std::this_thread::sleep_for(Duration(1));
  REQUIRE(condition());
}

// A compile that lasts until it is let go.
class Gate {
 public:
  std::string payload() const { return "await " + (folder_.path() / "open").string(); }
  void Open() const { std::filesystem::create_directory(folder_.path() / "open"); }

 private:
  TemporaryFolder folder_;
};

}  // namespace kiln::test
