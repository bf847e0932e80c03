#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kiln/codegen/pipeline.h"

namespace kiln::bench {

// A graph under one schedule for each of its kernels.
struct Trial {
  std::vector<std::string> schedules;
  std::vector<Counts> launches;
  ScheduledProgram program;
};

// The model's choice, and then up to `most` others for the costliest kernel: the best of each kind,
// the next best, and some at random.
std::vector<Trial> DrawTrials(const Graph& graph, const Target& target, size_t most, uint64_t seed);

// Nothing if one of them is no longer a candidate.
std::optional<Trial> Replay(const Graph& graph, const Target& target,
                            const std::vector<std::string>& schedules);

}  // namespace kiln::bench
