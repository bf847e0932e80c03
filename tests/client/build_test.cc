#include "kiln/client/build.h"

#include <catch2/catch_test_macros.hpp>

namespace kiln::test {
namespace {

TEST_CASE("a pin is whole parts of a fingerprint, and NVRTC matters only to CUDA") {
  const std::string build = "kiln-ab/llvm-22.1/nvrtc-12.9";
  CHECK(Matches(build, "kiln-ab"));
  CHECK_FALSE(Matches(build, "kiln-a"));
  CHECK_FALSE(Matches("kiln-ab/llvm-22.1", build));
  CHECK(client::PinFor(build, Target::Host()) == "kiln-ab/llvm-22.1");
  CHECK(client::PinFor(build, Target::Parse("cuda:sm_90")) == build);
}

}  // namespace
}  // namespace kiln::test
