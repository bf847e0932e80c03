#include <algorithm>
#include <memory>
#include <utility>

#include "kiln/base/format.h"
#include "kiln/codegen/fusion/layout_rules.h"
#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/host/schedules.h"
#include "kiln/codegen/generate/sweep_state.h"

namespace kiln {
namespace {

using ir::Value;

// A tile's running values wait in memory between visits, and stay in registers for this many
// columns.
constexpr int kColumnsPerVisit = 4;
constexpr int64_t kWidestTile = 4096;
// Up to this many columns can each be a stream of their own.
constexpr int64_t kMostStreams = 128;
constexpr int kStreamBytesAhead = 256;
// A tile that is swept again should still be in the second-level cache.
constexpr int64_t kMostRevisitedElements = 1 << 17;
constexpr int64_t kNarrowestTile = 64;
constexpr int64_t kEnoughTasks = 8;

class ColumnSchedule {
 public:
  ColumnSchedule(Launcher& launcher, FusedKernel kernel, int lanes)
      : terms_(launcher.terms),
        plan_(launcher.plan),
        kernel_(std::move(kernel)),
        lanes_(lanes),
        streaming_(launcher, kernel_),
        slides_(std::ranges::any_of(kernel_.sweeps[0].stages,
                                    [&](const Stage& stage) {
                                      return FoldsWindows(terms_, stage, kernel_.sweeps[0].length);
                                    })),
        run_(RunAlong(terms_, kernel_, kRowSlot, kernel_.rows())) {
    if (IsBelow(run_, lanes / 2) && IsBelow(run_, 4)) run_ = kernel_.rows();
    runs_ = *DivideExactly(kernel_.rows(), run_);
    // Wide tiles read long stretches of memory, but there must be enough of them to share out.
    int64_t width = kWidestTile;
    const double length = Nominal(kernel_.sweeps[0].length);
    while (kernel_.sweeps.size() > 1 && width > 256 && width * length > kMostRevisitedElements)
      width /= 2;
    while (width > std::max<int64_t>(kNarrowestTile, lanes) &&
           IsBelow(runs_ * kernel_.layout.parts * plan_.CeilDiv(run_, width), kEnoughTasks)) {
      width /= 2;
    }
    tile_chunks_ = width / lanes;
    tiles_ = plan_.CeilDiv(run_, width);
    if (StaysInRegisters()) streaming_.SpareSplitLines(launcher, kernel_, lanes);
    VectorizeRows(terms_, plan_, kernel_, run_, lanes);
    if (streaming_.IsWorthPrefetching()) {
      for (const Access& access : MainAccesses(terms_, plan_, kernel_))
        prefetched_.insert(access.buffer);
    }
  }

  Extent Tasks() const { return runs_ * kernel_.layout.parts * tiles_; }

  void Emit(KernelBuilder& b, Value first_task, Value last_task) {
    Scope top(b, terms_, lanes_);
    top.Hoist(kernel_.Roots(), /*with_loads=*/false);
    b.For(first_task, last_task, 1, [&](Value task) {
      const Value line = task / b.Int(tiles_);
      part_ = line % b.Int(kernel_.layout.parts);
      first_ = task % b.Int(tiles_) * tile_chunks_;
      last_ = Min(first_ + tile_chunks_, b.Int(plan_.CeilDiv(run_, lanes_)));
      Scope tile = top.Nested();
      tile.Bind(kPartSlot, part_);
      tile.Bind(kRowSlot, line / b.Int(kernel_.layout.parts));
      if (StaysInRegisters()) {
        ForChunks(tile, run_, first_, last_, [&](Scope& rows, Value) { EmitInRegisters(rows); });
      } else {
        EmitInVisits(tile);
      }
    });
    streaming_.Finish(b);
  }

 private:
  struct Span {
    Value begin;
    Value count;
  };

  // Whether a vector of rows goes through all its columns before the next one starts.
  bool StaysInRegisters() const {
    const bool is_short = (kernel_.sweeps.size() > 1 ||
                           IsBelow(kernel_.sweeps[0].length, 2 * kColumnsPerVisit + 1)) &&
                          std::ranges::all_of(kernel_.sweeps, [](const Sweep& sweep) {
                            return IsBelow(sweep.length, kMostStreams + 1);
                          });
    return is_short || slides_ || IsBelow(run_, lanes_ + 1);
  }

  Span ColumnsOf(KernelBuilder& b, const Sweep& sweep) const {
    if (!kernel_.layout.is_split) return {b.Int(0), b.Int(sweep.length)};
    const Value begin = part_ * b.Int(kernel_.layout.part_length);
    return {begin, Min(b.Int(kernel_.layout.part_length), b.Int(sweep.length) - begin)};
  }

  SweepState NewState(Scope& rows, const Sweep& sweep) const {
    return {rows, sweep, kernel_.layout.is_split ? kernel_.layout.part_length : sweep.length, {}};
  }

  // Runs steps [from, to) of the sweep, counted in its own direction.
  void EmitSteps(const Scope& rows, const Sweep& sweep, SweepState& state, Value from, Value to,
                 bool is_visit) const {
    KernelBuilder& b = rows.builder();
    const auto [begin, count] = ColumnsOf(b, sweep);
    const std::vector<TermId> roots = RootsOf(sweep.stages);
    const auto at = [&](Value step) {
      Scope scope = rows.Nested();
      scope.Bind(kColumnSlot, begin + (sweep.reverse ? count - 1 - step : step));
      return scope;
    };
    b.For(from, to, 1, [&](Value step) {
      // What comes next is the next visit's columns, or else later rows of the same column.
      Scope ahead = at(is_visit || IsBelow(run_, lanes_ + 1) ? step + kColumnsPerVisit : step);
      for (const TermId id : terms_.Find(roots, TermKind::kLoad)) {
        const bool is_direct = !terms_.IsPicked(id);
        if (is_direct && prefetched_.contains(terms_[id].id))
          ahead.Prefetch(terms_[id].id, terms_[id].index, is_visit ? 0 : kStreamBytesAhead);
      }
      Scope scope = at(step);
      streaming_.Write(scope, state.Step(scope, sweep.stages, {}));
      state.EndRound(step, 1);
    });
  }

  void EmitInRegisters(Scope& rows) const {
    KernelBuilder& b = rows.builder();
    std::vector<PendingStore> stores;
    for (const Sweep& sweep : kernel_.sweeps) {
      SweepState state = NewState(rows, sweep);
      if (!kernel_.layout.is_split && CanUnroll(terms_, sweep.length, sweep.stages)) {
        streaming_.Write(rows, StepThroughAll(terms_, rows, sweep, state));
      } else {
        EmitSteps(rows, sweep, state, b.Int(0), ColumnsOf(b, sweep).count, /*is_visit=*/false);
      }
      Publish(rows, state.Totals(), stores);
    }
    FinishRow(rows, kernel_, std::move(stores));
  }

  // Brings back a sweep's running values, or with `is_new` makes room for them.
  SweepState Resume(Scope& rows, size_t number, Value chunk, Value is_new) {
    KernelBuilder& b = rows.builder();
    SweepState state = NewState(rows, kernel_.sweeps[number]);
    const std::vector<ir::Variable> variables = state.Variables();
    for (size_t i = waiting_[number].size(); i < variables.size(); ++i) {
      waiting_[number].push_back(
          b.ThreadScratch(variables[i].declaration().dtype(), tile_chunks_ * lanes_));
    }
    b.If(is_new ? ~is_new : Value(), [&] {
      for (size_t i = 0; i < variables.size(); ++i) {
        variables[i].Set(b.Load(waiting_[number][i], (chunk - first_) * lanes_, lanes_));
      }
    });
    return state;
  }

  void EmitInVisits(const Scope& tile) {
    KernelBuilder& b = tile.builder();
    waiting_.resize(kernel_.sweeps.size());
    // Short runs follow each other in memory, and are quickest read in that order.
    const int visit = kernel_.sweeps.size() == 1 && IsBelow(run_, 513) ? 1 : kColumnsPerVisit;
    const auto publish_before = [&](Scope& rows, size_t number, Value chunk) {
      std::vector<PendingStore> stores;
      for (size_t earlier = 0; earlier < number; ++earlier) {
        Publish(rows, Resume(rows, earlier, chunk, {}).Totals(), stores);
      }
      return stores;
    };
    for (size_t number = 0; number < kernel_.sweeps.size(); ++number) {
      const Sweep& sweep = kernel_.sweeps[number];
      const Value count = ColumnsOf(b, sweep).count;
      // Even with no columns there is one visit, which leaves the initial state.
      b.For(b.Int(0), Max(count, 1), visit, [&](Value from) {
        ForChunks(tile, run_, first_, last_, [&](Scope& rows, Value chunk) {
          publish_before(rows, number, chunk);
          SweepState state = Resume(rows, number, chunk, Eq(from, 0));
          b.If(count > 0, [&] {
            Scope outer = rows.Nested();
            outer.Hoist(RootsOf(sweep.stages));
            EmitSteps(outer, sweep, state, from, Min(from + visit, count), /*is_visit=*/true);
          });
          const std::vector<ir::Variable> variables = state.Variables();
          for (size_t i = 0; i < variables.size(); ++i) {
            b.Store(waiting_[number][i], (chunk - first_) * lanes_, variables[i].Get());
          }
        });
      });
    }
    ForChunks(tile, run_, first_, last_, [&](Scope& rows, Value chunk) {
      FinishRow(rows, kernel_, publish_before(rows, kernel_.sweeps.size(), chunk));
    });
  }

  Terms& terms_;
  PlanBuilder& plan_;
  FusedKernel kernel_;
  const int lanes_;
  Streaming streaming_;
  const bool slides_;
  Extent run_;  // Neighbouring rows that are neighbours in memory too.
  Extent runs_;
  Extent tiles_;  // In a run.
  int64_t tile_chunks_ = 0;
  std::set<BufferId> prefetched_;

  // The task being written.
  Value part_;
  Value first_;
  Value last_;
  std::vector<std::vector<ir::MemoryId>> waiting_;  // By sweep, then by variable.
};

}  // namespace

Job HostColumns(Launcher& launcher, FusedKernel kernel, int lanes) {
  const std::string name = Format("{} sweep(s) across {}rows, {} lanes", kernel.sweeps.size(),
                                  kernel.layout.is_split ? "parts of " : "", lanes);
  const auto schedule = std::make_shared<ColumnSchedule>(launcher, std::move(kernel), lanes);
  return {.name = name,
          .tasks = schedule->Tasks(),
          .emit = std::bind_front(&ColumnSchedule::Emit, schedule)};
}

}  // namespace kiln
