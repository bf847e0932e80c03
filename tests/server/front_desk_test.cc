// The server's own threads, with fake workers and without gRPC, so that TSan can watch them.

#include <fstream>
#include <random>

#include "kiln/server/batch.h"
#include "kiln/server/log.h"
#include "kiln/server/readiness.h"
#include "kiln/v1/compiler.pb.h"
#include "tests/cache/faulty_store.h"
#include "tests/cache/rig.h"

namespace kiln::test {
namespace {

using namespace server;

std::string RequestFor(int factor) {
  v1::CompileRequest request;
  request.mutable_program()->set_json(Format(
      R"({{"inputs": [{{"name": "x", "dtype": "f32", "shape": [8]}}], "outputs": ["y"],
           "nodes": [{{"name": "y", "op": "mul_scalar", "inputs": ["x"], "value": {}}}]}})",
      factor));
  request.set_target("host:x86-64");
  return request.SerializeAsString();
}

// A stream whose reader takes `patience` messages, and then leaves.
class Stream : private Batch {
 public:
  Stream(FrontDesk& desk, Pacer& pacer, TaskRunner& network, bool warm, int patience)
      : Batch(desk, pacer, warm), network_(network), patience_(patience) {}

  // The artifacts that arrived, by index.
  std::map<size_t, std::string> Run(const std::string& team,
                                    const std::vector<std::string>& requests) {
    std::future<void> closed = closed_->get_future();
    Start({.team = team, .has_left = [this] { return patience_ <= 0; }},
          {requests.begin(), requests.end()});
    closed.wait();
    return artifacts_;
  }

 private:
  void Send(std::string bytes) override {
    network_.Post([this, bytes = std::move(bytes)] {
      v1::CompileBatchResponse message;
      const bool delivered = patience_-- > 0 && message.ParseFromString(bytes);
      for (const auto& result : message.results()) {
        if (result.has_response()) artifacts_[result.index()] = result.response().artifact();
      }
      OnSent(delivered);
    });
  }
  void Close() override { std::shared_ptr(closed_)->set_value(); }

  TaskRunner& network_;
  std::atomic<int> patience_;
  std::map<size_t, std::string> artifacts_;
  const std::shared_ptr<std::promise<void>> closed_ = std::make_shared<std::promise<void>>();
};

TEST_CASE("streams that stay get every graph, while others leave and the tokens change") {
  constexpr int kThreads = 6;
  const Logging logging("error");
  const TemporaryFolder folder;
  const std::string tokens = folder.path() / "tokens";
  std::ofstream(tokens) << "secret name=ours\n";
  const auto gatekeeper =
      std::make_shared<Gatekeeper>(SecurityOptions{.token_file = tokens},
                                   std::vector<std::string>(), std::vector<std::string>());
  Telemetry telemetry;
  Pipeline pipeline({.stores = {.cache_dir = folder.path() / "cache", .memory_cache = {8192}},
                     .workers = FakeWorkers(2),
                     .shared_store = std::make_shared<FaultyStore>(),
                     .fingerprint = [](const Target&) { return "fake"; }},
                    telemetry);
  FrontDesk desk(pipeline, telemetry, 0);
  Readiness readiness(pipeline, gatekeeper, telemetry);
  Pacer pacer(Batch::kTurn);
  TaskRunner network(2);

  // Protobuf builds its descriptors on first use, under a lock that TSan cannot see.
  RequestSummary::Of(RequestFor(1));
  std::atomic<bool> done = false;
  const auto ask = [&](int seed) {
    std::mt19937 random(seed);
    int wrong = 0;
    for (int round = 0; round < 5 || !done; ++round) {
      std::vector<std::string> requests(20);
      for (std::string& request : requests) request = RequestFor(2 + 5 * round + random() % 30);
      const bool stays = random() % 2 == 0;
      const auto artifacts = Stream(desk, pacer, network, random() % 4 == 0, stays ? INT_MAX : 1)
                                 .Run(gatekeeper->TeamOf("Bearer secret", nullptr), requests);
      wrong += stays && artifacts.size() != requests.size() ? 1 : 0;
      for (const auto& [i, artifact] : artifacts)
        wrong += artifact.starts_with(requests[i]) ? 0 : 1;
    }
    return wrong;
  };
  std::vector<std::future<int>> threads(kThreads);
  for (int i = 0; i < kThreads; ++i) threads[i] = std::async(std::launch::async, ask, i);

  std::ofstream(tokens, std::ios::app) << "newer\n";
  const auto admits_newer = [&] {
    try {
      return gatekeeper->TeamOf("Bearer newer", nullptr) == Gatekeeper::kDefaultTeam;
    } catch (const Error&) {
      return false;
    }
  };
  bool ready = true;
  for (const auto end = Clock::now() + std::chrono::seconds(20);
       !admits_newer() && Clock::now() < end;) {
    desk.DropAbandoned();
    ready &= readiness.Check();
    std::this_thread::sleep_for(Duration(1));
  }
  done = true;
  for (auto& thread : threads) CHECK(thread.get() == 0);
  CHECK(ready);
  CHECK(admits_newer());
  desk.Stop();
}

}  // namespace
}  // namespace kiln::test
