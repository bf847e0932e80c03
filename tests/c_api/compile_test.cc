#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <csignal>
#include <fstream>
#include <thread>

#include "kiln/runtime/kiln.h"
#include "tests/cache/temporary_folder.h"
#include "tests/graph/wire_bytes.h"

namespace kiln::test {
namespace {

using Catch::Matchers::ContainsSubstring;
using Floats = std::array<float, 2>;

// A new setting gets a new agent, so each case starts with nothing cached.
struct PrivateCache : TemporaryFolder {
  PrivateCache() { setenv("KILN_CACHE_DIR", path().c_str(), 1); }
};

struct Variable {
  Variable(const char* name, const char* value) : name(name) { setenv(name, value, 1); }
  ~Variable() { unsetenv(name); }
  const char* name;
};

struct Artifact : KilnArtifact {
  Artifact(const KilnGraph& graph, const KilnCompileOptions& options = {}) {
    kiln_compile(&graph, &options, this);
  }
  Artifact(const std::string& json, const KilnCompileOptions& options = {})
      : Artifact(KilnGraph{json.data(), json.size()}, options) {}
  Artifact(const Artifact&) = delete;
  ~Artifact() { kiln_release(this); }
};

std::string Scaled(int factor) {
  return R"({"inputs": [{"name": "x", "dtype": "f32", "shape": ["n"]}], "outputs": ["y"],
             "nodes": [{"name": "y", "op": "mul_scalar", "inputs": ["x"], "value": )" +
         std::to_string(factor) + "}]}";
}

int64_t two = 2;
DLTensor Pair(float* data) { return {data, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &two}; }

// Zeros if anything fails. Other threads and forks call it, and so it asserts nothing.
Floats OnOneAndTwo(const KilnArtifact& artifact, int64_t stride = 1) {
  std::array<float, 3> x{1};
  x[stride] = 2;
  Floats y{};
  KilnKernel* kernel = nullptr;
  DLTensor input = Pair(x.data());
  input.strides = &stride;
  const DLTensor output = Pair(y.data());
  kiln_load(artifact.data, artifact.size, &kernel);
  kiln_launch(kernel, &input, 1, &output, 1, nullptr);
  kiln_free(kernel);
  return y;
}

// Each try has too little time for a cold start.
bool IsCompiledByShortTries(const std::string& graph) {
  for (int tries = 0; tries < 6000; ++tries) {
    const KilnStatus status = Artifact(graph, {.timeout_seconds = 0.01}).status;
    if (status != KILN_DEADLINE_EXCEEDED) return status == KILN_OK;
  }
  return false;
}

pid_t OnlyChild() {
  for (const auto& process : std::filesystem::directory_iterator("/proc")) {
    std::ifstream stat(process.path() / "stat");
    std::string name;
    std::string state;
    pid_t pid = 0;
    pid_t parent = 0;
    if (stat >> pid >> name >> state >> parent && parent == getpid()) return pid;
  }
  FAIL("there is no agent");
  return 0;
}

TEST_CASE_METHOD(PrivateCache, "A graph compiles once, and then comes from the cache") {
  const Artifact first(Scaled(3));
  REQUIRE(first.status == KILN_OK);
  CHECK(first.error == nullptr);
  CHECK(OnOneAndTwo(first) == Floats{3, 6});
  CHECK(first.origin == std::string("compiled"));
  const Artifact second(Scaled(3));
  CHECK(second.origin == std::string("memory"));
  CHECK(second.key == std::string(first.key));
  CHECK(Artifact(Scaled(3), {.no_cache = 1}).origin == std::string("compiled"));
}

TEST_CASE_METHOD(PrivateCache, "A region and a Protobuf message compile") {
  const auto token = [](std::string_view text) { return Counted<uint16_t>(text); };
  const std::string region =
      Bytes("KGRM", uint16_t{1}, 1U, token("1"), token("1"), 2U, uint8_t{0}, 0U, uint8_t{1},
            token("neg"), uint8_t{1}, uint16_t{0}, uint16_t{0}, uint16_t{1}, 0U, uint16_t{0});
  const DLTensor example = Pair(nullptr);
  KilnGraph graph{region.data(), region.size(), KILN_FORMAT_REGION};
  CHECK_THAT(Artifact(graph).error, ContainsSubstring("takes its types from examples"));
  graph.examples = &example;
  graph.example_count = 1;
  CHECK(OnOneAndTwo(Artifact(graph)) == Floats{-1, -2});

  const std::string json = Scaled(5);
  const std::string program =  // Its field 3, with a length of two bytes.
      Bytes('\x1a', static_cast<uint8_t>(json.size() | 0x80),
            static_cast<uint8_t>(json.size() >> 7), json);
  CHECK(OnOneAndTwo(Artifact(KilnGraph{program.data(), program.size(), KILN_FORMAT_PROTOBUF})) ==
        Floats{5, 10});
}

TEST_CASE_METHOD(PrivateCache, "Examples give the strides, and the sizes that a cost needs") {
  const std::string json = Scaled(2);
  int64_t stride = 2;
  DLTensor example = Pair(nullptr);
  example.strides = &stride;
  KilnGraph graph{json.data(), json.size(), KILN_FORMAT_JSON, &example, 1, /*keep_symbols=*/1};
  const Artifact strided(graph);
  CHECK(OnOneAndTwo(strided, stride) == Floats{2, 4});
  KilnCost cost{};
  CHECK(kiln_cost(strided.data, strided.size, &cost) == KILN_INVALID);
  CHECK_THAT(kiln_last_error(), ContainsSubstring("symbols"));

  example.strides = nullptr;
  graph.keep_symbols = 0;
  const Artifact bound(graph);
  REQUIRE(kiln_cost(bound.data, bound.size, &cost) == KILN_OK);
  CHECK(cost.launches == 1);
  CHECK(cost.bytes == 16);
  CHECK(cost.microseconds > 0);
  CHECK(kiln_cost(bound.data, bound.size / 2, &cost) == KILN_INVALID);
}

TEST_CASE_METHOD(PrivateCache, "A bad graph does not stop the rest of its batch") {
  const std::array<std::string, 3> texts{Scaled(2), "{}", Scaled(4)};
  std::array<KilnGraph, 3> graphs{};
  for (size_t i = 0; i < 3; ++i) graphs[i] = {texts[i].data(), texts[i].size()};
  std::array<KilnArtifact, 3> artifacts{};
  CHECK(kiln_compile_batch(graphs.data(), 3, nullptr, artifacts.data()) == KILN_INVALID);
  CHECK(kiln_last_error() == std::string("graph 1: ") + artifacts[1].error);
  CHECK(OnOneAndTwo(artifacts[0]) == Floats{2, 4});
  CHECK(OnOneAndTwo(artifacts[2]) == Floats{4, 8});
  for (KilnArtifact& artifact : artifacts) kiln_release(&artifact);
  CHECK(kiln_compile_batch(nullptr, 0, nullptr, nullptr) == KILN_OK);
}

TEST_CASE_METHOD(PrivateCache, "Bad arguments are named") {
  const std::string json = Scaled(2);
  DLTensor example = Pair(nullptr);
  example.ndim = -1;
  const auto refuses = [](const Artifact& artifact, const char* cause) {
    REQUIRE(artifact.status == KILN_INVALID);
    CHECK_THAT(artifact.error, ContainsSubstring(cause));
  };
  refuses(KilnGraph{nullptr, 1}, "data is null");
  refuses(KilnGraph{json.data(), json.size(), 9}, "9 is not a graph format");
  refuses(KilnGraph{json.data(), json.size(), 0, nullptr, 1}, "examples is null");
  refuses(KilnGraph{json.data(), json.size(), 0, &example, 1}, "example 0 has rank -1");
  refuses({json, {.target = "tpu"}}, "unknown target");
  refuses({json, {.timeout_seconds = -1}}, "timeout_seconds");
  const KilnGraph graph{json.data(), json.size()};
  CHECK(kiln_compile(&graph, nullptr, nullptr) == KILN_INVALID);
}

TEST_CASE_METHOD(PrivateCache, "An unreachable server means a local compile, unless forbidden") {
  const Variable patience("KILN_CONNECT_TIMEOUT", "0.05");
  const std::string server = "unix:" + (path() / "absent").string();
  const Artifact local(Scaled(2), {.server = server.c_str()});
  CHECK(OnOneAndTwo(local) == Floats{2, 4});
  CHECK(local.fallbacks == 1);
  const Variable forbidden("KILN_NO_FALLBACK", "1");
  CHECK(Artifact(Scaled(3), {.server = server.c_str()}).status == KILN_UNAVAILABLE);
}

TEST_CASE_METHOD(PrivateCache, "The deadline ends a wait for a silent server") {
  const Variable patience("KILN_CONNECT_TIMEOUT", "3600");
  sockaddr_un address{AF_UNIX};
  (path() / "silent").string().copy(address.sun_path, sizeof address.sun_path - 1);
  const int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  REQUIRE(bind(listener, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0);
  REQUIRE(listen(listener, 8) == 0);
  const std::string server = std::string("unix:") + address.sun_path;
  const Artifact late(Scaled(2), {.server = server.c_str(), .timeout_seconds = 0.2});
  CHECK(late.status == KILN_DEADLINE_EXCEEDED);
  CHECK(OnOneAndTwo(Artifact(Scaled(3), {.server = ""})) == Floats{3, 6});
  close(listener);
}

TEST_CASE_METHOD(PrivateCache, "Short deadlines lose no work, and do not hide a frozen agent") {
  const Variable silence("KILN_TIMEOUT", "2");
  CHECK(IsCompiledByShortTries(Scaled(2)));
  const pid_t frozen = OnlyChild();
  kill(frozen, SIGSTOP);
  siginfo_t stopped{};
  REQUIRE(waitid(P_PID, frozen, &stopped, WSTOPPED | WNOWAIT) == 0);
  CHECK(IsCompiledByShortTries(Scaled(3)));
  CHECK(OnlyChild() != frozen);
}

TEST_CASE_METHOD(PrivateCache, "A fork compiles while its parent's threads do") {
  const auto works = [](int factor) {
    return OnOneAndTwo(Artifact(Scaled(factor)))[0] == static_cast<float>(factor);
  };
  REQUIRE(works(2));
  std::atomic<int> failures = 0;
  std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) failures += static_cast<int>(!works(2));
  });
  for (int factor = 3; factor < 7; ++factor) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      _exit(works(factor) ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    CHECK(status == 0);
  }
  busy = {};
  CHECK(failures == 0);
}

}  // namespace
}  // namespace kiln::test
