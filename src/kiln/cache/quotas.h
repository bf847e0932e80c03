#pragma once

#include <climits>
#include <map>
#include <string>

namespace kiln {

// How many compiles a team may have waiting or running at once.
struct Quotas {
  int usual = INT_MAX;
  std::map<std::string, int> by_team;

  int Of(const std::string& team) const {
    const auto own = by_team.find(team);
    return own == by_team.end() ? usual : own->second;
  }
};

}  // namespace kiln
