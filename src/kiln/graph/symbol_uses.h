#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kiln/graph/graph.h"

// Where a program's symbols appear, and what binds them.
namespace kiln {

// Calls `visit` with each extent of a node, which may be const.
void ForEachExtent(auto& node, const auto& visit) {
  for (auto& extent : node.type.shape) visit(extent);
  visit(node.attributes.start);
  visit(node.attributes.length);
  visit(node.attributes.bound);
  visit(node.attributes.k);
  for (auto& [before, after] : node.attributes.pads) {
    visit(before);
    visit(after);
  }
}

// The symbol that a launch can find from a stride: one that the stride is a fixed multiple of.
std::optional<SymbolId> StrideSymbol(const Extent& extent, const Extent& stride);

// The symbols that the inputs bind, each once: those of their shapes, then those of their strides.
std::vector<SymbolId> InputSymbols(const Graph& graph);

// Marks, by SymbolId, the symbols in the inputs' shapes, the demands and the `live` values, and
// those that define them. `used` holds earlier marks.
std::vector<bool> MarkUsedSymbols(const Graph& graph, const std::vector<bool>& live,
                                  std::vector<bool> used);

// Throws kInvalid unless a launch can bind every symbol.
void CheckSymbolsAreBound(const Graph& graph);

}  // namespace kiln
