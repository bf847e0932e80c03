#include "kiln/cli/unknown_variables.h"

#include <unistd.h>

#include <algorithm>
#include <numeric>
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

}  // namespace

std::string NearestVariable(const std::string& name, const std::set<std::string>& known) {
  const auto distance = [&](const std::string& other) { return EditDistance(name, other); };
  const std::string& closest = *std::ranges::min_element(known, {}, distance);
  const auto extends = std::ranges::find_if(known, [&](const std::string& other) {
    return other.starts_with(name + '_') || name.starts_with(other + '_');
  });
  if (distance(closest) <= 1) return closest;
  if (extends != known.end()) return *extends;
  return distance(closest) <= kMaxTypos ? closest : "";
}

std::set<std::string> VariablesInEnvironment() {
  std::set<std::string> names;
  for (char** setting = environ; *setting != nullptr; ++setting) {
    const std::string_view text = *setting;
    if (text.starts_with(kPrefix)) names.emplace(text.substr(0, text.find('=')));
  }
  return names;
}

std::set<std::string> VariablesOf(const Flags& flags) {
  std::set<std::string> names{"KILN_PROGRAM", "KILN_NVRTC", "KILN_NVIDIA_WHEELS"};
  for (const Flag& flag : flags.all()) {
    if (!flag.is_positional()) names.insert(flag.Variable());
  }
  return names;
}

std::set<std::string> VariablesOfClients() {
  Flags flags;
  ClientOptions unused;
  DeclareClient(flags, unused);
  std::set<std::string> names = VariablesOf(flags);
  names.insert({"KILN_TARGET", "KILN_NO_FALLBACK", "KILN_ALWAYS_ASK", "KILN_LIBRARY", "KILN_TRACES",
                "KILN_TRACE_WAIT", "KILN_NO_CACHE"});
  return names;
}

std::vector<server::ServerOptions::UnknownVariable> FindUnknownVariables(const Flags& servers) {
  const std::set<std::string> ours = VariablesOf(servers);
  const std::set<std::string> clients = VariablesOfClients();
  std::vector<server::ServerOptions::UnknownVariable> unknown;
  for (const std::string& name : VariablesInEnvironment()) {
    if (!ours.contains(name) && !clients.contains(name)) {
      unknown.push_back({name, NearestVariable(name, ours)});
    }
  }
  return unknown;
}

}  // namespace kiln::cli
