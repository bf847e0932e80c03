#include <algorithm>
#include <bit>
#include <deque>
#include <map>
#include <memory>
#include <utility>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/cuda/generators.h"
#include "kiln/codegen/generate/cuda/look_back.h"
#include "kiln/codegen/generate/cuda/slabs.h"
#include "kiln/codegen/generate/cuda/team.h"
#include "kiln/codegen/generate/split.h"

namespace kiln {
namespace {

using ir::Value;
using Batch = std::deque<Scope>;

// Turns a total of the first sweep into the state that a part's scan starts from.
struct Chain {
  LookBack look_back;
  std::vector<TermId> initial;  // Before the first part; the identity if empty.
};

class RowGenerator {
 public:
  RowGenerator(Launcher& launcher, FusedKernel kernel, const RowSweep& schedule)
      : terms_(launcher.terms),
        plan_(launcher.plan),
        kernel_(std::move(kernel)),
        schedule_(schedule),
        teams_(schedule.block / schedule.team),
        folds_rows_(HasFoldOfRows(kernel_)),
        repeats_(folds_rows_ || schedule.slab != 0),
        tasks_(kernel_.rows() * kernel_.parts.count) {
    if (kernel_.is_split() && !kernel_.parts.are_shared &&
        std::ranges::any_of(kernel_.Stages(), &Stage::IsOrdered)) {
      launcher.Flush();
      ChainParts();
    }
    if (schedule.slab != 0) slabs_.emplace(terms_, plan_, kernel_, schedule.slab, schedule.block);
    if (const auto lead =
            schedule.shift != 0 ? LeadingAccess(terms_, plan_, kernel_) : std::nullopt) {
      shift_index_ = ShiftToAlign(terms_, kernel_, lead->offset, schedule.lanes).value_or(0);
    }
    VectorizeColumns(terms_, plan_, kernel_, schedule.lanes, shift_index_);
    if (schedule.stash != 0) stashed_ = RepeatedLoads(terms_, plan_, kernel_);
  }

  Extent Blocks() const {
    if (folds_rows_) return plan_.FloorDiv(kernel_.parts.count, PartsInBlock()) * schedule_.cluster;
    return slabs_ ? slabs_->groups() : plan_.CeilDiv(tasks_, teams_) * schedule_.cluster;
  }
  bool is_chained() const { return !chains_.empty(); }

  void Emit(KernelBuilder& b, Value block, Value /*last*/) {
    Scope top(b, terms_, schedule_.lanes);
    team_.emplace(Team::OfNeighbours(b, schedule_.team, schedule_.block, schedule_.cluster));
    rank_ = teams_ == 1 ? b.Thread() : Remainder(b.Thread(), schedule_.team);
    rank_ = rank_ + Remainder(block, schedule_.cluster) * schedule_.team;
    own_ = teams_ == 1 ? b.Constant(kI32, int64_t{0}) : Quotient(b.Thread(), schedule_.team);
    const Value cluster = Quotient(block, schedule_.cluster);
    if (folds_rows_) return EmitRunOfRows(top, cluster);
    if (slabs_) return EmitSlabs(top, cluster);

    const DType dtype = top.CounterType(tasks_);
    const Value task = Convert(cluster, dtype) * teams_ + Convert(own_, dtype);
    if (tasks_.KnownFactor() % teams_ != 0) top.Restrict(task < b.Int(tasks_, dtype));
    const Value parts = b.Int(kernel_.parts.count, dtype);
    row_ = kernel_.rows() == 1 ? b.Int(0, dtype) : b.Divide(task, kernel_.parts.count);
    turn_ = task - row_ * parts;
    part_ = !chains_.empty() && kernel_.sweeps[0].reverse ? parts - 1 - turn_ : turn_;
    top.Bind(kPartSlot, part_);
    top.Bind(kRowSlot, row_);
    EmitRow(top);
  }

 private:
  static Value Quotient(Value a, int b) { return Convert(Convert(a, kU32) / b, kI32); }
  static Value Remainder(Value a, int b) { return Convert(Convert(a, kU32) % b, kI32); }

  // Puts a sweep first that finds each scan's total. Those of the parts before then take its place.
  void ChainParts() {
    Sweep totals{kernel_.sweeps[0].length, kernel_.sweeps[0].reverse};
    for (Stage& scan : kernel_.sweeps[0].stages) {
      if (!scan.IsOrdered()) continue;
      Stage& total = totals.stages.emplace_back(TotalOf(scan));
      std::vector<TermId> initial = std::exchange(scan.initial, {});
      std::vector<DType> dtypes;
      for (Store& store : total.totals) {
        const DType dtype = dtypes.emplace_back(plan_.ElementType(store.buffer));
        store = {.buffer = plan_.AddTemporary(dtype, 1), .needed = false};
        scan.initial.push_back(terms_.Result(store.buffer, dtype, 0));
      }
      chains_.push_back({LookBack(plan_, scan.monoid, dtypes, kernel_.rows(), kernel_.parts.count),
                         std::move(initial)});
    }
    kernel_.sweeps.insert(kernel_.sweeps.begin(), std::move(totals));
  }

  // The block's teams take a row each from `first` on, and then every `step`-th.
  void EmitRows(const Scope& outer, Value first, Value end, Value step) {
    outer.builder().For(first, end, step, [&](Value first_row) {
      const Value position = first_row + Convert(own_, first_row.dtype());
      Scope row = outer.Nested();
      row.Bind(kRowSlot, position);
      if (teams_ > 1) row.Restrict(position < end);
      EmitRow(row);
    });
  }

  void EmitSlabs(const Scope& top, Value group) {
    KernelBuilder& b = top.builder();
    Scope scope = top.Nested();
    scope.Bind(kSlabSlot, group);
    const Value left = b.Int(kernel_.rows()) - Convert(group, kI64) * slabs_->rows();
    slabs_->CopyIn(b, group);
    EmitRows(scope, b.Int(0, kI32), Convert(Min(left, slabs_->rows()), kI32), b.Int(teams_, kI32));
    slabs_->CopyOut(b, group);
  }

  int PartsInBlock() const { return schedule_.block / std::max(schedule_.team, kWarpSize); }

  // A block stays for many rows, and its threads keep the totals of their columns in registers.
  void EmitRunOfRows(Scope& top, Value cluster) {
    KernelBuilder& b = top.builder();
    for (const Stage* stage : kernel_.Stages()) {
      for (int i = 0; FoldsRows(*stage) && i < schedule_.batch; ++i) {
        column_totals_[stage].emplace_back(stage->monoid, IdentityOf(top, *stage, schedule_.lanes),
                                           false);
      }
    }
    const DType dtype = top.CounterType(kernel_.rows());
    const Value first = Convert(cluster, dtype);
    const Value clusters = b.Int(plan_.FloorDiv(kernel_.parts.count, PartsInBlock()), dtype);
    if (slabs_) {
      b.For(first, b.Int(slabs_->groups(), dtype), clusters,
            [&](Value group) { EmitSlabs(top, group); });
    } else {
      EmitRows(top, first * teams_, b.Int(kernel_.rows(), dtype), clusters * teams_);
    }
    team_->Leave();

    top.Bind(kPartSlot,
             cluster * PartsInBlock() + Quotient(b.Thread(), std::max(schedule_.team, kWarpSize)));
    if (schedule_.team < kWarpSize) top.Restrict(b.LaneOfWarp() < schedule_.team);
    for (const Sweep& sweep : kernel_.sweeps) {
      Batch batch = NewBatch(top, sweep, {});
      for (const Stage& stage : sweep.stages) {
        for (size_t i = 0; FoldsRows(stage) && i < batch.size(); ++i) {
          const Tuple totals =
              FoldInWarp(stage.monoid, column_totals_[&stage][i].Get(), schedule_.team, kWarpSize);
          std::vector<PendingStore> stores;
          Publish(batch[i], std::array{SweepState::Total{&stage, totals}}, stores);
          batch[i].Write(stores);
        }
      }
    }
  }

  // A part holds its values while it waits for those before it, so loads must be quick.
  void PrefetchLaterPart(const Scope& row) const {
    constexpr int kBytesAhead = 4 << 20;
    constexpr int kChunksInALine = 8;
    const int64_t chunks = kernel_.parts.length / schedule_.lanes;
    const std::vector<TermId> loads = RepeatedLoads(terms_, plan_, kernel_);
    for (int64_t first = 0; first < chunks; first += schedule_.team * kChunksInALine) {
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
    if (kernel_.is_split()) return kernel_.parts.length;
    return shift_index_ == 0 ? sweep.length : sweep.length + (schedule_.lanes - 1);
  }

  bool IsResident(const Sweep& sweep) const {
    const std::optional<int64_t> length = LengthOf(sweep).AsConstant();
    return length ? *length <= schedule_.round_length() : schedule_.holds != 0;
  }

  // The thread's vectors in one round; with no `round`, in the only one. A reverse sweep mirrors
  // them, so that ranks and rounds are in scan order.
  Batch NewBatch(const Scope& row, const Sweep& sweep, Value round) const {
    KernelBuilder& b = row.builder();
    const DType dtype = row.CounterType(sweep.length);
    const int members = schedule_.team * schedule_.cluster;
    const int64_t step = int64_t{members} * schedule_.lanes;
    const Extent length = LengthOf(sweep);
    const int count = round || !length.IsConstant()
                          ? schedule_.batch
                          : std::max<int64_t>(plan_.CeilDiv(length, step).constant(), 1);
    const Extent padded =
        round ? plan_.CeilDiv(length, schedule_.round_length()) * schedule_.round_length()
              : count * step;

    Value chunk = Convert(rank_, dtype);
    if (round) chunk = chunk + Convert(round, dtype) * (members * schedule_.batch);
    if (sweep.reverse) chunk = b.Int(plan_.FloorDiv(padded, schedule_.lanes) - 1, dtype) - chunk;
    const Value in_part = chunk;
    const bool is_split = kernel_.is_split();
    const Value part_chunks = b.Int(plan_.FloorDiv(length, schedule_.lanes), dtype);
    if (is_split) chunk = chunk + Convert(part_, dtype) * part_chunks;
    const bool has_ragged_part = kernel_.HasRaggedPart(sweep);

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
    if (shift_index_ != 0) shift_ = row(terms_.ValueOf(shift_index_));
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
      const Extent rounds = plan_.CeilDiv(LengthOf(sweep), schedule_.round_length());
      const bool is_in_loop = repeats_ || !IsResident(sweep);
      size_t position = 0;
      SweepState state(row, sweep, rounds * schedule_.batch, HooksFor(sweep, is_in_loop, position));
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
          state.EndRound(round, schedule_.batch);
        });
      }
      std::vector<SweepState::Total> totals = state.Totals();
      team_->Fold(totals, repeats_);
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
      b.If(Eq(turn_ + 1, b.Int(kernel_.parts.count, turn_.dtype())),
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
                                  std::min(16, schedule_.lanes * SizeOf(terms_[load].dtype))};
      const Value first = Convert(round, kI32) * (schedule_.batch * schedule_.team) + b.Thread();
      for (int i = 0; i < schedule_.batch; ++i) {
        visit(batch[i], first * schedule_.lanes + i * schedule_.team * schedule_.lanes, access);
      }
    };
    std::vector<TermId> fresh;
    for (const TermId load : terms_.Find(RootsOf(sweep.stages), TermKind::kLoad)) {
      if (stash_.contains(load)) {
        each_place(load, [&](Scope& scope, Value offset, const ir::Access& access) {
          scope.Define(load, b.Load(stash_.at(load), offset, schedule_.lanes, access));
        });
      } else if (std::ranges::count(stashed_, load) > 0) {
        fresh.push_back(load);
      }
    }
    run();
    const Extent rounds = plan_.CeilDiv(LengthOf(sweep), schedule_.round_length());
    for (const TermId load : fresh) {
      stash_[load] = b.Shared(terms_[load].dtype,
                              rounds.constant() * schedule_.round_length() / schedule_.cluster);
      each_place(load, [&](Scope& scope, Value offset, const ir::Access& access) {
        b.Store(stash_[load], offset, Splat(scope(load), schedule_.lanes), access);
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
          Select(exists, values, IdentityOf(scope, stage, schedule_.lanes)));
    };
    return {scan, fold_rows};
  }

  Terms& terms_;
  PlanBuilder& plan_;
  FusedKernel kernel_;
  const RowSweep schedule_;
  const int teams_;  // In a block.
  const bool folds_rows_;
  const bool repeats_;  // Whether a team takes one row after another.
  const Extent tasks_;
  std::vector<Chain> chains_;
  std::optional<SlabCopier> slabs_;
  Index shift_index_;  // How many lanes come before a row's first column.
  std::vector<TermId> stashed_;

  std::optional<Team> team_;
  Value rank_;
  Value own_;  // The team's number in its block.
  Value row_;
  Value part_;
  Value turn_;  // The part's place in the order of blocks.
  Value shift_;
  std::map<TermId, ir::MemoryId> stash_;
  std::map<const Stage*, std::vector<Accumulator>> column_totals_;  // For each vector of the batch.
};

}  // namespace

Job Generate(Launcher& launcher, FusedKernel kernel, const RowSweep& schedule) {
  const auto generator = std::make_shared<RowGenerator>(launcher, std::move(kernel), schedule);
  return {.tasks = generator->Blocks(),
          .block = {schedule.block, schedule.residents, schedule.cluster},
          .emit = std::bind_front(&RowGenerator::Emit, generator),
          .runs_alone = generator->is_chained()};
}

}  // namespace kiln
