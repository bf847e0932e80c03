#pragma once

#include <span>
#include <string_view>

#include "kiln/runtime/plan.h"

namespace kiln {

// Links one kernel's object with ORC, for a process that has no LLVM. Thread-safe.
HostImage LinkHostImage(std::string_view object);

// Lays images end to end.
HostImage JoinHostImages(std::span<const HostImage> images);

}  // namespace kiln
