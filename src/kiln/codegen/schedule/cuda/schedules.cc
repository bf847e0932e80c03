// The rules that pick a CUDA schedule and its sizes.

#include "kiln/codegen/schedule/cuda/schedules.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "kiln/codegen/fusion/layout_rules.h"
#include "kiln/codegen/schedule/accesses.h"
#include "kiln/codegen/schedule/cuda/team.h"

namespace kiln {
namespace {

constexpr int kBlockThreads = 256;
constexpr int kAccessBytes = 16;
// NVRTC's time grows with the source, so unrolling stops at about this many instructions.
constexpr int kLargestUnrolledCost = 2400;

int CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
int CeilPow2(double x) { return std::bit_ceil(static_cast<uint64_t>(std::clamp(x, 1.0, 0x1p30))); }
int FloorPow2(double x) {
  return std::bit_floor(static_cast<uint64_t>(std::clamp(x, 1.0, 0x1p30)));
}

class Rules {
 public:
  Rules(Launcher& launcher, const FusedKernel& kernel)
      : terms_(launcher.terms),
        plan_(launcher.plan),
        kernel_(kernel),
        limits_(plan_.target().sm_limits()),
        slot_(kernel.layout.across_rows ? kRowSlot : kColumnSlot),
        cost_(std::max(1, terms_.Cost(kernel.Roots(), AxisBit(kColumnSlot)))) {
    for (const Sweep& sweep : kernel.sweeps) {
      if (Nominal(sweep.length) >= Nominal(longest_)) longest_ = sweep.length;
    }
    int widest = 1;
    for (const Access& access : MainAccesses(terms_, plan_, kernel)) {
      const std::optional<Extent> stride = StrideAlong(terms_, access.offset, slot_);
      if (stride == 0) continue;
      widest = std::max(widest, access.bytes * (stride == 2 ? 2 : 1));
      if (!access.is_store) loaded_bytes_ += access.bytes;
      if (stride == 1 || stride == -1) contiguous_.push_back(access);
    }
    widest_lanes_ = std::clamp(kAccessBytes / widest, 1, cost_ > 100 ? 4 : cost_ > 10 ? 8 : 16);
    const Extent& extent = kernel.layout.across_rows ? kernel.rows() : longest_;
    if (extent.IsConstant()) widest_lanes_ = std::min(widest_lanes_, CeilPow2(Nominal(extent)));
  }

  int widest_lanes() const { return widest_lanes_; }

  // The most lanes at which most of the contiguous traffic is aligned.
  int AlignedLanes() const {
    const Extent extent = kernel_.layout.across_rows ? kernel_.rows() : longest_;
    int lanes = widest_lanes_;
    for (; lanes > 1; lanes /= 2) {
      Rewriter vectorize(terms_, {.axes = {{slot_, Chunked(terms_, plan_, extent, lanes)}}});
      int balance = 0;
      for (const Access& access : contiguous_) {
        const std::optional<LaneWalk> walk = WalkOfLanes(terms_, vectorize(access.offset));
        const bool is_aligned =
            walk && (walk->start + (walk->stride < 0 ? 1 : 0)).KnownFactor() % lanes == 0;
        balance += is_aligned ? access.bytes : -access.bytes;
      }
      if (balance >= 0) break;
    }
    return lanes;
  }

  RowTiling ForMap(int lanes) const {
    // Each thread wants 32 bytes in flight, unless that leaves multiprocessors idle.
    const double vectors = longest_.IsConstant() ? Nominal(longest_) / lanes : 0x1p30;
    int batch = std::clamp(32 / (std::max(loaded_bytes_, 1) * lanes), 1, 8);
    batch = std::min({FloorPow2(batch), MostBatch(lanes),
                      FloorPow2(vectors / (1024 * limits_.multiprocessors))});
    return {.lanes = lanes, .team = kBlockThreads, .batch = batch, .block_threads = kBlockThreads};
  }

  RowTiling ForRows(int lanes) const {
    const Layout& layout = kernel_.layout;
    const Extent length = layout.is_split ? layout.part_length : longest_;
    const bool is_ordered = std::ranges::any_of(kernel_.Stages(), &Stage::IsOrdered);
    const bool folds_rows =
        std::ranges::any_of(kernel_.Stages(), [](const Stage* stage) { return FoldsRows(*stage); });
    const int in_flight = std::clamp(64 / (std::max(loaded_bytes_, 1) * lanes), 1, 8);
    RowTiling looped{.lanes = lanes,
                     .team = kBlockThreads,
                     .batch = std::min(FloorPow2(in_flight), MostBatch(lanes)),
                     .block_threads = kBlockThreads};
    if (!length.IsConstant()) return looped;

    const int64_t vectors =
        std::max(1, CeilDiv(std::min<int64_t>(length.constant(), 1 << 30), lanes));
    const double rows =
        kernel_.rows().IsConstant() ? Nominal(kernel_.rows() * layout.parts) : 0x1p30;
    const bool is_streamed = kernel_.sweeps.size() == 1 && !folds_rows;
    if (is_streamed && vectors > kBlockThreads * looped.batch && rows >= limits_.multiprocessors)
      return looped;

    // With little work, latency is all that counts, and that is least with the most threads.
    const double spare = rows * static_cast<double>(vectors) / (1024.0 * limits_.multiprocessors);
    const int most_batch = std::max(1, std::min(32 / lanes, 8));
    int batch = std::min({FloorPow2(in_flight), FloorPow2(spare), MostBatch(lanes), most_batch});
    while (batch < most_batch && vectors > int64_t{512} * batch) batch *= 2;
    RowTiling tiling{.lanes = lanes};
    if (limits_.has_clusters && !is_ordered && !folds_rows && !layout.is_split && HasOneLength()) {
      while (tiling.cluster < 8 && vectors > int64_t{512} * batch * tiling.cluster)
        tiling.cluster *= 2;
    }
    const int threads = CeilDiv(vectors, int64_t{batch} * tiling.cluster);
    if ((threads > 1024 || batch > 2 * MostBatch(lanes)) && !folds_rows) {
      looped.team = looped.block_threads = 1024;
      return looped;
    }
    tiling.team = threads <= kWarpSize ? CeilPow2(threads)
                                       : std::min(CeilDiv(threads, kWarpSize) * kWarpSize, 1024);
    tiling.batch = CeilDiv(vectors, tiling.team * tiling.cluster);
    tiling.block_threads = tiling.team * std::max(1, kBlockThreads / 2 / tiling.team);
    if (folds_rows && tiling.block_threads <= 512) tiling.blocks_per_multiprocessor = 2;
    return tiling;
  }

  ColumnTiling ForColumns(int lanes) const {
    const Layout& layout = kernel_.layout;
    const double length = Nominal(layout.is_split ? layout.part_length : longest_);
    const double rows = kernel_.rows().IsConstant() ? Nominal(kernel_.rows()) : 0x1p16;
    const double parts = layout.parts.IsConstant() ? Nominal(layout.parts) : 32;
    const double enough_threads = 1024.0 * limits_.multiprocessors;
    ColumnTiling tiling{.lanes = lanes};
    if (std::ranges::any_of(kernel_.Stages(), &Stage::IsOrdered)) {
      // Each chain is one thread's, so few chains need many loads in flight.
      while (tiling.lanes > 1 && rows * parts / tiling.lanes < enough_threads / 2)
        tiling.lanes /= 2;
      const double bytes = rows * parts * std::max(loaded_bytes_, 1);
      tiling.width = std::min(rows * parts < enough_threads ? 64 : kBlockThreads,
                              std::max(CeilPow2(rows), kWarpSize));
      tiling.batch =
          std::min({CeilPow2(0x1p23 / bytes), 512 / std::max(loaded_bytes_ * tiling.lanes, 8),
                    MostBatch(tiling.lanes), CeilPow2(length)});
      tiling.batch = FloorPow2(tiling.batch);
      return tiling;
    }
    const double vectors = std::ceil(rows / lanes);
    tiling.depth =
        std::min({CeilPow2(enough_threads * 0.75 / (vectors * parts)), FloorPow2(length / 4), 32});
    tiling.width = std::min(kBlockThreads / tiling.depth, CeilPow2(vectors));
    tiling.depth =
        std::max(tiling.depth, std::min(kBlockThreads / tiling.width, FloorPow2(length / 4)));
    tiling.width = std::max(tiling.width, kWarpSize / tiling.depth);
    tiling.batch = std::min({FloorPow2(64 / (std::max(loaded_bytes_, 1) * lanes)), 8,
                             MostBatch(lanes), CeilPow2(length / tiling.depth)});
    return tiling;
  }

 private:
  int MostBatch(int lanes) const { return FloorPow2(kLargestUnrolledCost / (cost_ * lanes)); }

  bool HasOneLength() const {
    return std::ranges::count(kernel_.sweeps, longest_, &Sweep::length) ==
           std::ssize(kernel_.sweeps);
  }

  Terms& terms_;
  PlanBuilder& plan_;
  const FusedKernel& kernel_;
  const SmLimits& limits_;
  const int slot_;  // Along which the lanes lie.
  const int cost_;  // Of one element.
  Extent longest_;
  int loaded_bytes_ = 0;
  int widest_lanes_ = 1;
  std::vector<Access> contiguous_;
};

FusedKernel WithSweep(Terms& terms, const FusedKernel& kernel) {
  return kernel.sweeps.empty() ? AsRowsOf(terms, kernel, kernel.rows()) : kernel;
}

Job JobFor(Launcher& launcher, const FusedKernel& original) {
  if (original.sweeps.empty()) {
    if (const auto transposition = FindTransposition(launcher.terms, launcher.plan, original)) {
      return CudaTranspose(launcher, *transposition);
    }
  }
  FusedKernel kernel = WithSweep(launcher.terms, original);
  const Rules rules(launcher, kernel);
  const int lanes = rules.AlignedLanes();
  if (kernel.layout.across_rows) return CudaColumns(launcher, kernel, rules.ForColumns(lanes));
  if (!original.sweeps.empty()) return CudaRows(launcher, kernel, rules.ForRows(lanes));
  const RowTiling tiling = rules.ForMap(lanes);
  SplitInto(launcher.plan, kernel, tiling.round_length());
  return CudaRows(launcher, kernel, tiling);
}

// The symbols that could be why rows are misaligned, innermost first.
std::vector<SymbolId> InnerSymbols(const FusedKernel& kernel) {
  Shape extents = kernel.row_shape;
  for (const Sweep& sweep : kernel.sweeps) {
    extents.insert(kernel.layout.across_rows ? extents.begin() : extents.end(), sweep.length);
  }
  std::vector<SymbolId> symbols;
  for (auto extent = extents.rbegin(); extent != extents.rend() && symbols.size() < 2; ++extent) {
    if (!extent->IsConstant()) symbols.push_back(extent->terms()[0].symbols.back());
  }
  return symbols;
}

}  // namespace

void ScheduleForCuda(Launcher& launcher, const FusedKernel& kernel) {
  Terms& terms = launcher.terms;
  PlanBuilder& plan = launcher.plan;
  Job general = JobFor(launcher, kernel);
  const FusedKernel swept = WithSweep(terms, kernel);
  const Rules rules(launcher, swept);
  const int lanes = rules.AlignedLanes();
  // Where only a symbol stands in the way of wide accesses, a variant serves its usual values.
  for (const SymbolId symbol :
       lanes < rules.widest_lanes() ? InnerSymbols(kernel) : std::vector<SymbolId>()) {
    const Extent multiple =
        plan.FloorDiv(Extent::Symbol(symbol), rules.widest_lanes()) * rules.widest_lanes();
    FusedKernel aligned = kernel;
    Substitute(terms, aligned, {.symbols = {{symbol, multiple}}});
    if (Rules(launcher, WithSweep(terms, aligned)).AlignedLanes() <= lanes) continue;
    const Extent is_multiple = plan.LessEqual(Extent::Symbol(symbol), multiple);
    Job variant = JobFor(launcher, aligned);
    variant.tasks *= is_multiple;
    general.tasks *= 1 - is_multiple;
    variant.runs_alone = general.runs_alone = true;
    launcher.Add(std::move(variant), aligned);
    break;
  }
  launcher.Add(std::move(general), kernel);
}

}  // namespace kiln
