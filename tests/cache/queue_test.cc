// Whose work runs, and whose is dropped.

#include <random>

#include "tests/cache/faulty_store.h"
#include "tests/cache/rig.h"

namespace kiln::test {
namespace {

// Its one worker is busy until the gate opens.
struct BusyRig : Rig {
  explicit BusyRig(const Quotas& quotas = {}) : Rig(FakeWorkers(1), {}, {}, quotas) {
    running = Ask(JobOf(gate.payload(), {.team = "busy"}));
    Await([&] { return cache.compiles_in_flight() == 1; });
  }

  std::future<Outcome> Queue(const std::string& payload, Caller caller) {
    const size_t depth = pool.queue_depth();
    auto future = Ask(JobOf(payload, std::move(caller)));
    Await([&] { return pool.queue_depth() == depth + 1; });
    return future;
  }

  Gate gate;
  std::future<Outcome> running;
};

TEST_CASE("teams take turns, and so do the clients of a team") {
  FairQueue<FairQueue<Line<std::string>>> queue;
  for (const std::string item : {"Aa1", "Aa2", "Aa3", "Ab1", "Ac1", "Ba1", "Ba2", "Ca1"}) {
    queue.Push(item.substr(0, 1), item.substr(1, 1), item);
  }
  CHECK(queue.Shed() == "Aa3");
  std::vector<std::string> taken;
  queue.Extract([](const std::string& item) { return item[0] == 'C'; }, taken);
  CHECK(taken == std::vector<std::string>{"Ca1"});
  std::string order;
  while (!queue.empty()) order += queue.Pop() + " ";
  CHECK(order == "Aa1 Ba1 Ab1 Ba2 Ac1 Aa2 ");
}

TEST_CASE("a quota bounds one team's compiles, and no other's") {
  BusyRig rig({.usual = 1, .by_team = {{"large", 2}}});
  const auto refusal = [&](const std::string& team) {
    return std::get<Error>(rig.Ask(Rig::JobOf("more", {.team = team})).get()).code();
  };
  CHECK(refusal("busy") == ErrorCode::kBusy);
  auto first = rig.Queue("1", {.team = "large", .client = "a"});
  auto second = rig.Queue("2", {.team = "large", .client = "b"});
  CHECK(refusal("large") == ErrorCode::kBusy);
  rig.gate.Open();
  CHECK(std::holds_alternative<Found>(first.get()));
  CHECK(std::holds_alternative<Found>(second.get()));
  CHECK(std::holds_alternative<Found>(rig.Ask(Rig::JobOf("more", {.team = "busy"})).get()));
}

TEST_CASE("a compile is dropped once all its callers have left, and no sooner") {
  std::atomic<bool> left = false;
  const Caller leaver{.has_left = [&] { return left.load(); }};
  BusyRig rig;
  auto lone = rig.Queue("lone", leaver);
  auto shared = rig.Queue("shared", leaver);
  auto stayer = rig.Ask("shared");
  left = true;
  SECTION("by a sweep") {
    rig.pool.DropAbandoned();
    CHECK(rig.pool.queue_depth() == 1);
  }
  SECTION("at its turn") {}
  rig.gate.Open();
  CHECK(std::get<Error>(lone.get()).code() == ErrorCode::kUnavailable);
  CHECK(std::holds_alternative<Found>(stayer.get()));
  CHECK(std::holds_alternative<Found>(shared.get()));
  CHECK(rig.counts.compiles == 2);
  CHECK(rig.Get("lone").origin == Origin::kCompiled);
}

TEST_CASE("callers who come and go never cost one who stays its artifact") {
  const TemporaryFolder folder;
  const auto shared = std::make_shared<FaultyStore>();
  Rig rig(FakeWorkers(2), {DiskIn(folder), shared}, {.memory_cache = {0}});
  const auto churn = [&](int seed) {
    std::mt19937 random(seed);
    int failures = 0;
    for (int i = 0; i < 100; ++i) {
      const std::string payload = std::to_string(i / 2 + random() % 3);
      const bool leaves = random() % 2 == 0;
      const auto deadline = Clock::now() + std::chrono::microseconds(random() % 500);
      CompileJob job = Rig::JobOf(payload, {.team = std::to_string(seed % 2)});
      job.caller.has_left = [=] { return leaves && Clock::now() > deadline; };
      job.warm = random() % 4 == 0;
      const Key key = job.parts.ToKey();
      auto request = rig.Ask(std::move(job));
      if (random() % 8 == 0) rig.cache.Purge(key, [](const Purged&) {});
      rig.pool.DropAbandoned();
      const Outcome outcome = request.get();
      const Found* found = std::get_if<Found>(&outcome);
      const bool right = found != nullptr && found->entry->artifact.starts_with(payload + " by");
      failures += right || (leaves && found == nullptr) ? 0 : 1;
    }
    return failures;
  };
  std::vector<std::future<int>> threads(4);
  for (int i = 0; i < 4; ++i) threads[i] = std::async(std::launch::async, churn, i);
  for (auto& thread : threads) CHECK(thread.get() == 0);
  CHECK(rig.pool.queue_depth() == 0);
}

}  // namespace
}  // namespace kiln::test
