// The rules that pick a host schedule, and the loops that all of them share.

#include "kiln/codegen/generate/host/schedules.h"

#include <algorithm>
#include <numeric>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/host/lanes.h"
#include "kiln/codegen/generate/host/segments.h"
#include "kiln/codegen/generate/split_scan.h"
#include "kiln/codegen/generate/sweep_state.h"

namespace kiln {
namespace {

using ir::Value;

// A kernel that moves this much has pushed its own results out of the cache by the time it ends.
constexpr int64_t kStreamingBytes = 24 << 20;
constexpr int64_t kCacheBytes = 32 << 20;
constexpr int64_t kPrefetchingBytes = 1 << 20;
constexpr int64_t kMapPartLength = 4096;
constexpr int64_t kLongestTinyRow = 16;

// A few long rows that lie across memory become one, with a copy of each stage for each of them.
// Their elements then load as whole vectors.
std::optional<FusedKernel> AsOneRow(Terms& terms, const FusedKernel& kernel) {
  if (!kernel.layout.is_split || kernel.sweeps.size() != 1 || ScansParts(kernel) ||
      !kernel.row_stages.empty() || !CanUnroll(terms, kernel.rows(), kernel.sweeps[0].stages)) {
    return std::nullopt;
  }
  FusedKernel merged{.layout = kernel.layout, .sweeps = {{kernel.sweeps[0].length}}};
  merged.layout.across_rows = false;
  for (int64_t row = 0; row < kernel.rows().constant(); ++row) {
    FusedKernel copy = kernel;
    Substitute(terms, copy, {.axes = {{kRowSlot, row}}});
    std::ranges::move(copy.sweeps[0].stages, std::back_inserter(merged.sweeps[0].stages));
  }
  return merged;
}

// Rows that are far shorter than a vector, and adjacent, are better off with a lane each.
bool HasTinyRows(const Terms& terms, const PlanBuilder& plan, const FusedKernel& kernel) {
  const auto can_unroll = [&](const Sweep& sweep) {
    return CanUnroll(terms, sweep.length, sweep.stages) &&
           std::ranges::none_of(sweep.stages, FoldsRows);
  };
  const auto is_adjacent = [&](const Access& access) {
    const std::optional<Extent> stride = StrideAlong(terms, access.offset, kRowSlot);
    return stride && IsBelow(*stride, kLongestTinyRow + 1);
  };
  return !IsBelow(kernel.rows(), 1024) && std::ranges::all_of(kernel.sweeps, can_unroll) &&
         std::ranges::all_of(MainAccesses(terms, plan, kernel), is_adjacent);
}

Job MapJob(Launcher& launcher, const FusedKernel& original) {
  Terms& terms = launcher.terms;
  const bool picks_rows = CopiesPickedRows(terms, original);
  const FusedKernel maps = picks_rows ? original : UnrollLastAxis(terms, original);
  const Target& target = launcher.plan.target();
  FusedKernel kernel = AsRowsOf(terms, maps, maps.rows());
  const int lanes = NativeLanes(terms, target, kernel);
  if (const auto transposition = FindTransposition(terms, launcher.plan, maps)) {
    return HostTranspose(launcher, maps, *transposition, std::min(lanes, 16));
  }
  // Rows keep a broadcast operand contiguous. Very short ones would leave most lanes idle.
  const Extent run = RunAlong(terms, maps, kRowSlot, maps.rows());
  if (picks_rows || !IsBelow(run, std::min(lanes / 2, 8))) kernel = AsRowsOf(terms, maps, run);
  const Extent length = kernel.sweeps[0].length;
  if (!IsBelow(length, 2 * kMapPartLength)) {
    SplitInto(launcher.plan, kernel, kMapPartLength);
  } else if (!IsBelow(maps.rows(), kMapPartLength)) {
    kernel.sweeps = CutIntoSegments(terms, kernel.sweeps[0]);
  }
  return HostRows(launcher, kernel, MapLanes(terms, target, kernel, length));
}

// Whether only a chance vector of the store is aligned. Streaming those would split the lines of a
// run between two routes, which is slower than either.
bool HasShortCrookedRows(Terms& terms, const FusedKernel& kernel, const Access& store) {
  const auto is_short = [](const Sweep& sweep) {
    return IsBelow(sweep.length, kShortestShiftedRow);
  };
  if (kernel.layout.across_rows || !std::ranges::all_of(kernel.sweeps, is_short) ||
      kernel.sweeps.empty())
    return false;
  const Index start = Rewriter(terms, {.axes = {{kColumnSlot, 0}}})(store.offset);
  return start.KnownFactor() * store.bytes % kLineBytes != 0;
}

}  // namespace

void ScheduleForHost(Launcher& launcher, const FusedKernel& kernel) {
  const Target& target = launcher.plan.target();
  if (kernel.sweeps.empty()) {
    launcher.Add(MapJob(launcher, kernel), kernel);
  } else if (!kernel.layout.across_rows && HasTinyRows(launcher.terms, launcher.plan, kernel)) {
    FusedKernel across = kernel;
    across.layout.across_rows = true;
    ScheduleForHost(launcher, across);
  } else if (!kernel.layout.across_rows) {
    launcher.Add(HostRows(launcher, kernel, RowLanes(launcher.terms, target, kernel)), kernel);
  } else if (const std::optional<FusedKernel> row = AsOneRow(launcher.terms, kernel)) {
    launcher.Add(HostRows(launcher, *row, NativeLanes(launcher.terms, target, *row)), kernel);
  } else {
    launcher.Add(HostColumns(launcher, kernel, ColumnLanes(launcher.terms, launcher.plan, kernel)),
                 kernel);
  }
}

void ForChunks(const Scope& outer, const Extent& length, Value first, Value last,
               const std::function<void(Scope&, Value)>& body, bool reverse) {
  KernelBuilder& b = outer.builder();
  const bool is_ragged = length.KnownFactor() % outer.lanes() != 0;
  const Value whole = b.Int(b.plan().FloorDiv(length, outer.lanes()));
  const Value end = is_ragged ? Min(last, whole) : last;
  const auto visit = [&](Value chunk, const std::optional<Extent>& bound) {
    Scope scope = outer.Nested();
    scope.BindChunk(chunk, 0, bound);
    body(scope, chunk);
  };
  const auto ragged_end = [&] {
    if (is_ragged) b.If(last > whole, [&] { visit(whole, length); });
  };
  if (reverse) ragged_end();
  if (!IsBelow(length, outer.lanes())) {
    b.For(first, end, 1,
          [&](Value chunk) { visit(reverse ? first + end - 1 - chunk : chunk, std::nullopt); });
  }
  if (!reverse) ragged_end();
}

Streaming::Streaming(Launcher& launcher, const FusedKernel& kernel) {
  PlanBuilder& plan = launcher.plan;
  const Extent traffic = Traffic(launcher.terms, plan, kernel);
  is_large_ = plan.LessEqual(kStreamingBytes, traffic);
  prefetches_ = !IsBelow(traffic, kPrefetchingBytes);
  for (const Access& access : MainAccesses(launcher.terms, plan, kernel)) {
    // What a later kernel reads stays in the cache, if it fits.
    const bool is_wanted_soon =
        launcher.read_buffers.contains(access.buffer) &&
        Nominal(plan.ElementsOf(access.buffer)) * access.bytes <= kCacheBytes;
    if (access.is_store && !is_wanted_soon && is_large_ != 0 &&
        !HasShortCrookedRows(launcher.terms, kernel, access)) {
      streamed_.insert(access.buffer);
    }
  }
}

void Streaming::SpareSplitLines(Launcher& launcher, const FusedKernel& kernel, int lanes) {
  for (const Access& access : MainAccesses(launcher.terms, launcher.plan, kernel)) {
    if (HasAdjacentColumns(launcher.terms, access)) continue;
    const Extent stride = *StrideAlong(launcher.terms, access.offset, kColumnSlot);
    if (stride != 0 && std::gcd(stride.KnownFactor(), lanes) * access.bytes % kLineBytes != 0) {
      streamed_.erase(access.buffer);
    }
  }
}

void Streaming::Write(Scope& scope, std::span<const PendingStore> stores) const {
  scope.Write(stores, [&](BufferId buffer) {
    return streamed_.contains(buffer) ? Ne(scope.builder().Int(is_large_), 0) : Value();
  });
}

void Streaming::Finish(KernelBuilder& builder) const {
  if (!streamed_.empty()) builder.Fence();
}

}  // namespace kiln
