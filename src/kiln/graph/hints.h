#pragma once

#include <cstdint>
#include <map>

#include "kiln/graph/graph.h"

// What a hint tells of a symbol's usual values. docs/schedules.md has the rules.
namespace kiln {

struct UsualSizes {
  int64_t typical = 0;
  int64_t multiple = 1;
  bool is_exact = false;
};
std::map<SymbolId, UsualSizes> UsualSizesOf(const Graph& graph);

// Replaces each hint by the one that stands for all like it, so that their graphs share a key.
void RoundHints(Graph& graph);

}  // namespace kiln
