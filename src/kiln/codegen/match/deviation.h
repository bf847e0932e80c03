#pragma once

#include <optional>

#include "kiln/codegen/match/producers.h"

namespace kiln {

// A fold that sums x - mean(x), or its square.
struct Deviations {
  TermId x = 0;
  TermId mean = 0;
  bool is_squared = false;
  bool is_mean_rounded = false;  // A cast on its way has left it fewer digits than x has.
};

// The mean may be a sum over the count, or times its reciprocal, or a sum of such quotients.
std::optional<Deviations> MatchDeviations(const Producers& producers, const Stage& sum);

}  // namespace kiln
