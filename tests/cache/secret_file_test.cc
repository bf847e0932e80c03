#include "kiln/cache/secret_file.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <fstream>

#include "kiln/base/error.h"
#include "tests/cache/temporary_folder.h"

namespace kiln::test {
namespace {

using Catch::Matchers::ContainsSubstring;
using namespace std::string_literals;

std::string Summary(const std::string& text) {
  std::string summary;
  for (const TokenLine& line : ParseTokens(text)) {
    summary += line.flaw.empty() ? Format("<{}|{}>", line.token, line.name)
                                 : Format("<flaw at {}>", line.number);
  }
  return summary;
}

TEST_CASE("a token file may come from any editor") {
  CHECK(Summary("\xEF\xBB\xBFone \r\n\r\n\ttwo") == "<one|><two|>");
  CHECK(Summary("one\rtwo\r") == "<one|><two|>");
  CHECK(Summary("one\n\xEF\xBB\xBFtwo\n") == "<one|><two|>");
  CHECK(Summary("\xFF\xFE#\0\x13\x20\r\0\n\0x\0y\0"s) == "<xy|>");
  CHECK(Summary("\xFE\xFF\0x\0y\0\n"s) == "<xy|>");
}

TEST_CASE("a comment is no token, and a token may have a name") {
  CHECK(Summary("# one\n  # caf\xC3\xA9\n#two\n").empty());
  CHECK(Summary("one # Zo\xC3\xAB's\nt#wo\nthree  words long") ==
        "<one|><t#wo|><three  words long|>");
  CHECK(Summary("b64==\tname=vision # rotated") == "<b64==|vision>");
}

TEST_CASE("a flawed line spoils no other") {
  CHECK(Summary("one\r\nt\xC2\xA0\r\nname=a\nx name=\nx name=a b\nsix") ==
        "<one|><flaw at 2><flaw at 3><flaw at 4><flaw at 5><six|>");
}

TEST_CASE("the secret to present is the first, and a file without one is refused with the cause") {
  const TemporaryFolder folder;
  const std::string path = folder.path() / "secret";
  CHECK_THROWS_WITH(SecretFile("--flag", path), ContainsSubstring("No such file"));
  CHECK_THROWS_WITH(SecretFile("--flag", folder.path()), ContainsSubstring("not a plain file"));
  std::ofstream(path) << "#one #two\n";
  CHECK_THROWS_WITH(SecretFile("--flag", path), ContainsSubstring("--flag"));
  std::ofstream(path, std::ios::app) << "three name=ours\nfour\n";
  CHECK(SecretFile("--flag", path).Secret() == "three");
  CHECK(SecretFile("--flag", path, SecretFile::Kind::kPassword).Secret() == "#one #two");
}

}  // namespace
}  // namespace kiln::test
