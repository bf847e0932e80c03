#include "kiln/cli/unknown_variables.h"

#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "kiln/cli/shared_flags.h"

namespace kiln::cli {
namespace {

constexpr std::string_view kPrefix = "KILN_";
constexpr size_t kMaxTypos = 2;

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t best =
          std::min({row[j] + 1, row[j - 1] + 1, diagonal + (c == b[j - 1] ? 0 : 1)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

// A few typos away, or the same with a word more or less, as KILN_TOKEN and KILN_VALKEY_URL are.
std::string Nearest(const std::string& name, const std::set<std::string>& known) {
  const auto distance = [&](const std::string& other) { return EditDistance(name, other); };
  const std::string& closest = *std::ranges::min_element(known, {}, distance);
  const auto extends = std::ranges::find_if(known, [&](const std::string& other) {
    return other.starts_with(name + '_') || name.starts_with(other + '_');
  });
  if (distance(closest) <= 1) return closest;
  if (extends != known.end()) return *extends;
  return distance(closest) <= kMaxTypos ? closest : "";
}

}  // namespace

std::vector<server::ServerOptions::UnknownVariable> FindUnknownVariables(const Flags& servers) {
  std::set<std::string> ours{"KILN_PROGRAM", "KILN_NVRTC", "KILN_NVIDIA_WHEELS"};
  for (const Flag& flag : servers.all()) ours.insert(flag.Variable());
  std::set<std::string> clients{"KILN_TARGET",  "KILN_NO_FALLBACK", "KILN_ALWAYS_ASK",
                                "KILN_LIBRARY", "KILN_TRACE_WAIT",  "KILN_NO_CACHE"};
  Flags client_flags;
  ClientOptions unused;
  DeclareClient(client_flags, unused);
  for (const Flag& flag : client_flags.all()) clients.insert(flag.Variable());

  std::vector<server::ServerOptions::UnknownVariable> unknown;
  for (char** setting = environ; *setting != nullptr; ++setting) {
    const std::string_view text = *setting;
    const std::string name(text.substr(0, text.find('=')));
    if (name.starts_with(kPrefix) && !ours.contains(name) && !clients.contains(name)) {
      unknown.push_back({name, Nearest(name, ours)});
    }
  }
  return unknown;
}

}  // namespace kiln::cli
