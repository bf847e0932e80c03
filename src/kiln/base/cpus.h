#pragma once

namespace kiln {

// The CPUs that this process may use, by its affinity and its cgroup's quota.
int UsableCpus();

}  // namespace kiln
