#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <string>

#include "kiln/base/error.h"

namespace kiln {

// A framework has an exception of its own to raise for this.
class OutOfMemory : public Error {
 public:
  explicit OutOfMemory(const std::string& message) : Error(ErrorCode::kUnavailable, message) {}
};

struct FreeHostMemory {
  void operator()(std::byte* memory) const { std::free(memory); }
};
using HostMemory = std::unique_ptr<std::byte, FreeHostMemory>;

// Aligned as scratch is, and never null.
HostMemory AllocateHostMemory(size_t bytes);

// Host memory for one user at a time. Reusing it spares each launch the page faults.
class Arena {
 public:
  // Valid until the next call. The contents start undefined.
  std::byte* Get(size_t bytes);
  // Gives the memory back if there is too much of it to sit on.
  void Trim();

 private:
  HostMemory memory_;
  size_t capacity_ = 0;
};

}  // namespace kiln
