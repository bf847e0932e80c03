#pragma once

#include <optional>
#include <set>

#include "kiln/codegen/match/producers.h"

// Products whose operand follows, element by element, from earlier products: the scores.
namespace kiln {

// A stage that does a product's work and works the scores out itself. It has no totals yet.
struct FusedProduct {
  Stage stage;
  bool is_transposed = false;  // Its result is the transpose of the product's.
  std::set<BufferId> scores;
  std::optional<TermId> highest;  // Attention's load of each row's largest score.
};

// Attention, if either operand is a softmax along the summed axis. Otherwise chained products, if
// it has an exponential of the scores, as in attention's gradient.
std::optional<FusedProduct> MatchAttention(const Producers& producers, const Stage& product);

}  // namespace kiln
