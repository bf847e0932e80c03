#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kiln/runtime/cuda/device.h"

namespace kiln::cuda {

// Where a kernel's launches on one GPU leave a fault: host memory that the GPU can write.
//
// Replays of a CUDA graph and the launches of a freed kernel have no later call to report theirs.
// So a fault that nobody takes within a second is written to stderr, and one that is left at exit
// is written too, and fails the process.
class FaultWord {
 public:
  FaultWord(Device& device, std::vector<std::string> messages);
  FaultWord(const FaultWord&) = delete;
  FaultWord& operator=(const FaultWord&) = delete;
  ~FaultWord();

  // Later faults also end the context with an assertion, and their messages start with `label`.
  // No launch may be in progress.
  void Assert(const std::string& label);

  // A kernel's two Argument::Kind::kFault.
  uint64_t address() const { return word_.device; }
  uint64_t assertion_address() const { return assertion_; }

  bool IsSet() const { return Peek() != 0; }
  // Clears a fault that has happened, and gives its message.
  std::optional<std::string> Take();

 private:
  friend class FaultWatch;

  uint32_t Peek() const;
  std::string Describe(uint32_t fault) const;

  Device& device_;
  std::vector<std::string> messages_;
  std::string prefix_;
  PinnedMemory word_;
  uint64_t assertion_ = 0;
  int sightings_ = 0;  // How many times in a row the watch has found it set.
};

}  // namespace kiln::cuda
