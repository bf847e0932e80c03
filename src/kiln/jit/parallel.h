#pragma once

#include <cstddef>
#include <functional>

namespace kiln {

// Calls `job` for each index below `count`, on a few threads. If jobs throw, so does this, with the
// exception of the lowest index.
void RunSideBySide(size_t count, const std::function<void(size_t)>& job);

}  // namespace kiln
