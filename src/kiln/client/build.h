#pragma once

#include <cstdint>
#include <string>

#include "kiln/base/target.h"
#include "kiln/cache/pin.h"

// A build is named by the longest fingerprint that it has: CUDA's, which begins with the host's.
namespace kiln::client {

// The build that a job uses. Each move to another adds one to the generation.
struct JobBuild {
  std::string build;
  uint32_t generation = 0;

  bool Supersedes(const JobBuild& other) const {
    return !build.empty() && (other.build.empty() || generation > other.generation);
  }
};

// What to ask for, to get this build's kernels for a target.
inline std::string PinFor(const std::string& build, const Target& target) {
  return target.is_cuda() ? build : build.substr(0, build.find("/nvrtc-"));
}

inline bool CompilesFor(const std::string& build, const Target& target) {
  return !target.is_cuda() || build != PinFor(build, Target());
}

}  // namespace kiln::client
