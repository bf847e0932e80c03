#pragma once

#include <span>
#include <string_view>

#include "kiln/runtime/plan.h"

namespace kiln {

// Links one kernel's object with ORC, for a process that has no LLVM. Thread-safe.
HostImage LinkHostImage(std::string_view object);

// Lays images one after another, each where its code may be placed.
HostImage JoinHostImages(std::span<const HostImage> images, const Target& target);

}  // namespace kiln
