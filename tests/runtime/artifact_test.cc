#include "kiln/runtime/artifact.h"

#include "kiln/runtime/kiln.h"
#include "tests/runtime/handmade.h"

namespace kiln::test {
namespace {

TEST_CASE("an artifact survives its format") {
  Artifact artifact = Reversal();
  artifact.target = Target::Parse("cuda:sm_90");
  artifact.cuda_modules = {{std::string("cu\0bin", 6), "ptx"}};
  artifact.cuda_kernels = {{0, "k0", 128, 1 << 16}};
  artifact.plan.requirements = {{0, "why"}};
  artifact.plan.aliases = {{0, 0}};
  const std::string bytes = SerializeArtifact(artifact);
  const Artifact read = ParseArtifact(bytes);
  CHECK(read.target == artifact.target);
  CHECK(read.plan.formulas == artifact.plan.formulas);
  CHECK(read.plan.steps[0].arguments == artifact.plan.steps[0].arguments);
  CHECK(read.cuda_modules[0].cubin == artifact.cuda_modules[0].cubin);
  CHECK(read.cuda_kernels[0].shared_bytes == 1 << 16);
  CHECK(SerializeArtifact(read) == bytes);
}

TEST_CASE("damaged bytes are refused or read, and never crash") {
  const std::string bytes = SerializeArtifact(Reversal());
  int other_abis = 0;
  for (size_t i = 0; i < bytes.size(); ++i) {
    if (i + 8 < bytes.size()) CHECK_THROWS_AS(ParseArtifact(bytes.substr(0, i)), Error);
    for (const int flip : {0x04, 0xff}) {
      std::string damaged = bytes;
      damaged[i] = static_cast<char>(damaged[i] ^ flip);
      try {
        ParseArtifact(damaged);
      } catch (const Error& error) {
        if (error.code() == ErrorCode::kIncompatible) ++other_abis;
      }
    }
  }
  CHECK(other_abis > 0);
}

TEST_CASE("every index in an artifact is checked") {
  Artifact artifact = Reversal();
  Plan& plan = artifact.plan;
  SECTION("formula") { plan.formulas[0] = {Formula::Op::kAdd, 1, 0}; }
  SECTION("shape") { plan.inputs[0].shape = {99}; }
  SECTION("unbound symbol") { plan.inputs[0].shape = {1}; }
  SECTION("alignment") { plan.inputs[0].alignment = 3; }
  SECTION("kernel") { plan.steps[0].kernel = 1; }
  SECTION("argument") { plan.steps[0].arguments[1].index = 1; }
  SECTION("scalar") { plan.scalars[0].slot = 1; }
  SECTION("repeat") { plan.steps.push_back({.kind = Step::Kind::kRepeat, .body_steps = 1}); }
  SECTION("limit") { plan.steps.push_back({.kind = Step::Kind::kRepeat, .arguments = {{}}}); }
  SECTION("alias") { plan.aliases = {{0, 1}}; }
  SECTION("entry") { artifact.host.entries = {2}; }
  SECTION("import") { artifact.host.imports = {{"sin", 0}}; }
  CHECK_THROWS_WITH(ParseArtifact(SerializeArtifact(artifact)), ContainsSubstring("out of range"));
}

TEST_CASE("code that this machine cannot run is refused at load") {
  Artifact artifact = Reversal();
  artifact.host.bytes.resize(16);
  artifact.host.imports = {{"lgamma_r", 8}};
  CHECK_NOTHROW(Kernel(artifact));
  artifact.host.imports = {{"no_such_function", 8}};
  CHECK_THROWS_WITH(Kernel(artifact), ContainsSubstring("no_such_function"));
  artifact.target = Target::Parse(Target::Host().is_arm() ? "host:x86-64" : "host:aarch64");
  CHECK_THROWS_WITH(Kernel(artifact),
                    ContainsSubstring("this CPU is " + Target::Host().ToString()));
}

TEST_CASE("a CPU runs the levels of its architecture up to its own") {
  const auto runs = [](const char* cpu, const char* code) {
    return Target::Parse(cpu).Runs(Target::Parse(code));
  };
  CHECK(runs("host:x86-64-v3", "host:x86-64"));
  CHECK(runs("host:aarch64-sve2", "host:aarch64"));
  CHECK_FALSE(runs("host:x86-64-v3", "host:x86-64-v4"));
  CHECK_FALSE(runs("host:aarch64", "host:aarch64-sve2"));
  CHECK_FALSE(runs("host:aarch64-sve2", "host:x86-64"));
  CHECK_FALSE(runs("host:x86-64-v4", "host:aarch64"));
}

TEST_CASE("the C API loads, describes and launches") {
  std::array<char, 32> target{};
  REQUIRE(kiln_target(kCpuDevice, target.data(), target.size()) == KILN_OK);
  CHECK(target.data() == Target::Host().ToString());

  KilnKernel* kernel = nullptr;
  CHECK(kiln_load("junk", 4, &kernel) == KILN_INVALID);
  const std::string bytes = SerializeArtifact(Reversal());
  REQUIRE(kiln_load(bytes.data(), bytes.size(), &kernel) == KILN_OK);
  CHECK(kiln_signature(kernel).scalar_count == 1);
  KilnTensorType type{};
  CHECK((kiln_input_type(kernel, 0, &type) == KILN_OK && type.shape[0] == -1));

  const std::vector<int32_t> data = {1, 2, 3};
  std::vector<int32_t> result(3);
  const Ints x(data);
  const Ints y(result);
  CHECK((kiln_output_types(kernel, &x.view, 1, &type) == KILN_OK && type.shape[0] == 3));
  size_t scratch = 1;
  CHECK((kiln_scratch_size(kernel, &x.view, 1, &scratch) == KILN_OK && scratch == 0));
  CHECK(kiln_launch(kernel, &x.view, 1, &y.view, 1, nullptr) == KILN_INVALID);
  CHECK_THAT(kiln_last_error(), ContainsSubstring("takes 1 scalar"));
  const KilnScalar scale{kDLInt, {.i64 = 2}};
  const KilnLaunchOptions options{.scalars = &scale, .scalar_count = 1};
  CHECK(kiln_launch(kernel, &x.view, 1, &y.view, 1, &options) == KILN_OK);
  CHECK(kiln_check(kernel) == KILN_OK);
  CHECK(result == std::vector{6, 4, 2});
  kiln_free(kernel);
}

}  // namespace
}  // namespace kiln::test
