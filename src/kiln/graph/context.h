#pragma once

#include <string>

#include "kiln/base/error.h"

namespace kiln {

// Runs `work`, and puts `place()` in front of any error. The place is worked out only on failure.
template <typename Place, typename Work>
decltype(auto) InContext(const Place& place, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw Error(error.code(), std::string(place()) + ": " + error.what());
  }
}

}  // namespace kiln
