#include "kiln/graph/symbol_uses.h"

#include <algorithm>
#include <ranges>

#include "kiln/base/error.h"
#include "kiln/graph/symbol_table.h"

namespace kiln {

std::optional<SymbolId> StrideSymbol(const Extent& extent, const Extent& stride) {
  if (extent == 1 || stride.IsConstant()) return std::nullopt;
  return DivideExactly(stride, stride.KnownFactor())->AsSymbol();
}

std::vector<SymbolId> InputSymbols(const Graph& graph) {
  std::vector<SymbolId> symbols;
  std::vector<bool> seen(graph.symbols.size());
  const auto add = [&](std::optional<SymbolId> symbol) {
    if (!symbol || seen[*symbol] || graph.definitions.contains(*symbol)) return;
    seen[*symbol] = true;
    symbols.push_back(*symbol);
  };
  for (const Input& input : graph.inputs) {
    for (const Extent& extent : input.type.shape) add(extent.AsSymbol());
  }
  for (const auto& [name, type, strides] : graph.inputs) {
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      add(StrideSymbol(type.shape[axis], strides[axis]));
    }
  }
  return symbols;
}

std::vector<bool> MarkUsedSymbols(const Graph& graph, const std::vector<bool>& live,
                                  std::vector<bool> used) {
  const auto mark = [&](const Extent& extent) {
    ForEachSymbol(extent, [&](SymbolId symbol) { used[symbol] = true; });
  };
  for (const Input& input : graph.inputs) std::ranges::for_each(input.type.shape, mark);
  for (const auto& bound : graph.demands.bounds) mark(bound.non_negative);
  for (ValueId value = graph.inputs.size(); value < live.size(); ++value) {
    if (live[value]) ForEachExtent(graph.NodeOf(value), mark);
  }
  for (const auto& [symbol, definition] : std::views::reverse(graph.definitions)) {
    const auto* quotient = std::get_if<Quotient>(&definition);
    if (quotient == nullptr || !used[symbol]) continue;
    mark(quotient->dividend);
    mark(quotient->divisor);
  }
  return used;
}

void CheckSymbolsAreBound(const Graph& graph) {
  std::vector<bool> bound(graph.symbols.size());
  for (const auto& [symbol, definition] : graph.definitions) bound[symbol] = true;
  for (const Input& input : graph.inputs) {
    for (const Extent& extent : input.type.shape) {
      if (const auto symbol = extent.AsSymbol()) bound[*symbol] = true;
    }
  }
  if (std::ranges::count(bound, false) == 0) return;

  // A stride means nothing along an axis of extent 1, so no size may depend on one.
  const std::vector<bool> all(graph.inputs.size() + graph.nodes.size(), true);
  const std::vector<bool> sizes = MarkUsedSymbols(graph, all, std::vector<bool>(bound.size()));
  for (const SymbolId symbol : InputSymbols(graph)) bound[symbol] = bound[symbol] || !sizes[symbol];
  if (const auto loose = std::ranges::find(bound, false); loose != bound.end()) {
    Invalid("the symbol {} appears bare in no input's shape, so nothing binds it",
            Quote(graph.symbols[loose - bound.begin()]));
  }
}

}  // namespace kiln
