#include "tests/cache/rig.h"

namespace kiln::test {
namespace {

TEST_CASE("the least recently used value goes first") {
  Lru<int> lru(3500);
  for (const char* name : {"a", "b", "c"}) lru.Put(Sha256(name), 1, 900);
  lru.Find(Sha256("a"));
  lru.Put(Sha256("d"), 2, 900);
  lru.Put(Sha256("too large"), 3, 5000);
  CHECK(lru.Find(Sha256("a")) == 1);
  CHECK(lru.Find(Sha256("b")) == std::nullopt);
  CHECK(lru.Find(Sha256("too large")) == std::nullopt);
  CHECK(lru.bytes() <= 3500);
}

TEST_CASE("a delayed task holds up no other, and none is lost at the end") {
  std::atomic<int> late = 0;
  std::atomic<int> prompt = 0;
  TaskRunner runner(1);
  runner.Post([&] { ++late; }, std::chrono::hours(1));
  runner.Post([&] { ++prompt; });
  Await([&] { return prompt == 1; });
  CHECK(late == 0);
  runner.Stop();
  CHECK(late == 1);
}

TEST_CASE("a pipe carries large messages, and reports a dead child without a signal") {
  ChildProcess child(FAKE_WORKER, {});
  REQUIRE(child.pipe().Receive());
  const std::string large(5 << 20, 'x');
  REQUIRE(child.pipe().Send({"1", "", "", large}));
  CHECK(child.pipe().Receive()->at(3).starts_with(large));
  CHECK(child.Stop() == "signal 9");
  CHECK_FALSE(child.pipe().Send({"2"}));
  CHECK_FALSE(child.pipe().Receive());
}

TEST_CASE("settings are read as people write them") {
  const auto read = [](auto value, std::string_view text) {
    ParseSetting("--flag", text, value);
    return value;
  };
  CHECK(read(ByteSize(), "1.5GiB").bytes == 3 << 29);
  CHECK(read(ByteSize(), "512Mi").bytes == 512 << 20);
  CHECK(read(ByteSize(), "2kB").bytes == 2000);
  CHECK(read(Duration(), "0.25") == Duration(250));
  CHECK(read(false, "True"));
  for (const char* bad : {"", "-1", "1x", "nan", "inf", "1e99"}) {
    CHECK_THROWS_AS(read(ByteSize(), bad), Error);
    CHECK_THROWS_AS(read(Duration(), bad), Error);
    CHECK_THROWS_AS(read(0, bad), Error);
    CHECK_THROWS_AS(read(false, bad), Error);
  }
}

}  // namespace
}  // namespace kiln::test
