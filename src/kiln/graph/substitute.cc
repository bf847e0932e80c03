#include "kiln/graph/substitute.h"

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/graph/analysis.h"
#include "kiln/graph/symbol_table.h"
#include "kiln/graph/symbol_uses.h"

namespace kiln {
namespace {

// Moves a graph's symbols to a new table, in the order of the calls. One that is left out reads 0.
class Renumbering {
 public:
  explicit Renumbering(Graph graph) : graph_(std::move(graph)), moved_(graph_.symbols.size()) {}

  const Graph& graph() const { return graph_; }
  void Fix(SymbolId symbol, int64_t value) { moved_[symbol] = value; }

  void Keep(SymbolId symbol) {
    if (!graph_.definitions.contains(symbol)) {
      moved_[symbol] = table_.Declare(graph_.symbols[symbol]);
      if (graph_.hints.contains(symbol)) table_.Hint(moved_[symbol], graph_.hints.at(symbol));
      return;
    }
    const Definition definition = Moved(symbol);
    if (const auto* quotient = std::get_if<Quotient>(&definition)) {
      moved_[symbol] = table_.Divide(quotient->dividend, quotient->divisor);
    } else {
      moved_[symbol] = table_.Scalar(std::get<ScalarExtent>(definition).slot);
    }
  }

  // A symbol's definition, under the new numbers.
  Definition Moved(SymbolId symbol) const {
    Definition definition = graph_.definitions.at(symbol);
    if (auto* quotient = std::get_if<Quotient>(&definition)) {
      const auto lookup = [&](SymbolId id) { return moved_[id]; };
      *quotient = {quotient->dividend.Substitute(lookup), quotient->divisor.Substitute(lookup)};
    }
    return definition;
  }

  Graph Finish() && {
    Graph graph = SubstituteSymbols(std::move(graph_), moved_);
    graph.symbols = table_.names();
    graph.definitions = table_.definitions();
    graph.hints = table_.hints();
    return graph;
  }

 private:
  Graph graph_;
  Shape moved_;
  SymbolTable table_;
};

// The defined symbols that the outputs need. Each level uses only those before it.
std::map<int, std::vector<SymbolId>> LevelsOfDefinitions(const Graph& graph) {
  std::vector<bool> used(graph.symbols.size());
  for (const Input& input : graph.inputs) {
    for (const Extent& stride : input.strides) {
      ForEachSymbol(stride, [&](SymbolId symbol) { used[symbol] = true; });
    }
  }
  used = MarkUsedSymbols(graph, LiveValues(graph), std::move(used));
  std::map<int, std::vector<SymbolId>> levels;
  std::vector<int> level(graph.symbols.size());
  for (const auto& [symbol, definition] : graph.definitions) {
    if (const auto* quotient = std::get_if<Quotient>(&definition)) {
      int deepest = 0;
      const auto deepen = [&](SymbolId operand) { deepest = std::max(deepest, level[operand]); };
      ForEachSymbol(quotient->dividend, deepen);
      ForEachSymbol(quotient->divisor, deepen);
      level[symbol] = deepest + 1;
    }
    if (used[symbol]) levels[level[symbol]].push_back(symbol);
  }
  return levels;
}

}  // namespace

Graph SubstituteSymbols(Graph graph, std::span<const Extent> replacements) {
  const std::function<Extent(SymbolId)> lookup = [&](SymbolId id) { return replacements[id]; };
  const auto replace = [&](Extent& extent) {
    if (!extent.IsConstant()) extent = extent.Substitute(lookup);
  };
  for (auto& [bound, reason] : graph.demands.bounds) {
    const Extent written = bound;
    replace(bound);
    if (bound.AsConstant().value_or(0) < 0) {
      Invalid("{}: {} comes to {}", reason, written.ToString(graph.symbols), bound.constant());
    }
  }
  Normalize(graph.demands);
  for (Input& input : graph.inputs) {
    for (Extent& extent : input.type.shape) replace(extent);
    for (Extent& stride : input.strides) replace(stride);
  }
  for (Node& node : graph.nodes) ForEachExtent(node, replace);
  return graph;
}

Graph FixSymbols(Graph graph, std::span<const std::optional<int64_t>> values) {
  const size_t count = graph.symbols.size();
  Renumbering renumbering(std::move(graph));
  for (SymbolId symbol = 0; symbol < count; ++symbol) {
    if (symbol < values.size() && values[symbol]) {
      renumbering.Fix(symbol, *values[symbol]);
    } else {
      renumbering.Keep(symbol);
    }
  }
  return std::move(renumbering).Finish();
}

bool HasCanonicalSymbols(const Graph& graph) {
  const std::vector<SymbolId> order = InputSymbols(graph);
  return order.size() == graph.symbols.size() && std::ranges::is_sorted(order);
}

Graph WithCanonicalSymbols(Graph graph) {
  Renumbering renumbering(std::move(graph));
  for (const SymbolId symbol : InputSymbols(renumbering.graph())) renumbering.Keep(symbol);
  for (const auto& [level, symbols] : LevelsOfDefinitions(renumbering.graph())) {
    std::multimap<Definition, SymbolId> sorted;
    for (const SymbolId symbol : symbols) sorted.emplace(renumbering.Moved(symbol), symbol);
    for (const auto& [definition, symbol] : sorted) renumbering.Keep(symbol);
  }
  return std::move(renumbering).Finish();
}

void DropDenseStrides(Input& input) {
  if (input.strides.empty()) return;
  const Shape dense = DenseStrides(input.type.shape);
  for (size_t axis = 0; axis < dense.size(); ++axis) {
    // Nothing steps along an axis of extent 1, and frameworks put anything there.
    if (input.type.shape[axis] == 1) input.strides[axis] = dense[axis];
  }
  if (input.strides == dense) input.strides.clear();
}

}  // namespace kiln
