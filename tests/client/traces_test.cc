#include "kiln/client/traces.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <future>

#include "kiln/client/client.h"
#include "tests/cache/temporary_folder.h"

namespace kiln::test {
namespace {

TEST_CASE("clients that share a disk trace once, with or without a server to try") {
  const TemporaryFolder folder;
  const std::string server = GENERATE(false, true) ? "unix:" + (folder.path() / "s").string() : "";
  const ClientOptions options{.server = server, .stores = {.cache_dir = folder.path()}};
  const std::string trouble = server.empty() ? "" : "the server is unreachable";
  const Key key = Sha256("model");
  Client first(options);
  Client second(options);
  client::TraceClaim holder = first.traces().Claim(key);
  REQUIRE(holder.lease);
  CHECK(holder.trouble == trouble);

  CHECK_THROWS_AS(second.traces().Claim(key, [] { throw std::logic_error("left"); }),
                  std::logic_error);
  const auto claim = [&] { return second.traces().Claim(key); };
  auto waiter = std::async(std::launch::async, claim);
  CHECK(first.traces().Put(key, "trace") == trouble);
  CHECK(waiter.get().trace->artifact == "trace");
}

}  // namespace
}  // namespace kiln::test
