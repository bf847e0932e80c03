#include "trials.h"

#include <algorithm>
#include <random>
#include <set>

#include "kiln/base/error.h"

namespace kiln::bench {
namespace {

// `pick` gets each kernel's number and its candidates.
Trial Steer(const Graph& graph, const Target& target,
            const std::function<size_t(size_t, std::span<const Candidate>)>& pick) {
  Trial trial;
  trial.program = Schedule(graph, target, [&](std::span<const Candidate> candidates) {
    const size_t position = pick(trial.schedules.size(), candidates);
    trial.schedules.push_back(ToString(candidates[position].schedule));
    std::ranges::copy(candidates[position].launches, std::back_inserter(trial.launches));
    return position;
  });
  return trial;
}

std::vector<size_t> Spread(std::span<const Candidate> candidates, size_t most, uint64_t seed) {
  constexpr double kHopeless = 6;
  std::vector<size_t> picks;
  const auto add = [&](size_t position, size_t limit) {
    const bool has_hope =
        candidates[position].microseconds < kHopeless * candidates[0].microseconds;
    if (position > 0 && picks.size() < limit && (has_hope || picks.size() < 3) &&
        std::ranges::count(picks, position) == 0) {
      picks.push_back(position);
    }
  };
  std::set<std::string> kinds;
  for (size_t i = 0; i < candidates.size(); ++i) {
    if (kinds.insert(KindOf(candidates[i].schedule)).second) add(i, most / 2);
  }
  std::mt19937_64 random(seed);
  // Each further place in the ranking is less likely.
  std::uniform_real_distribution<double> exponent(0, 1);
  for (size_t tries = 0; tries < 20 * most; ++tries) {
    const double place = std::pow(static_cast<double>(candidates.size()), exponent(random));
    add(std::min(static_cast<size_t>(place), candidates.size() - 1), most);
  }
  return picks;
}

}  // namespace

std::vector<Trial> DrawTrials(const Graph& graph, const Target& target, size_t most,
                              uint64_t seed) {
  size_t costliest = 0;
  std::vector<Candidate> rivals;
  std::vector<Trial> trials;
  trials.push_back(Steer(graph, target, [&](size_t kernel, std::span<const Candidate> candidates) {
    if (rivals.empty() || candidates[0].microseconds > rivals[0].microseconds) {
      costliest = kernel;
      rivals.assign(candidates.begin(), candidates.end());
    }
    return 0;
  }));
  for (const size_t position :
       rivals.empty() ? std::vector<size_t>() : Spread(rivals, most, seed)) {
    trials.push_back(
        Steer(graph, target, [&](size_t kernel, std::span<const Candidate> candidates) {
          return kernel == costliest && position < candidates.size() ? position : 0;
        }));
  }
  return trials;
}

std::optional<Trial> Replay(const Graph& graph, const Target& target,
                            const std::vector<std::string>& schedules) {
  std::vector<KernelSchedule> parsed;
  std::ranges::transform(schedules, std::back_inserter(parsed), ParseSchedule);
  const Steering force = Force(parsed);
  try {
    return Steer(graph, target,
                 [&](size_t /*kernel*/, auto candidates) { return force(candidates); });
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace kiln::bench
