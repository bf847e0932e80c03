#include "kiln/codegen/choose/steering.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <random>
#include <string>
#include <utility>

#include "kiln/base/error.h"

namespace kiln {

Steering Force(std::vector<KernelSchedule> schedules) {
  return [schedules = std::move(schedules),
          kernel = size_t{0}](std::span<const Candidate> candidates) mutable -> size_t {
    if (kernel == schedules.size()) return 0;
    const KernelSchedule& wanted = schedules[kernel++];
    const auto match = std::ranges::find(candidates, wanted, &Candidate::schedule);
    if (match == candidates.end()) Invalid("\"{}\" is not a candidate", ToString(wanted));
    return match - candidates.begin();
  };
}

Steering DrawAtRandom(uint64_t seed) {
  return [random = std::mt19937_64(seed)](std::span<const Candidate> candidates) mutable {
    std::map<std::string, std::vector<size_t>> kinds;
    for (size_t i = 0; i < candidates.size(); ++i)
      kinds[KindOf(candidates[i].schedule)].push_back(i);
    const auto& members =
        std::next(kinds.begin(), static_cast<ptrdiff_t>(random() % kinds.size()))->second;
    return members[random() % members.size()];
  };
}

}  // namespace kiln
