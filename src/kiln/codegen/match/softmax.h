#pragma once

#include <optional>

#include "kiln/codegen/match/producers.h"

// The one place that knows how a softmax may be spelled. Each term is over the axes of `shape`.
namespace kiln {

// exp(x - shift), where the shift is the maximum of x along some axes.
struct Exponentials {
  TermId x = 0;
  TermId shift = 0;
  TermId highest = 0;  // The load of the maximum.
  AxisSet axes = 0;
  // If not, the shift is sometimes a constant, as where logsumexp replaces an infinite maximum.
  bool shifts_by_highest = true;
};
std::optional<Exponentials> MatchExponentials(const Producers& producers, TermId term,
                                              const Shape& shape);

// The exponentials, if the term is them over their sum, or the exp of a log-softmax.
std::optional<Exponentials> MatchSoftmax(const Producers& producers, TermId term,
                                         const Shape& shape);

}  // namespace kiln
