// Who is to blame when a worker is lost: the graph, or the machine.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <fstream>

#include "tests/cache/rig.h"

namespace kiln::test {
namespace {

using Catch::Matchers::ContainsSubstring;
namespace fs = std::filesystem;

// Workers that run a script, in which $WORKER is the fake worker.
WorkerOptions Scripted(const TemporaryFolder& folder, const std::string& script) {
  const fs::path path = folder.path() / "worker";
  std::ofstream(path) << "#!/bin/sh\nWORKER=" FAKE_WORKER "\n" << script << "\n";
  fs::permissions(path, fs::perms::owner_all);
  return {.workers = 1, .program = path};
}

TEST_CASE("a worker that is lost once is replaced, and the request goes on") {
  const TemporaryFolder folder;
  WorkerOptions workers = FakeWorkers(1);
  workers.compile_timeout = Duration(500);
  Rig rig(workers);
  const std::string mishap = GENERATE("kill", "crash", "suspend");
  CHECK(rig.Get(Format("{} once {}/mark", mishap, folder.path().string())).origin ==
        Origin::kCompiled);
  CHECK(rig.counts.restarts == 1);
}

TEST_CASE("a graph that crashes a healthy compiler twice fails alone, at once from then on") {
  Rig rig(FakeWorkers(1));
  for (int i = 0; i < 2; ++i) {
    const Error error = rig.Failure("crash");
    CHECK(error.code() == ErrorCode::kInternal);
    CHECK_THAT(error.what(), ContainsSubstring("died twice") && ContainsSubstring("signal 4"));
    CHECK(rig.counts.restarts == 2);
  }
  CHECK(rig.Get("healthy").origin == Origin::kCompiled);
}

TEST_CASE("workers that are killed or suspended are the machine's fault, and not remembered") {
  WorkerOptions workers = FakeWorkers(1);
  workers.compile_timeout = Duration(500);
  Rig rig(workers);
  const std::string mishap = GENERATE("kill", "suspend");
  for (const int restarts : {2, 4}) {
    CHECK(rig.Failure(mishap).code() == ErrorCode::kUnavailable);
    CHECK(rig.counts.restarts == restarts);
  }
}

TEST_CASE("so are workers that cannot start, or that crash on everything") {
  const TemporaryFolder folder;
  const std::string fault = GENERATE("exit 127", "kill -TERM $$", "BEHAVE=crash exec $WORKER");
  const fs::path mended = folder.path() / "mended";
  Rig rig(Scripted(folder, Format("[ -e {} ] && exec $WORKER\n{}", mended.string(), fault)));
  CHECK(rig.Failure("good").code() == ErrorCode::kUnavailable);
  fs::create_directory(mended);
  CHECK(rig.Get("good").origin == Origin::kCompiled);
}

TEST_CASE("a compile is stopped at its limits, and that is final") {
  WorkerOptions workers = FakeWorkers(1);
  std::string payload = "hoard";
  std::string flag = "--compile-memory";
  SECTION("of memory") { workers.compile_memory.bytes = 128 << 20; }
  SECTION("of time") {
    workers.compile_timeout = Duration(300);
    payload = "spin";
    flag = "--compile-timeout";
  }
  Rig rig(workers);
  for (int i = 0; i < 2; ++i) {
    const Error error = rig.Failure(payload);
    CHECK(error.code() == ErrorCode::kInternal);
    CHECK_THAT(error.what(), ContainsSubstring(flag));
    CHECK(rig.counts.restarts == 1);
  }
  CHECK(rig.Get("healthy").origin == Origin::kCompiled);
}

TEST_CASE("time that a worker spends without a CPU does not count against its graph") {
  const Gate gate;
  WorkerOptions workers = FakeWorkers(1);
  workers.compile_timeout = Duration(500);
  Rig rig(workers);
  auto request = rig.Ask(gate.payload());
  CHECK(request.wait_for(Duration(700)) == std::future_status::timeout);
  gate.Open();
  CHECK(std::holds_alternative<Found>(request.get()));
}

TEST_CASE("the compiler's own refusal costs no worker") {
  Rig rig(FakeWorkers(1));
  CHECK(rig.Failure("invalid").code() == ErrorCode::kInvalid);
  CHECK(rig.counts.restarts == 0);
}

TEST_CASE("a program that is missing is named") {
  Rig rig({.workers = 1, .program = "/no/such/kiln"});
  const Error error = rig.Failure("a");
  CHECK(error.code() == ErrorCode::kUnavailable);
  CHECK_THAT(error.what(), ContainsSubstring("/no/such/kiln"));
}

}  // namespace
}  // namespace kiln::test
