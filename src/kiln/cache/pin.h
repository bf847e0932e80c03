#pragma once

#include <string_view>

namespace kiln {

// Whether `pin` is empty, the fingerprint, or its first parts.
inline bool Matches(std::string_view fingerprint, std::string_view pin) {
  return pin.empty() || fingerprint == pin ||
         (fingerprint.starts_with(pin) && fingerprint[pin.size()] == '/');
}

}  // namespace kiln
