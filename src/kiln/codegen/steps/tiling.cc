#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

#include "kiln/base/rounding.h"
#include "kiln/codegen/steps/crew.h"
#include "kiln/codegen/steps/step_work.h"

namespace kiln::steps {
namespace {

// A warp holds this many columns at most, which a shared fold needs it to.
constexpr int kMostSharedColumns = 256;
// What a long side usually measures at least.
constexpr int64_t kLong = 4096;
constexpr int kLongestBlock = 128;
// Of a GPU's thread: for carries and residents, and for what it keeps of an interval's steps.
constexpr int kHeldRegisters = 32;
constexpr int kKeptRegisters = 128;
constexpr int kShortestInterval = 8;

// The least power of two that covers `extent` in pieces of `piece`, up to `most`.
int Covering(int64_t extent, int piece, int most) {
  const int64_t pieces = std::clamp<int64_t>(CeilDiv(extent, piece), 1, most);
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(pieces)));
}

class Tiler {
 public:
  Tiler(Terms& terms, PlanBuilder& plan, const Loop& loop)
      : terms_(terms), target_(plan.target()), work_(terms, loop), loop_(work_.loop) {
    // A state's last axis is usually short. A block that is too wide for it would mostly idle.
    constexpr int64_t kShort = 16;
    sizes_.rows = plan.Usual(loop.shape[kRows]).value_or(kLong);
    sizes_.columns =
        plan.Usual(loop.shape[kColumns]).value_or(sizes_.rows < kShort ? kLong : kShort);
    constexpr int64_t kSomeGroups = 8;
    groups_ =
        plan.Usual(loop.shape[kGroup]).value_or(kSomeGroups * loop.shape[kGroup].KnownFactor());
    steps_ = plan.Usual(loop.shape[kTime]).value_or(kLong);
  }

  std::optional<Tiling> ForCuda() {
    const Gpu& gpu = target_.gpu();
    Tiling& t = tiling_;
    FillWarp(CudaElements());
    // Smaller blocks share the multiprocessors more evenly, and wait less at their barriers.
    const auto evenness = [&](double blocks) {
      return blocks / std::ceil(blocks / gpu.multiprocessors);
    };
    AddWarps(8, [&](int side, double blocks) {
      const bool is_enough = t.warps.rows * t.warps.columns >= 4 && t.block(side) >= kWarpSize;
      return !is_enough && evenness(blocks / 2) > 0.9 * evenness(blocks);
    });

    const int kept = std::max(t.elements() * KeptWords(), 1);
    const int fitting = static_cast<int>(std::bit_floor(std::max(kKeptRegisters / kept, 2) + 0U));
    const int written_out = std::clamp(kKeptRegisters / t.elements(), kShortestInterval, 32);
    t.interval = Covering(steps_, 1, loop_.IsTwoWay() ? std::min(fitting, written_out) : 8);
    // A span must last as long as the next one's loads take.
    t.checkpoint_span = std::max(t.interval, Covering(steps_, 1, t.elements() > 8 ? 16 : 32));
    t.span = loop_.IsTwoWay() ? t.interval : t.checkpoint_span;
    // Two blocks should fit a multiprocessor, where it is large enough.
    while (SharedBytes() > std::min(gpu.shared_bytes_per_block, 112 << 10)) {
      if (t.checkpoint_span == 1) return std::nullopt;
      t.checkpoint_span /= 2;
      t.span = std::min(t.span, t.checkpoint_span);
      t.interval = std::min(t.interval, t.span);
    }
    t.batch = std::min(t.interval, 8);
    while (t.batch > 1 && (t.batch * PartialWords() > kHeldRegisters ||
                           t.batch * t.elements() > (loop_.IsTwoWay() ? 8 : 128))) {
      t.batch /= 2;
    }
    return t;
  }

  Tiling ForHost() {
    Tiling& t = tiling_;
    // Whatever differs along both sides usually lies along the columns in memory.
    const bool touches_memory =
        std::ranges::count(loop_.outputs, AxisSet{0}, &Loop::Output::folded) > 0 ||
        !terms_.Find(loop_.StepRoots(), TermKind::kLoad).empty();
    const int lanes = target_.vector_bytes() / SizeOf(kF32);
    const bool fills_lanes = 2 * sizes_.columns >= lanes;
    const int side =
        loop_.HasSharedFolds() || (touches_memory && fills_lanes) || sizes_.columns > sizes_.rows
            ? kColumns
            : kRows;
    const int other = OtherSide(side);
    const int elements = target_.cpu().has_many_registers() && HeldWords() <= 2 ? 8 : 4;
    t.lanes[side] = Covering(sizes_[side], 1, lanes);
    t.tile[side] =
        Covering(sizes_[side], lanes, loop_.HasSharedFolds() ? kMostSharedColumns : elements / 4);
    t.tile[other] = Covering(sizes_[other], 1, std::max(elements / t.tile[side], 1));
    constexpr int kEnoughTasks = 32;
    AddWarps(kLongestBlock * kLongestBlock,
             [](int /*side*/, double tasks) { return tasks >= 2 * kEnoughTasks; });
    t.interval = t.span = t.checkpoint_span = Covering(steps_, 1, 16);
    return t;
  }

 private:
  int Words(TermId term) const { return SizeOf(terms_[term].dtype) == 8 ? 2 : 1; }

  // For each element.
  int HeldWords() const {
    int words = 0;
    for (const Loop::Carry& carry : loop_.carries) words += Words(carry.next);
    for (const StepWork::Operand& each : work_.residents) {
      if (each.sides == kBothSides) words += Words(each.term);
    }
    return words;
  }

  // For each element and step of an interval.
  int KeptWords() const {
    int words = 0;
    for (const TermId term : work_.kept) words += Words(term);
    for (const Loop::Carry& carry : loop_.carries) {
      if (loop_.IsTwoWay() && !carry.is_reversed) words += Words(carry.next);
    }
    return words;
  }

  // For each step.
  int PartialWords() const {
    int words = 0;
    for (const Loop::Fold& fold : loop_.folds) {
      if (!fold.is_shared) words += Words(fold.value) * tiling_.tile[OtherSide(fold.side)];
    }
    return words;
  }

  // The most that leave each multiprocessor busy, and fit a thread's registers.
  int CudaElements() const {
    constexpr int kBusyThreads = 224;  // About two warps for each scheduler.
    const double most =
        Groups() * sizes_.rows * sizes_.columns / (kBusyThreads * target_.gpu().multiprocessors);
    int elements = kHeldRegisters;
    while (elements > 1 && (elements > most || elements * HeldWords() > kHeldRegisters ||
                            elements * KeptWords() * kShortestInterval > kKeptRegisters)) {
      elements /= 2;
    }
    return elements;
  }

  void FillWarp(int elements) {
    Tiling& t = tiling_;
    const bool folds_rows = std::ranges::count(loop_.folds, kRows, &Loop::Fold::side) > 0;
    // Each fold is cheaper, the longer a tile is along it.
    const int widest = !folds_rows    ? std::min(elements, 8)
                       : elements > 4 ? 4
                                      : std::min(elements, 2);
    // With shared folds these follow from the columns alone, so every kernel folds in one order.
    const bool is_shared = loop_.HasSharedFolds();
    t.tile.columns = is_shared ? Covering(sizes_.columns, sizes_.columns > 32 ? 16 : 8, 8)
                               : Covering(sizes_.columns, 1, widest);
    t.tile.rows = Covering(sizes_.rows, 1, std::max(elements / t.tile.columns, 1));
    t.lanes.columns = Covering(sizes_.columns, t.tile.columns, is_shared ? kWarpSize : 8);
    if (!is_shared) {
      const int rows = Covering(sizes_.rows, t.tile.rows, kWarpSize);
      t.lanes.columns = std::max(t.lanes.columns, kWarpSize / rows);
    }
    t.lanes.rows = kWarpSize / t.lanes.columns;
  }

  // A larger block leaves fewer partial totals, and shares each operand among more elements.
  void AddWarps(int most, const std::function<bool(int side, double tasks)>& pays) {
    Tiling& t = tiling_;
    const auto parts = [&](int side) { return CeilDiv(sizes_[side], t.block(side)); };
    const auto may_grow = [&](int side) {
      return parts(side) > 1 && t.block(side) < kLongestBlock;
    };
    const int shorter = sizes_.rows < sizes_.columns ? kRows : kColumns;
    for (int warps = 1; warps < most; warps *= 2) {
      // A side that one block covers needs no second kernel for its folds.
      const bool completes = sizes_[shorter] <= kLongestBlock && may_grow(shorter);
      int side = completes ? shorter : t.block(kRows) < t.block(kColumns) ? kRows : kColumns;
      if (!may_grow(side)) side = OtherSide(side);
      const double tasks = Groups() * parts(kRows) * parts(kColumns);
      if (!may_grow(side) || !(completes || pays(side, tasks))) return;
      t.warps[side] *= 2;
    }
  }

  double Groups() const { return static_cast<double>(std::max<int64_t>(groups_, 1)); }

  int64_t SharedBytes() const {
    const auto row_bytes = [&](TermId term, int side) {
      return int64_t{StrideOfSteps(tiling_, side)} * SizeOf(terms_[term].dtype);
    };
    int64_t bytes = 0;
    for (const StepWork::Operand& each : work_.staged) {
      const int side = std::countr_zero(each.sides);
      bytes += row_bytes(each.term, side) * tiling_.checkpoint_span + kWidestGpuAccess;
    }
    for (const Loop::Fold& fold : loop_.folds) {
      if (fold.is_shared) continue;
      bytes +=
          row_bytes(fold.value, OtherSide(fold.side)) * tiling_.warps[fold.side] * tiling_.span +
          kWidestGpuAccess;
    }
    return bytes;
  }

  const Terms& terms_;
  const Target& target_;
  const StepWork work_;
  const Loop& loop_;
  BySide<int64_t> sizes_{};
  int64_t groups_;
  int64_t steps_;
  Tiling tiling_;
};

}  // namespace

std::optional<Tiling> ChooseTiling(Terms& terms, PlanBuilder& plan, const Loop& loop) {
  if (loop.HasSharedFolds() && !IsBelow(loop.shape[kColumns], kMostSharedColumns + 1)) {
    return std::nullopt;
  }
  Tiler tiler(terms, plan, loop);
  return plan.target().is_cuda() ? tiler.ForCuda() : tiler.ForHost();
}

}  // namespace kiln::steps
