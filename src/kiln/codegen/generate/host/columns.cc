#include <algorithm>
#include <memory>
#include <utility>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/host/generators.h"
#include "kiln/codegen/generate/host/loops.h"
#include "kiln/codegen/generate/host/turning.h"
#include "kiln/codegen/generate/sweep_state.h"

namespace kiln {
namespace {

using ir::Value;

constexpr int kColumnsAhead = 4;
constexpr int kStreamBytesAhead = 256;

class ColumnGenerator {
 public:
  ColumnGenerator(Launcher& launcher, FusedKernel kernel, const HostColumnSweep& schedule)
      : terms_(launcher.terms),
        plan_(launcher.plan),
        kernel_(std::move(kernel)),
        schedule_(schedule),
        lanes_(schedule.lanes),
        streaming_(launcher, kernel_),
        run_(schedule.gather != 0 ? kernel_.rows() : RunOfRows(terms_, kernel_)),
        runs_(*DivideExactly(kernel_.rows(), run_)),
        strips_(plan_.CeilDiv(run_, HostColumnSweep::kStrip)),
        tile_chunks_(schedule.tile / lanes_) {
    if (schedule.visit != 1) streaming_.SpareSplitLines(launcher, kernel_, lanes_);
    streaming_.SpareCrookedRuns(plan_, run_);
    VectorizeRows(terms_, plan_, kernel_, run_, lanes_);
    if (streaming_.IsWorthPrefetching()) {
      for (const Access& access : MainAccesses(terms_, plan_, kernel_))
        prefetched_.insert(access.buffer);
    }
  }

  Extent Tasks() const { return runs_ * kernel_.parts.count * strips_; }

  // A task is a narrow strip of rows, so that there is work for many threads. A thread that gets
  // neighbouring strips sweeps them as one tile, which changes no result.
  void Emit(KernelBuilder& b, Value first_task, Value last_task) {
    const int strip_chunks = HostColumnSweep::kStrip / lanes_;
    Scope top(b, terms_, lanes_);
    top.Hoist(kernel_.Roots(), /*with_loads=*/false);
    if (schedule_.turn != 0) turned_.emplace(terms_, b, kernel_, lanes_, schedule_.turn);
    const ir::Variable next = b.Var(first_task);
    b.Loop([&] {
      const Value task = next.Get();
      b.BreakIf(task >= last_task);
      const Value line = task / b.Int(strips_);
      const Value strip = task % b.Int(strips_);
      const Value count =
          Min(Min(last_task - task, b.Int(strips_) - strip), tile_chunks_ / strip_chunks);
      next.Set(task + count);
      part_ = line % b.Int(kernel_.parts.count);
      first_ = strip * strip_chunks;
      last_ = Min(first_ + count * strip_chunks, b.Int(plan_.CeilDiv(run_, lanes_)));
      Scope tile = top.Nested();
      tile.Bind(kPartSlot, part_);
      const Value run = line / b.Int(kernel_.parts.count);
      tile.Bind(kRowSlot, run);
      if (streaming_.IsWorthPrefetching()) PrefetchPicks(top, run);
      if (turned_) {
        b.For(first_, last_, 1, [&](Value chunk) { EmitTurned(tile, chunk); });
      } else if (schedule_.visit == 0) {
        if (schedule_.unroll != 0) HoistPicks(tile);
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

  Span ColumnsOf(KernelBuilder& b, const Sweep& sweep) const {
    if (!kernel_.is_split()) return {b.Int(0), b.Int(sweep.length)};
    const Value begin = part_ * b.Int(kernel_.parts.length);
    return {begin, Min(kernel_.parts.length, b.Int(sweep.length) - begin)};
  }

  SweepState NewState(Scope& rows, const Sweep& sweep) const {
    return {rows, sweep, kernel_.is_split() ? kernel_.parts.length : sweep.length, {}};
  }

  // Loads of neighbouring elements from a place that data picks, as an embedding's rows are.
  std::vector<TermId> PicksOf(const Sweep& sweep) const {
    std::vector<TermId> loads = terms_.Find(RootsOf(sweep.stages), TermKind::kLoad);
    std::erase_if(loads, [&](TermId id) {
      const std::optional<LaneWalk> walk = WalkOfLanes(terms_, terms_[id].index);
      return !terms_.IsPicked(id) || !walk || walk->stride != 1 ||
             !terms_.Find({&id, 1}, TermKind::kResult).empty();
    });
    return loads;
  }

  // No processor foresees a pick, so this fetches the start of a later run's.
  void PrefetchPicks(const Scope& top, Value run) const {
    constexpr int kMostColumns = 32;
    constexpr double kMostRuns = 16;
    constexpr double kMostBytes = 8 * kLineBytes;
    constexpr double kBytesAhead = 2048;
    KernelBuilder& b = top.builder();
    for (const Sweep& sweep : kernel_.sweeps) {
      for (const TermId id : PicksOf(sweep)) {
        const int size = SizeOf(terms_[id].dtype);
        const int bytes = std::min(Nominal(run_) * size, kMostBytes);
        const double each = std::max(bytes * Nominal(sweep.length), 1.0);
        const int ahead = std::clamp(kBytesAhead / each, 1.0, kMostRuns);
        const auto [begin, count] = ColumnsOf(b, sweep);
        b.For(begin, begin + Min(count, kMostColumns), 1, [&](Value column) {
          Scope later = top.Nested();
          later.Bind(kPartSlot, part_);
          later.Bind(kRowSlot, Min(run + ahead, b.Int(runs_) - 1));
          later.Bind(kColumnSlot, column);
          later.BindChunk(first_);
          const Value start = later(terms_.ValueOf(WalkOfLanes(terms_, terms_[id].index)->start));
          for (int byte = 0; byte < bytes + kLineBytes - size; byte += kLineBytes)
            b.Prefetch(b.Bind(terms_[id].id), start + std::min(byte, bytes - size) / size);
        });
      }
    }
  }

  // Each vector of the tile would otherwise load and clamp the same indices.
  void HoistPicks(Scope& tile) const {
    for (const Sweep& sweep : kernel_.sweeps) {
      if (PicksOf(sweep).empty()) continue;
      for (int64_t column = 0; column < sweep.length.constant(); ++column) {
        Rewriter at_column(terms_, {.axes = {{kColumnSlot, column}}});
        std::vector<TermId> roots = RootsOf(sweep.stages);
        for (TermId& root : roots) root = at_column(root);
        tile.Hoist(roots);
      }
    }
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
      Scope ahead =
          at(is_visit || IsBelow(run_, lanes_ + 1) ? step + std::max(schedule_.visit, kColumnsAhead)
                                                   : step);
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
      if (schedule_.unroll != 0) {
        streaming_.Write(rows, StepThroughAll(terms_, rows, sweep, state));
      } else {
        EmitSteps(rows, sweep, state, b.Int(0), ColumnsOf(b, sweep).count, /*is_visit=*/false);
      }
      Publish(rows, state.Totals(), stores);
    }
    FinishRow(rows, kernel_, std::move(stores));
  }

  // One copy of the code serves whole vectors and the ragged one, since scratch needs no mask.
  void EmitTurned(const Scope& tile, Value chunk) const {
    KernelBuilder& b = tile.builder();
    const bool is_ragged = run_.KnownFactor() % lanes_ != 0;
    Scope rows = tile.Nested();
    rows.BindChunk(chunk, 0, is_ragged ? std::optional(run_) : std::nullopt);
    const Value count = is_ragged ? Min(b.Int(run_) - chunk * lanes_, lanes_) : b.Int(lanes_);
    std::vector<PendingStore> stores;
    for (size_t number = 0; number < kernel_.sweeps.size(); ++number) {
      const Sweep& sweep = kernel_.sweeps[number];
      SweepState state = NewState(rows, sweep);
      const Value blocks = b.Int(plan_.CeilDiv(sweep.length, schedule_.turn));
      b.For(b.Int(0), blocks, 1, [&](Value step) {
        const Value first = (sweep.reverse ? blocks - 1 - step : step) * schedule_.turn;
        const Value last = Min(first + schedule_.turn, b.Int(sweep.length));
        EmitBlock(rows.Nested(), {number, first, last, count}, state);
      });
      Publish(rows, state.Totals(), stores);
    }
    FinishRow(rows, kernel_, std::move(stores));
  }

  void EmitBlock(Scope rows, const TurnedRows::Block& block, SweepState& state) const {
    KernelBuilder& b = rows.builder();
    const Sweep& sweep = kernel_.sweeps[block.sweep];
    turned_->Fill(rows, block);
    rows.Hoist(RootsOf(sweep.stages));
    b.For(block.first, block.last, 1, [&](Value step) {
      const Value column = sweep.reverse ? block.first + block.last - 1 - step : step;
      Scope scope = rows.Nested();
      scope.Bind(kColumnSlot, column);
      if (streaming_.IsWorthPrefetching()) turned_->Prefetch(scope, block, step);
      turned_->Read(scope, block, column);
      std::vector<PendingStore> stores = state.Step(scope, sweep.stages, {});
      turned_->Write(stores, block, column);
      streaming_.Write(scope, stores);
      state.EndRound(sweep.reverse ? b.Int(sweep.length) - 1 - column : column, 1);
    });
    turned_->Drain(rows, block);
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
    const int visit = schedule_.visit;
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
  const HostColumnSweep schedule_;
  const int lanes_;
  Streaming streaming_;
  const Extent run_;  // Neighbouring rows that are neighbours in memory too.
  const Extent runs_;
  const Extent strips_;  // In a run.
  const int64_t tile_chunks_;
  std::set<BufferId> prefetched_;

  // The task being written.
  Value part_;
  Value first_;
  Value last_;
  std::optional<TurnedRows> turned_;
  std::vector<std::vector<ir::MemoryId>> waiting_;  // By sweep, then by variable.
};

}  // namespace

Job Generate(Launcher& launcher, FusedKernel kernel, const HostColumnSweep& schedule) {
  const auto generator = std::make_shared<ColumnGenerator>(launcher, std::move(kernel), schedule);
  return {.tasks = generator->Tasks(), .emit = std::bind_front(&ColumnGenerator::Emit, generator)};
}

}  // namespace kiln
