#include "kiln/codegen/fusion/layout_rules.h"

#include <algorithm>
#include <bit>

namespace kiln {
namespace {

// The length of a part when lanes lie along the columns, or nothing if whole rows are better.
std::optional<Extent> SplitAlongColumns(const Target& target, const Stage& stage) {
  const Extent& rows = stage.shape[kRowSlot];
  const Extent& columns = stage.shape[kColumnSlot];
  if (!target.is_cuda()) {
    if (!IsBelow(rows, 16) || IsBelow(columns, 65536)) return std::nullopt;
    return 16384;
  }
  // A block, or a cluster of them, takes a row this long in one go.
  const bool has_clusters = target.gpu().has_clusters && !stage.IsOrdered();
  const int64_t longest_whole = has_clusters && !IsBelow(rows, 4) ? 131072 : 16384;
  if (!IsBelow(rows, 128) || IsBelow(columns, longest_whole + 1)) return std::nullopt;
  if (stage.IsOrdered()) return 8192;
  if (!columns.IsConstant()) return 16384;
  const auto share = static_cast<uint64_t>(columns.constant() / 1024 * rows.constant());
  return std::clamp<int64_t>(std::bit_floor(share), 4096, 32768);
}

// The same when lanes lie across the rows.
std::optional<Extent> SplitAcrossRows(PlanBuilder& plan, const Stage& stage) {
  const Extent& rows = stage.shape[kRowSlot];
  const Extent& columns = stage.shape[kColumnSlot];
  const bool is_cuda = plan.target().is_cuda();
  // As many rows as fill the machine with no splitting. A split scan reads its input twice.
  int64_t enough_rows = is_cuda ? 1 << 17 : 1 << 15;
  if (stage.IsOrdered()) enough_rows = is_cuda ? 4096 : 64;
  const bool may_be_few = rows.IsConstant() ? rows.constant() * 2 <= enough_rows
                                            : !stage.IsOrdered() && !IsBelow(columns, 4096);
  if (!may_be_few || IsBelow(columns, is_cuda ? 512 : 128) || IsBelow(rows * columns, 65536)) {
    return std::nullopt;
  }
  if (stage.IsOrdered()) enough_rows *= 8;
  // A block ends by combining the totals of each of its rows.
  const int most_parts = !is_cuda ? 256 : IsBelow(rows, 32) ? 1024 : 512;
  const Extent wanted = plan.Min(plan.CeilDiv(enough_rows, plan.Max(rows, 1)), most_parts);
  const Extent shortest = is_cuda ? 64 : plan.Max(plan.CeilDiv(16384, plan.Max(rows, 1)), 32);
  return plan.CeilDiv(plan.Max(plan.CeilDiv(columns, wanted), shortest), 32) * 32;
}

}  // namespace

bool FoldsWindows(const Terms& terms, const Stage& stage, const Extent& length) {
  constexpr int64_t kLargestWindow = 64;
  constexpr int64_t kLargestStep = 8;
  if (stage.kind != Stage::Kind::kFold || !IsBelow(length, kLargestWindow + 1)) return false;
  return std::ranges::any_of(terms.Find(stage.values, TermKind::kLoad), [&](TermId load) {
    const auto moves_below = [&](int slot, int64_t limit) {
      const std::optional<Extent> stride = StrideAlong(terms, terms[load].index, slot);
      return stride && IsBelow(*stride, std::min(limit, kLargestStep + 1)) &&
             stride->constant() > 0;
    };
    return moves_below(kRowSlot, length.constant()) && moves_below(kColumnSlot, kLargestWindow);
  });
}

Layout ChooseLayout(const Terms& terms, PlanBuilder& plan, const Stage& stage, bool may_split) {
  if (stage.kind == Stage::Kind::kRecurrence) return {.across_rows = true};
  const AxisSet both = AxisBit(kRowSlot) | AxisBit(kColumnSlot);
  const int along = ScatteredBytes(terms, plan, stage, both, kColumnSlot);
  const int across = ScatteredBytes(terms, plan, stage, both, kRowSlot);
  const bool is_short = IsBelow(stage.shape[kColumnSlot], 9) && stage.shape[kRowSlot] != 1;

  const bool slides =
      !IsBelow(stage.shape[kRowSlot], 64) && FoldsWindows(terms, stage, stage.shape[kColumnSlot]);

  Layout layout{.across_rows = across < along || (across == along && is_short) || slides};
  if (!may_split) return layout;
  const std::optional<Extent> length =
      layout.across_rows ? SplitAcrossRows(plan, stage) : SplitAlongColumns(plan.target(), stage);
  if (!length) return layout;
  const Extent& columns = stage.shape[kColumnSlot];
  layout.parts =
      plan.Max(layout.across_rows ? plan.CeilDiv(columns, *length)
                                  : PartsAlong(plan, stage.shape[kRowSlot], columns, *length),
               1);
  layout.is_split = layout.parts != 1;
  if (layout.is_split) layout.part_length = *length;
  return layout;
}

Extent PartsAlong(PlanBuilder& plan, const Extent& rows, const Extent& columns,
                  const Extent& part_length) {
  constexpr int kMostLanes = 64;
  const bool may_shift = rows != 1 && columns.KnownFactor() % kMostLanes != 0;
  return plan.CeilDiv(columns + (may_shift ? kMostLanes - 1 : 0), part_length);
}

bool CanFoldBothWays(const Target& target, const Extent& columns) {
  // A GPU keeps the columns' totals in registers.
  return !target.is_cuda() || IsBelow(columns, 8193);
}

Extent RowParts(PlanBuilder& plan, const Extent& rows, const Extent& columns) {
  if (!plan.target().is_cuda()) return plan.Max(plan.Min(plan.FloorDiv(rows, 32), 256), 1);
  // As many rows as the chip holds at once.
  const int64_t at_once =
      std::clamp<int64_t>(8192 / std::max<int64_t>(columns.constant(), 1), 2, 16);
  return plan.Max(plan.Min(rows, plan.target().gpu().multiprocessors * at_once), 1);
}

}  // namespace kiln
