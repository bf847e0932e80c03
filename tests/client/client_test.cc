#include "kiln/client/client.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <filesystem>

#include "kiln/client/recording.h"
#include "kiln/graph/builder.h"
#include "kiln/runtime/array.h"
#include "tests/cache/temporary_folder.h"

namespace kiln::test {
namespace {

using Catch::Matchers::ContainsSubstring;

Program Scale(double factor, const std::string& name = "x") {
  GraphBuilder g;
  g.Output("y", g.Input(name, kF32, {"n"}) * factor);
  return g.Build();
}

float Apply(const Kernel& kernel, float x) {
  const Array input(kF32, std::vector<int64_t>{1});
  input.elements<float>()[0] = x;
  return RunOnArrays(kernel, {&input, 1})[0].elements<float>()[0];
}

struct Fixture {
  Origin OriginOf(Client& client, const Program& program, const CompileOptions& how = {}) {
    return client.CompileArtifact(program, Target::Host(), how).origin;
  }

  TemporaryFolder folder;
  std::vector<std::string> warnings;
  ClientOptions options{
      .server = "",
      .connect_timeout = Duration(50),
      .stores = {.cache_dir = folder.path()},
      .on_warning = [this](const std::string& text) { warnings.push_back(text); }};
};

TEST_CASE_METHOD(Fixture, "a client with no server compiles, caches and loads") {
  std::shared_ptr<Kernel> kernel;
  {
    Client client(options);
    CHECK(OriginOf(client, Scale(2)) == Origin::kCompiled);
    CHECK(OriginOf(client, Scale(2, "renamed")) == Origin::kMemory);
    CHECK(OriginOf(client, Scale(2), {.cache = false}) == Origin::kCompiled);
    kernel = client.Compile(Scale(2, "renamed"));
  }
  CHECK(Apply(*kernel, 21) == 42);
  CHECK(kernel->names().inputs[0] == "renamed");
  Client later(options);
  CHECK(OriginOf(later, Scale(2)) == Origin::kDisk);
  CHECK(warnings.empty());
}

TEST_CASE_METHOD(Fixture, "a batch reports each graph once, with or without a server to try") {
  const bool falls_back = GENERATE(false, true);
  if (falls_back) options.server = "unix:" + (folder.path() / "nobody.sock").string();
  Client client(options);
  const std::vector<Program> programs{Scale(3), Scale(4), Scale(3)};
  std::vector<float> results(3);
  client.CompileBatch(programs, Target::Host(), [&](size_t index, const CompileOutcome& outcome) {
    results[index] += Apply(Kernel(*std::get<Compiled>(outcome).artifact), 1);
  });
  CHECK(results == std::vector<float>{3, 4, 3});
  CHECK(client.fallback_count() == (falls_back ? 3 : 0));
}

TEST_CASE_METHOD(Fixture, "a fallback is logged once, counted, and can be forbidden") {
  options.server = "unix:" + (folder.path() / "nobody.sock").string();
  Client client(options);
  CHECK(Apply(*client.Compile(Scale(2)), 1) == 2);
  CHECK(Apply(*client.Compile(Scale(3)), 1) == 3);
  CHECK(client.fallback_count() == 2);
  REQUIRE(warnings.size() == 1);
  CHECK_THAT(warnings[0], ContainsSubstring("compiling locally"));

  options.no_fallback = true;
  CHECK_THROWS_WITH(Client(options).Compile(Scale(2)), ContainsSubstring("is unavailable"));
}

TEST_CASE_METHOD(Fixture, "a pin holds for the local compiler too") {
  const std::string ours = Client(options).CompileArtifact(Scale(2), Target::Host()).fingerprint;
  options.fingerprint = ours.substr(0, ours.find('/'));
  CHECK_NOTHROW(Client(options).Compile(Scale(2)));
  options.fingerprint = "kiln-other";
  CHECK_THROWS_WITH(Client(options).Compile(Scale(2)),
                    ContainsSubstring("kiln-other") && ContainsSubstring(ours));
}

TEST_CASE_METHOD(Fixture, "a recording gives the same key, strides and target included") {
  options.record = folder.path() / "recorded";
  Client client(options);
  const Program strided = WithStrides(Scale(2), std::vector<Shape>{{3}});
  const std::string key = client.CompileArtifact(strided, Target::Parse("host:x86-64")).key;
  const auto file = std::filesystem::directory_iterator(options.record)->path();
  const Recording recording = ReadRecording(file);
  CHECK(client.CompileArtifact(recording.program, recording.target).key == key);
}

}  // namespace
}  // namespace kiln::test
