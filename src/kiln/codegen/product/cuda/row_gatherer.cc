#include "kiln/codegen/product/cuda/row_gatherer.h"

#include <algorithm>

namespace kiln::cuda {
namespace {

constexpr int kPanelChunks = kPanelBytes / kChunkBytes;
constexpr int kRowsAtOnce = kWarpSize / kPanelChunks;

}  // namespace

RowGatherer::RowGatherer(KernelBuilder& b, Terms& terms, const Factor& factor,
                         const TileShape& shape, const TileOrigin& first)
    : b_(b),
      terms_(terms),
      factor_(factor),
      origin_(first),
      start_(terms.ValueOf(*GatheredRow(terms, b.plan(), factor))),
      warp_rows_(RoundUp(CeilDiv(shape.rows(), kGroupWarps), 8)),
      own_first_(b.Thread() / kWarpSize % kGroupWarps * warp_rows_) {
  for (Scope& scope : RowScopes(factor.is_transposed ? first.depth : first.outer))
    starts_.push_back(b.Var(StartOfRow(scope)));
}

// Rows outside the factor stand for the nearest one.
std::vector<Scope> RowGatherer::RowScopes(Value first) const {
  const Value last = b_.Int(factor_.rows().extent, kI32) - 1;
  std::vector<Scope> scopes;
  for (int plus = 0; plus < warp_rows_; plus += kWarpSize) {
    Scope& scope = scopes.emplace_back(b_, terms_, 1);
    scope.Bind(kBatchSlot, origin_.batch);
    scope.Bind(factor_.rows().slot, Max(Min(first + own_first_ + b_.LaneOfWarp() + plus, last), 0));
    if (!factor_.rows().extent.IsConstant()) scope.Restrict(last >= 0);
    scope.Preload({&start_, 1});
  }
  return scopes;
}

Value RowGatherer::StartOfRow(Scope& scope) const {
  return Convert(scope(start_), scope.CounterType(b_.plan().SpanOf(terms_[factor_.value].id)));
}

// Along the depth, the next tile's indices arrive while this one's copies start.
void RowGatherer::Copy(const Tile& tile, Value depth) const {
  const bool is_transposed = factor_.is_transposed;
  std::vector<Scope> next;
  if (is_transposed) next = RowScopes(depth + tile.depth);

  const Value row = b_.LaneOfWarp() / kPanelChunks;
  const Value column = b_.LaneOfWarp() % kPanelChunks * (kChunkBytes / SizeOf(tile.dtype));
  const Value first_column = (is_transposed ? origin_.outer : depth) + column;
  for (int plus = 0; plus < warp_rows_; plus += kRowsAtOnce) {
    const Value start = WarpShuffle(starts_[plus / kWarpSize].Get(), row + plus % kWarpSize);
    Value is_term;
    if (is_transposed) {
      const Value term = depth + own_first_ + row + plus;
      is_term = origin_.group_begin ? term >= origin_.group_begin
                                    : term < b_.Int(factor_.depth.extent, kI32);
    }
    const Value is_inside =
        kGroupWarps * warp_rows_ > tile.rows() ? own_first_ + row + plus < tile.rows() : Value();
    for (int across = 0; across < tile.columns(); across += tile.panel_columns()) {
      const Value exists =
          Both(is_term, first_column < b_.Int(factor_.columns().extent, kI32) - across);
      CopyChunk(b_, tile.shared.Address(tile.Offset(own_first_ + row, column, plus, across)),
                terms_[factor_.value].id,
                Convert(start + Convert(first_column, start.dtype()), kI64) + across,
                Select(exists, BytesOfChunk(b_, factor_, first_column + across), 0), is_inside);
    }
  }
  for (size_t i = 0; i < next.size(); ++i) starts_[i].Set(StartOfRow(next[i]));
}

}  // namespace kiln::cuda
