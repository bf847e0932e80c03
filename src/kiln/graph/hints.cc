#include "kiln/graph/hints.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <span>

#include "kiln/graph/symbol_table.h"

namespace kiln {
namespace {

// Schedules unroll shorter axes, and pack several into a vector.
constexpr int64_t kShortestInexact = 64;
// The elements of the widest aligned access.
constexpr int64_t kLargestMultiple = 16;

// How far in a symbol's axes lie in memory, at the most.
enum class Depth : uint8_t { kOutermost, kMiddle, kInnermost };

std::vector<Depth> DepthsOf(const Graph& graph) {
  std::vector<Depth> depths(graph.symbols.size());
  const auto reach = [&](const Extent& extent, Depth depth) {
    ForEachSymbol(extent, [&](SymbolId id) { depths[id] = std::max(depths[id], depth); });
  };
  const auto visit = [&](const Shape& shape, const Shape& strides) {
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      reach(strides[axis], Depth::kMiddle);
      if (strides[axis] == 1 && shape.size() > 1) reach(shape[axis], Depth::kInnermost);
    }
  };
  for (const auto& [name, type, strides] : graph.inputs) {
    visit(type.shape, strides.empty() ? DenseStrides(type.shape) : strides);
  }
  for (const ValueId output : graph.outputs) {
    const Shape& shape = graph.TypeOf(output).shape;
    if (!graph.IsInput(output)) visit(shape, DenseStrides(shape));
  }
  return depths;
}

// A multiple matters where it aligns rows, or lets a quotient come out whole.
std::vector<int64_t> UsefulMultiples(const Graph& graph, std::span<const Depth> depths) {
  std::vector<int64_t> multiples;
  for (const Depth depth : depths)
    multiples.push_back(depth == Depth::kInnermost ? kLargestMultiple : 1);
  for (const auto& [symbol, definition] : graph.definitions) {
    const auto* quotient = std::get_if<Quotient>(&definition);
    if (quotient == nullptr) continue;
    const int64_t divisor = std::gcd(quotient->divisor.KnownFactor(), kLargestMultiple);
    ForEachSymbol(quotient->dividend,
                  [&](SymbolId id) { multiples[id] = std::max(multiples[id], divisor); });
  }
  return multiples;
}

// The typical size is the largest that is like the hint.
UsualSizes Classify(int64_t hint, Depth depth, int64_t useful) {
  if (depth != Depth::kOutermost && hint < kShortestInexact) return {hint, 1, true};
  const auto octave = static_cast<int64_t>(std::bit_ceil<uint64_t>(hint));
  const bool is_lower = depth == Depth::kInnermost && hint <= octave / 4 * 3;
  const int64_t top = is_lower ? octave / 4 * 3 : octave;
  const int64_t multiple = std::gcd(hint, useful);
  return {top <= useful ? hint : top - multiple % useful, multiple};
}

}  // namespace

std::map<SymbolId, UsualSizes> UsualSizesOf(const Graph& graph) {
  if (graph.hints.empty()) return {};
  const std::vector<Depth> depths = DepthsOf(graph);
  const std::vector<int64_t> useful = UsefulMultiples(graph, depths);
  std::map<SymbolId, UsualSizes> sizes;
  for (const auto& [symbol, hint] : graph.hints) {
    sizes[symbol] = Classify(hint, depths[symbol], useful[symbol]);
  }
  return sizes;
}

void RoundHints(Graph& graph) {
  for (const auto& [symbol, sizes] : UsualSizesOf(graph)) graph.hints[symbol] = sizes.typical;
}

}  // namespace kiln
