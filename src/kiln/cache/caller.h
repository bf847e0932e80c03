#pragma once

#include <functional>
#include <string>

namespace kiln {

// Who asks for a piece of work.
struct Caller {
  std::string team;    // From its credentials. It decides turns and quotas.
  std::string client;  // The clients of a team take turns too.
  // Whether it has stopped waiting. It is called under locks, and never after the answer.
  std::function<bool()> has_left;

  bool HasLeft() const { return has_left && has_left(); }
};

}  // namespace kiln
