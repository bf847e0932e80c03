#include <random>
#include <set>

#include "tests/cache/rig.h"

namespace kiln::test {
namespace {

TEST_CASE("many requests for one key make one compile") {
  const Gate gate;
  Rig rig(FakeWorkers(2));
  std::vector<std::future<Outcome>> requests(100);
  for (auto& request : requests) request = rig.Ask(gate.payload());
  gate.Open();
  const Found first = std::get<Found>(requests[0].get());
  CHECK(first.origin == Origin::kCompiled);
  for (size_t i = 1; i < requests.size(); ++i) {
    const Found joined = std::get<Found>(requests[i].get());
    CHECK(joined.origin == Origin::kJoined);
    CHECK(joined.entry == first.entry);
  }
  CHECK(rig.Get(gate.payload()).origin == Origin::kMemory);
  CHECK(rig.counts.compiles == 1);
}

TEST_CASE("a job that bypasses the caches neither reads nor fills them") {
  const TemporaryFolder folder;
  Rig rig(FakeWorkers(1), {DiskIn(folder)});
  CHECK(std::get<Found>(rig.Ask("a", "", false).get()).origin == Origin::kCompiled);
  CHECK(std::filesystem::is_empty(folder.path()));
  CHECK(rig.Get("a").origin == Origin::kCompiled);
  CHECK(std::get<Found>(rig.Ask("a", "", false).get()).origin == Origin::kCompiled);
}

TEST_CASE("hits pass a full queue, which sheds the greediest client") {
  const TemporaryFolder folder;
  Rig(FakeWorkers(1), {DiskIn(folder)}).Get("on disk");
  const Gate gate;
  WorkerOptions workers = FakeWorkers(1);
  workers.queue = 3;
  Rig rig(workers, {DiskIn(folder)});
  rig.Get("in memory");
  [[maybe_unused]] auto running = rig.Ask(gate.payload());
  Await([&] { return rig.cache.compiles_in_flight() == 1; });

  std::vector<std::future<Outcome>> greedy;
  for (size_t i = 0; i < 3; ++i) {
    greedy.push_back(rig.Ask(Format("greedy {}", i), "greedy"));
    Await([&] { return rig.pool.queue_depth() == i + 1; });
  }
  CHECK(std::get<Error>(rig.Ask("one more", "greedy").get()).code() == ErrorCode::kBusy);
  auto modest = rig.Ask("modest", "modest");
  CHECK(std::get<Error>(greedy[2].get()).code() == ErrorCode::kBusy);
  CHECK(rig.Get("in memory").origin == Origin::kMemory);
  CHECK(rig.Get("on disk").origin == Origin::kDisk);

  gate.Open();
  CHECK(std::holds_alternative<Found>(modest.get()));
  CHECK(std::holds_alternative<Found>(greedy[1].get()));
}

TEST_CASE("compiles one after another share a worker until it is recycled") {
  WorkerOptions workers = FakeWorkers(4);
  workers.recycle_after = 10;
  Rig rig(workers);
  std::set<std::string> processes;
  for (int i = 0; i < 30; ++i) {
    const std::string artifact = rig.Get(std::to_string(i)).entry->artifact;
    processes.insert(artifact.substr(artifact.rfind(' ')));
  }
  CHECK(processes.size() == 3);
}

TEST_CASE("stopping answers what runs, what waits and what waits for another process") {
  const TemporaryFolder folder;
  const Gate held;
  const Gate running;
  Rig other(FakeWorkers(1), {DiskIn(folder)});
  [[maybe_unused]] auto others = other.Ask(held.payload());
  Await([&] { return other.cache.compiles_in_flight() == 1; });

  std::vector<std::future<Outcome>> requests;
  {
    Rig rig(FakeWorkers(1), {DiskIn(folder)});
    requests.push_back(rig.Ask(held.payload()));
    requests.push_back(rig.Ask(running.payload()));
    Await([&] { return rig.cache.compiles_in_flight() == 1; });
    requests.push_back(rig.Ask("queued"));
  }
  for (auto& request : requests) {
    CHECK(std::get<Error>(request.get()).code() == ErrorCode::kUnavailable);
  }
}

TEST_CASE("a lease passes on when its holder stops") {
  const TemporaryFolder folder;
  const Gate gate;
  Rig first(FakeWorkers(1), {DiskIn(folder)});
  Rig second(FakeWorkers(1), {DiskIn(folder)});
  [[maybe_unused]] auto abandoned = first.Ask(gate.payload());
  Await([&] { return first.cache.compiles_in_flight() == 1; });
  auto waiting = second.Ask(gate.payload());
  // Waiting for the lease holds no worker.
  CHECK(second.Get("another").origin == Origin::kCompiled);
  first.cache.Stop();
  gate.Open();
  CHECK(std::get<Found>(waiting.get()).origin == Origin::kCompiled);
}

TEST_CASE("replicas on one store compile each key once and hand out the same bytes") {
  constexpr int kKeys = 60;
  constexpr int kThreads = 9;
  const TemporaryFolder folder;
  std::deque<Rig> replicas;
  // The memory cache holds only some of the keys, so eviction races with everything else.
  const StoreOptions small{.memory_cache = {4096}};
  for (int i = 0; i < 3; ++i)
    replicas.emplace_back(FakeWorkers(2), std::vector{DiskIn(folder)}, small);

  const auto ask_for_all = [&](int thread) {
    std::mt19937 random(thread);
    std::map<std::string, std::set<std::string>> seen;
    for (int i = 0; i < 4 * kKeys; ++i) {
      const std::string payload = std::to_string(i < kKeys ? i : random() % kKeys);
      seen[payload].insert(replicas[random() % 3].Get(payload).entry->artifact);
    }
    return seen;
  };
  std::vector<std::future<decltype(ask_for_all(0))>> threads(kThreads);
  for (int i = 0; i < kThreads; ++i) threads[i] = std::async(std::launch::async, ask_for_all, i);
  const auto first = threads[0].get();
  for (int i = 1; i < kThreads; ++i) CHECK(threads[i].get() == first);

  int compiles = 0;
  for (const Rig& replica : replicas) {
    compiles += replica.counts.compiles;
    CHECK(replica.cache.memory_bytes() <= small.memory_cache.bytes);
  }
  CHECK(compiles == kKeys);
}

}  // namespace
}  // namespace kiln::test
