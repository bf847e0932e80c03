#pragma once

#include <cstddef>
#include <cstdint>

#include "kiln/runtime/kernel.h"

namespace kiln::host {

struct Tasks {
  HostKernel kernel;
  const uint64_t* arguments;
  int64_t count;
  int64_t work;  // See Step.
  size_t thread_scratch_bytes;
};

// Runs all the tasks, on as many threads as their work is worth, with IEEE arithmetic whatever
// mode those threads were in.
void RunTasks(const Tasks& tasks, const LaunchOptions& options);

}  // namespace kiln::host
