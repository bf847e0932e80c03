#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "kiln/runtime/kiln.h"
#include "kiln/runtime/memory.h"

namespace kiln {

// Where one tensor of a launch lies.
struct Placement {
  uint64_t address = 0;  // Of its first element.
  uint64_t begin = 0;    // [begin, end) holds all its elements.
  uint64_t end = 0;
  bool staged = false;  // The kernels see a copy, in temporary memory.

  size_t bytes() const { return end - begin; }
};

// Everything that a launch works out. A thread reuses these, so that launching allocates nothing.
struct Workspace {
  // What follows from the symbols. It is kept while the kernel and the symbols stay the same.
  uint64_t kernel_id = 0;
  std::vector<int64_t> table;
  std::vector<KilnTensorType> output_types;

  std::vector<int64_t> symbols;
  std::vector<Placement> inputs;
  std::vector<Placement> outputs;
  std::vector<uint32_t> outputs_by_address;
  std::vector<uint64_t> scalars;

  // The current step's arguments, and their addresses as CUDA wants them.
  std::vector<uint64_t> arguments;
  std::vector<void*> argument_addresses;
  Arena host_scratch;

  std::unique_ptr<Workspace> next_idle;
};

}  // namespace kiln
