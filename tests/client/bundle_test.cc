#include "kiln/client/bundle.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <fstream>

#include "tests/cache/temporary_folder.h"

namespace kiln::test {
namespace {

using Catch::Matchers::ContainsSubstring;

TEST_CASE("a bundle gives a host the best kernel that it can run, and a GPU only its own") {
  const Digest graph = Sha256("graph");
  Bundle written;
  for (const char* target : {"host:x86-64-v2", "host:x86-64-v3", "cuda:sm_80"}) {
    written.Add(graph, Target::Parse(target), {std::make_shared<const std::string>(target)});
  }
  const TemporaryFolder folder;
  const std::string path = folder.path() / "bundle";
  {
    std::ofstream file(path, std::ios::binary);
    written.WriteTo(file);
  }

  const Bundle bundle(path);
  const auto found_for = [&](const char* target) {
    const std::optional<Compiled> found = bundle.Find(graph, Target::Parse(target));
    return found ? *found->artifact : "none";
  };
  CHECK(found_for("host:x86-64") == "none");
  CHECK(found_for("host:x86-64-v2") == "host:x86-64-v2");
  CHECK(found_for("host:x86-64-v4") == "host:x86-64-v3");
  CHECK(found_for("cuda:sm_80") == "cuda:sm_80");
  CHECK(found_for("cuda:sm_90") == "none");
  CHECK_FALSE(bundle.Find(Sha256("another"), Target::Parse("cuda:sm_80")));
}

TEST_CASE("a path that holds no bundle is refused by name") {
  const TemporaryFolder folder;
  CHECK_THROWS_WITH(Bundle(folder.path() / "absent"), ContainsSubstring("cannot read the bundle"));
  CHECK_THROWS_WITH(Bundle(folder.path()), ContainsSubstring("is not a bundle"));
}

}  // namespace
}  // namespace kiln::test
