#include "kiln/codegen/generate/host/loops.h"

#include <algorithm>
#include <numeric>

#include "kiln/codegen/generate/accesses.h"

namespace kiln {
namespace {

using ir::Value;

// In a shorter run that starts out of line, too many lines would be only partly streamed.
constexpr int64_t kShortestStreamedRun = 512;

// Whether a line holds several columns of the access, as with tiny rows and windows.
bool HasAdjacentColumns(const Terms& terms, const Access& access) {
  const std::optional<Extent> stride = StrideAlong(terms, access.offset, kColumnSlot);
  return !stride || (*stride != 0 && IsBelow(*stride * access.bytes, kLineBytes));
}

}  // namespace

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
  const Cpu& cpu = plan.target().cpu();
  const Extent traffic = Traffic(launcher.terms, plan, kernel);
  // A kernel that moves this much has pushed its own results out of the cache by the time it ends.
  const Extent is_large = plan.LessEqual(cpu.l3_bytes / 4 * 3, traffic);
  prefetches_ = !IsBelow(traffic, cpu.l2_bytes);
  if (plan.target().is_arm()) return;  // Its cores notice a stream of stores by themselves.
  for (const Access& access : MainAccesses(launcher.terms, plan, kernel)) {
    // What a later kernel reads stays in the cache, if it fits.
    const bool is_wanted_soon =
        launcher.read_buffers.contains(access.buffer) &&
        Nominal(plan.ElementsOf(access.buffer)) * access.bytes <= cpu.l3_bytes;
    if (access.is_store && !is_wanted_soon && is_large != 0) {
      streamed_.emplace(access.buffer, is_large);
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

void Streaming::SpareCrookedRows(Launcher& launcher, const FusedKernel& kernel) {
  Rewriter first_column(launcher.terms, {.axes = {{kColumnSlot, 0}}});
  for (const Access& access : MainAccesses(launcher.terms, launcher.plan, kernel)) {
    Index start = first_column(access.offset);
    // Interleaved stores are written as one run.
    if (StrideAlong(launcher.terms, access.offset, kColumnSlot) != 1) start.constant = 0;
    if (start.KnownFactor() * access.bytes % kLineBytes != 0) streamed_.erase(access.buffer);
  }
}

void Streaming::SpareCrookedRuns(const PlanBuilder& plan, const Extent& run) {
  std::erase_if(streamed_, [&](const auto& entry) {
    return IsBelow(run, kShortestStreamedRun) &&
           run.constant() * SizeOf(plan.ElementType(entry.first)) % kLineBytes != 0;
  });
}

void Streaming::SpareParallelRuns(const Launcher& launcher, const Sweep& sweep, int lanes) {
  std::map<BufferId, std::vector<Index>> runs;
  for (const Stage& stage : sweep.stages) {
    for (const Store& store : stage.stores) {
      if (StrideAlong(launcher.terms, store.offset, kColumnSlot) == 1)
        runs[store.buffer].push_back(store.offset);
    }
  }
  for (const auto& [buffer, offsets] : runs) {
    const int bytes = SizeOf(launcher.plan.ElementType(buffer));
    const auto is_in_step = [&](const Index& offset) {
      return (offset - offsets[0]).KnownFactor() % (kLineBytes / bytes) == 0;
    };
    if (AreCrowded(offsets.size(), lanes * bytes) || !std::ranges::all_of(offsets, is_in_step))
      streamed_.erase(buffer);
  }
}

void Streaming::RequireWholeLines(PlanBuilder& plan, const Extent& run) {
  for (auto& [buffer, streams] : streamed_) {
    const int in_line = kLineBytes / SizeOf(plan.ElementType(buffer));
    streams *= plan.LessEqual(run, plan.FloorDiv(run, in_line) * in_line);
  }
  std::erase_if(streamed_, [](const auto& entry) { return entry.second == 0; });
}

void Streaming::Write(Scope& scope, std::span<const PendingStore> stores) const {
  scope.Write(stores, [&](BufferId buffer) {
    return streamed_.contains(buffer) ? Ne(scope.builder().Int(streamed_.at(buffer)), 0) : Value();
  });
}

void Streaming::Finish(KernelBuilder& builder) const {
  if (!streamed_.empty()) builder.Fence();
}

}  // namespace kiln
