#include "kiln/graph/hints.h"

#include <algorithm>
#include <bit>
#include <numeric>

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

UsualSizes Classify(int64_t hint, Depth depth) {
  if (depth != Depth::kOutermost && hint < kShortestInexact) return {hint, 1, true};
  const auto octave = static_cast<int64_t>(std::bit_ceil<uint64_t>(hint));
  if (depth != Depth::kInnermost) return {octave};
  const int64_t top = hint <= octave / 4 * 3 ? octave / 4 * 3 : octave;
  const int64_t multiple = std::gcd(hint, kLargestMultiple);
  return {top - multiple % kLargestMultiple, multiple};
}

}  // namespace

std::map<SymbolId, UsualSizes> UsualSizesOf(const Graph& graph) {
  if (graph.hints.empty()) return {};
  const std::vector<Depth> depths = DepthsOf(graph);
  std::map<SymbolId, UsualSizes> sizes;
  for (const auto& [symbol, hint] : graph.hints) sizes[symbol] = Classify(hint, depths[symbol]);
  return sizes;
}

void RoundHints(Graph& graph) {
  for (const auto& [symbol, sizes] : UsualSizesOf(graph)) graph.hints[symbol] = sizes.typical;
}

}  // namespace kiln
