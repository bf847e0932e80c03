#include <algorithm>
#include <bit>
#include <deque>
#include <map>
#include <memory>
#include <utility>

#include "kiln/base/format.h"
#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/cuda/schedules.h"
#include "kiln/codegen/generate/cuda/team.h"

namespace kiln {
namespace {

using ir::Value;
using Batch = std::deque<Scope>;

class RowSchedule {
 public:
  RowSchedule(Launcher& launcher, FusedKernel kernel, const RowTiling& tiling,
              std::vector<Chain> chains)
      : terms_(launcher.terms),
        plan_(launcher.plan),
        kernel_(std::move(kernel)),
        tiling_(tiling),
        chains_(std::move(chains)),
        teams_(tiling.block_threads / tiling.team),
        folds_rows_(HasFoldOfRows(kernel_)),
        tasks_(folds_rows_ ? kernel_.row_parts : kernel_.rows() * kernel_.layout.parts) {
    VectorizeColumns(terms_, plan_, kernel_, tiling.lanes, tiling.shift);
    if (tiling.stashes) stashed_ = RepeatedLoads(terms_, plan_, kernel_);
  }

  Extent Blocks() const { return plan_.CeilDiv(tasks_, teams_) * tiling_.cluster; }

  void Emit(KernelBuilder& b, Value block, Value /*last*/) {
    Scope top(b, terms_, tiling_.lanes);
    team_.emplace(Team::OfNeighbours(b, tiling_.team, tiling_.block_threads, tiling_.cluster));
    rank_ = teams_ == 1 ? b.Thread() : Remainder(b.Thread(), tiling_.team);
    rank_ = rank_ + Remainder(block, tiling_.cluster) * tiling_.team;
    const DType dtype = top.CounterType(folds_rows_ ? kernel_.rows() : tasks_);
    const Value first_task = Convert(Quotient(block, tiling_.cluster), dtype) * teams_;
    const Value own = Convert(
        teams_ == 1 ? b.Constant(kI32, int64_t{0}) : Quotient(b.Thread(), tiling_.team), dtype);
    const Value task = first_task + own;
    if (tasks_.KnownFactor() % teams_ != 0) top.Restrict(task < b.Int(tasks_, dtype));
    if (folds_rows_) return EmitRunOfRows(top, first_task, own);

    const Value parts = b.Int(kernel_.layout.parts, dtype);
    turn_ = kernel_.rows() == 1 ? task : task % parts;
    part_ = !chains_.empty() && kernel_.sweeps[0].reverse ? parts - 1 - turn_ : turn_;
    row_ = kernel_.rows() == 1 ? b.Int(0, dtype) : task / parts;
    top.Bind(kPartSlot, part_);
    top.Bind(kRowSlot, row_);
    EmitRow(top);
  }

 private:
  static Value Quotient(Value a, int b) { return Convert(Convert(a, kU32) / b, kI32); }
  static Value Remainder(Value a, int b) { return Convert(Convert(a, kU32) % b, kI32); }

  // A team stays for every `tasks_`-th row, and keeps the totals of its columns in registers.
  void EmitRunOfRows(Scope& top, Value first_task, Value own) {
    KernelBuilder& b = top.builder();
    top.Bind(kPartSlot, first_task + own);
    for (const Sweep& sweep : kernel_.sweeps) {
      for (const Stage& stage : sweep.stages) {
        for (int i = 0; FoldsRows(stage) && i < tiling_.batch; ++i) {
          column_totals_[&stage].emplace_back(stage.monoid, IdentityOf(top, stage, tiling_.lanes),
                                              false);
        }
      }
    }
    const Value rows = b.Int(kernel_.rows(), own.dtype());
    const Value stride = b.Int(tasks_, own.dtype());
    b.For(first_task, rows, stride, [&](Value first_row) {
      Scope row = top.Nested();
      row.Bind(kRowSlot, first_row + own);
      if (teams_ > 1) row.Restrict(first_row + own < rows);

      EmitRow(row);
    });
    for (const Sweep& sweep : kernel_.sweeps) {
      Batch batch = NewBatch(top, sweep, {});
      for (const Stage& stage : sweep.stages) {
        for (size_t i = 0; FoldsRows(stage) && i < batch.size(); ++i) {
          std::vector<PendingStore> stores;
          Publish(batch[i], std::array{SweepState::Total{&stage, column_totals_[&stage][i].Get()}},
                  stores);
          batch[i].Write(stores);
        }
      }
    }
  }

  // A part holds its values while it waits for those before it, so loads must be quick.
  void PrefetchLaterPart(const Scope& row) const {
    constexpr int kBytesAhead = 4 << 20;
    constexpr int kChunksInALine = 8;
    const int64_t chunks = kernel_.layout.part_length.constant() / tiling_.lanes;
    const std::vector<TermId> loads = RepeatedLoads(terms_, plan_, kernel_);
    for (int64_t first = 0; first < chunks; first += tiling_.team * kChunksInALine) {
      Scope scope = row.Nested();
      scope.BindChunk(part_ * chunks + Convert(rank_, part_.dtype()) * kChunksInALine, first);
      for (const TermId load : loads) {
        if (terms_.IsPicked(load)) continue;
        const int ahead = kBytesAhead / static_cast<int>(std::bit_ceil(loads.size()));
        scope.Prefetch(terms_[load].id, terms_[load].index,
                       kernel_.sweeps[0].reverse ? -ahead : ahead);
      }
    }
  }

  // Of what a team covers in a sweep.
  Extent LengthOf(const Sweep& sweep) const {
    if (kernel_.layout.is_split) return kernel_.layout.part_length;
    return tiling_.shift == 0 ? sweep.length : sweep.length + (tiling_.lanes - 1);
  }

  bool IsResident(const Sweep& sweep) const {
    return IsBelow(LengthOf(sweep), tiling_.round_length() + 1);
  }

  // The thread's vectors in one round; with no `round`, in the only one. A reverse sweep mirrors
  // them, so that ranks and rounds are in scan order.
  Batch NewBatch(const Scope& row, const Sweep& sweep, Value round) const {
    KernelBuilder& b = row.builder();
    const DType dtype = row.CounterType(sweep.length);
    const int members = tiling_.team * tiling_.cluster;
    const int64_t step = int64_t{members} * tiling_.lanes;
    const Extent length = LengthOf(sweep);
    const int count =
        round ? tiling_.batch : std::max<int64_t>(plan_.CeilDiv(length, step).constant(), 1);
    const Extent padded =
        round ? plan_.CeilDiv(length, tiling_.round_length()) * tiling_.round_length()
              : count * step;

    Value chunk = Convert(rank_, dtype);
    if (round) chunk = chunk + Convert(round, dtype) * (members * tiling_.batch);
    if (sweep.reverse) chunk = b.Int(plan_.FloorDiv(padded, tiling_.lanes) - 1, dtype) - chunk;
    const Value in_part = chunk;
    const bool is_split = kernel_.layout.is_split;
    const Value part_chunks = b.Int(plan_.FloorDiv(length, tiling_.lanes), dtype);
    if (is_split) chunk = chunk + Convert(part_, dtype) * part_chunks;
    const bool has_ragged_part = is_split && !DivideExactly(sweep.length, length);

    Batch batch;
    for (int i = 0; i < count; ++i) {
      const int64_t plus = int64_t{sweep.reverse ? -i : i} * members;
      const int place = sweep.reverse ? count - 1 - i : i;
      const Extent reach = padded - (count - 1 - place) * step;
      const bool may_overrun = !((is_split ? length : sweep.length) - reach).IsNonNegative();
      Scope& scope = batch.emplace_back(row.Nested());
      if (is_split && may_overrun) scope.Restrict(in_part + plus < part_chunks);
      const bool needs_bound = is_split ? has_ragged_part : may_overrun;
      if (!shift_) {
        scope.BindChunk(chunk, plus, needs_bound ? std::optional(sweep.length) : std::nullopt);
        continue;
      }
      scope.BindChunk(chunk, plus);
      const Value shift = Convert(shift_, dtype);
      scope.KeepWithin(place == 0 ? shift : Value(),
                       needs_bound ? shift + b.Int(sweep.length, dtype) : Value());
    }
    return batch;
  }

  void EmitRow(Scope& row) {
    if (tiling_.shift != 0) shift_ = row(terms_.ValueOf(tiling_.shift));
    if (!chains_.empty()) PrefetchLaterPart(row);
    // Loads go first, so that all are in flight before the first barrier or store.
    std::map<std::pair<Extent, bool>, Batch> resident;
    for (const Sweep& sweep : kernel_.sweeps) {
      if (!IsResident(sweep)) continue;
      const auto [entry, is_new] = resident.try_emplace({sweep.length, sweep.reverse});
      if (is_new) entry->second = NewBatch(row, sweep, {});
      if (is_new) Preload(row, entry->second, sweep);
    }
    std::vector<PendingStore> stores;
    std::vector<PendingStore> last_stores;  // Only the last part has the state that ends a scan.
    for (const Sweep& sweep : kernel_.sweeps) {
      const Extent rounds = plan_.CeilDiv(LengthOf(sweep), tiling_.round_length());
      const bool is_in_loop = folds_rows_ || !IsResident(sweep);
      size_t position = 0;
      SweepState state(row, sweep, rounds * tiling_.batch, HooksFor(sweep, is_in_loop, position));
      const auto run = [&](Batch& batch, Scope& outer) {
        Preload(outer, batch, sweep);
        for (position = 0; position < batch.size(); ++position) {
          Scope& scope = batch[position];
          scope.Write(state.Step(scope, sweep.stages, scope.Mask()));
        }
      };
      if (IsResident(sweep)) {
        run(resident.at({sweep.length, sweep.reverse}), row);
      } else {
        KernelBuilder& b = row.builder();
        const DType dtype = row.CounterType(rounds);
        b.For(b.Int(0, dtype), b.Int(rounds, dtype), 1, [&](Value round) {
          Scope outer = row.Nested();
          Batch batch = NewBatch(outer, sweep, round);
          RunWithStash(batch, sweep, round, [&] { run(batch, outer); });
          state.EndRound(round, tiling_.batch);
        });
      }
      std::vector<SweepState::Total> totals = state.Totals();
      team_->Fold(totals, folds_rows_);
      if (&sweep == kernel_.sweeps.data()) LookBackFrom(row, totals);
      for (const SweepState::Total& total : totals) {
        Publish(row, {&total, 1},
                !chains_.empty() && total.stage->IsOrdered() ? last_stores : stores);
      }
    }
    KernelBuilder& b = row.builder();
    b.If(Eq(rank_, 0), [&] {
      Scope leader = row.Nested();
      FinishRow(leader, kernel_, std::move(stores));
      if (last_stores.empty()) return;
      b.If(Eq(turn_ + 1, b.Int(kernel_.layout.parts, turn_.dtype())),
           [&] { leader.Write(last_stores); });
    });
  }

  void LookBackFrom(Scope& row, std::span<SweepState::Total> totals) const {
    for (size_t i = 0; i < chains_.size(); ++i) {
      auto& [stage, values] = totals[i];
      values = chains_[i].look_back.Before(row.builder(), row_, Convert(turn_, kI32), values);
      if (chains_[i].initial.empty()) continue;
      values = Combine(stage->monoid, Evaluate(row, chains_[i].initial), values);
    }
  }

  // The first sweep to load a value leaves it where the same thread finds it again.
  void RunWithStash(Batch& batch, const Sweep& sweep, Value round,
                    const std::function<void()>& run) {
    ir::Builder& b = round.builder();
    const auto each_place = [&](TermId load, const auto& visit) {
      const ir::Access access{.alignment =
                                  std::min(16, tiling_.lanes * SizeOf(terms_[load].dtype))};
      const Value first = Convert(round, kI32) * (tiling_.batch * tiling_.team) + b.Thread();
      for (int i = 0; i < tiling_.batch; ++i) {
        visit(batch[i], first * tiling_.lanes + i * tiling_.team * tiling_.lanes, access);
      }
    };
    std::vector<TermId> fresh;
    for (const TermId load : terms_.Find(RootsOf(sweep.stages), TermKind::kLoad)) {
      if (stash_.contains(load)) {
        each_place(load, [&](Scope& scope, Value offset, const ir::Access& access) {
          scope.Define(load, b.Load(stash_.at(load), offset, tiling_.lanes, access));
        });
      } else if (std::ranges::count(stashed_, load) > 0) {
        fresh.push_back(load);
      }
    }
    run();
    const Extent rounds = plan_.CeilDiv(LengthOf(sweep), tiling_.round_length());
    for (const TermId load : fresh) {
      stash_[load] = b.Shared(terms_[load].dtype,
                              rounds.constant() * tiling_.round_length() / tiling_.cluster);
      each_place(load, [&](Scope& scope, Value offset, const ir::Access& access) {
        b.Store(stash_[load], offset, Splat(scope(load), tiling_.lanes), access);
      });
    }
  }

  static void Preload(Scope& row, Batch& batch, const Sweep& sweep) {
    if (sweep.length == 0) return;
    const std::vector<TermId> roots = RootsOf(sweep.stages);
    row.Preload(roots);
    for (Scope& scope : batch) scope.Preload(roots);
    row.Hoist(roots);
  }

  SweepState::Hooks HooksFor(const Sweep& sweep, bool is_in_loop, const size_t& position) {
    const auto scan = [this, is_in_loop](const Stage& stage, const Accumulator& state,
                                         const Tuple& values) {
      const Prefixes prefixes = team_->Scan(stage, values, is_in_loop, state.Get());
      state.Add(prefixes.total);
      return prefixes.each;
    };
    const auto fold_rows = [this, &sweep, &position](Scope& scope, size_t number,
                                                     const Tuple& values) {
      const Stage& stage = sweep.stages[number];
      // Columns past the end are never stored, so only rows past the end need masking.
      const Value exists = teams_ > 1 ? scope.Mask() : Value();
      column_totals_[&stage][position].Add(
          Select(exists, values, IdentityOf(scope, stage, tiling_.lanes)));
    };
    return {scan, fold_rows};
  }

  Terms& terms_;
  PlanBuilder& plan_;
  FusedKernel kernel_;
  const RowTiling tiling_;
  const std::vector<Chain> chains_;
  const int teams_;  // In a block.
  const bool folds_rows_;
  const Extent tasks_;
  std::vector<TermId> stashed_;

  std::optional<Team> team_;
  Value rank_;
  Value row_;
  Value part_;
  Value turn_;  // The part's place in the order of blocks.
  Value shift_;
  std::map<TermId, ir::MemoryId> stash_;
  std::map<const Stage*, std::vector<Accumulator>> column_totals_;  // For each vector of the batch.
};

}  // namespace

Job CudaRows(Launcher& launcher, FusedKernel kernel, const RowTiling& tiling,
             std::vector<Chain> chains) {
  const std::string name =
      Format("{} sweep(s) along {}rows, {} x {} threads, {} x {} elements each",
             kernel.sweeps.size(), kernel.layout.is_split ? "parts of " : "", tiling.cluster,
             tiling.team, tiling.batch, tiling.lanes);
  const auto schedule =
      std::make_shared<RowSchedule>(launcher, std::move(kernel), tiling, std::move(chains));
  return {.name = name,
          .tasks = schedule->Blocks(),
          .block = {tiling.block_threads, tiling.blocks_per_multiprocessor, tiling.cluster},
          .emit = std::bind_front(&RowSchedule::Emit, schedule)};
}

}  // namespace kiln
