#include <algorithm>
#include <bit>
#include <deque>
#include <map>
#include <memory>
#include <utility>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/cuda/generators.h"
#include "kiln/codegen/generate/cuda/team.h"

namespace kiln {
namespace {

using ir::Value;

// Each takes a predicate register, so more than these cannot be in flight together.
constexpr int kMostMaskedLoads = 8;

class ColumnGenerator {
 public:
  ColumnGenerator(Launcher& launcher, FusedKernel kernel, const ColumnSweep& schedule)
      : terms_(launcher.terms),
        plan_(launcher.plan),
        kernel_(std::move(kernel)),
        schedule_(schedule),
        is_ordered_(std::ranges::any_of(kernel_.Stages(), &Stage::IsOrdered)),
        rows_(kernel_.rows()),
        tiles_(plan_.CeilDiv(rows_, schedule.width * schedule.lanes)) {
    VectorizeRows(terms_, plan_, kernel_, rows_, schedule.lanes);
  }

  Extent Blocks() const { return tiles_ * kernel_.parts.count; }

  void Emit(KernelBuilder& b, Value block, Value /*last*/) {
    Scope rows(b, terms_, schedule_.lanes);
    const Value tiles = b.Int(tiles_, kI32);
    const Value part = kernel_.is_split() ? b.Divide(block, tiles_) : b.Int(0, kI32);
    const DType dtype = rows.CounterType(rows_);
    const Value chunk = Convert(block - part * tiles, dtype) * schedule_.width +
                        Convert(b.Thread() & (schedule_.width - 1), dtype);
    const bool is_ragged = rows_.KnownFactor() % (schedule_.width * schedule_.lanes) != 0;
    rows.Bind(kPartSlot, part);
    rows.BindChunk(chunk, 0, is_ragged ? std::optional(rows_) : std::nullopt);
    const Value depth = schedule_.depth == 1
                            ? b.Int(0, kI32)
                            : b.Thread() >> std::countr_zero<unsigned>(schedule_.width);
    team_.emplace(Team::OfEvery(b, schedule_.width, schedule_.width * schedule_.depth));

    std::vector<PendingStore> stores;
    std::map<std::pair<Extent, bool>, Round> resident;
    for (const Sweep& sweep : kernel_.sweeps) {
      const bool is_whole = !kernel_.is_split();
      const Extent length = is_whole ? sweep.length : kernel_.parts.length;
      SweepState state(rows, sweep, plan_.CeilDiv(length, schedule_.depth), {});
      if (schedule_.unroll != 0) {
        rows.Write(StepThroughAll(terms_, rows, sweep, state));
      } else if (is_whole && IsResident(length)) {
        const auto [entry, is_new] = resident.try_emplace({length, sweep.reverse});
        if (is_new)
          entry->second =
              NewRound(rows, sweep, depth, b.Int(0, kI32), b.Int(0, kI32), b.Int(length, kI32),
                       length.AsConstant().value_or(0), schedule_.batch);
        RunRound(rows, entry->second, sweep, state);
      } else {
        EmitRounds(rows, sweep, state, part, depth);
      }
      std::vector<SweepState::Total> totals = state.Totals();
      team_->Fold(totals, /*is_in_loop=*/false);
      Publish(rows, totals, stores);
    }
    b.If(Eq(depth, 0), [&] {
      Scope leader = rows.Nested();
      FinishRow(leader, kernel_, std::move(stores));
    });
  }

 private:
  // The columns that a thread loads together.
  struct Round {
    std::deque<Scope> columns;
    std::vector<Value> exists;
  };

  bool IsResident(const Extent& length) const {
    if (!length.IsConstant()) return schedule_.holds != 0;
    return length != 0 && length.constant() <= int64_t{schedule_.depth} * schedule_.batch;
  }

  // Takes steps from `first` on, of the `count` columns at `begin`. The first `sure` of them exist.
  Round NewRound(const Scope& rows, const Sweep& sweep, Value depth, Value first, Value begin,
                 Value count, int64_t sure, int batch) const {
    // A scan needs each thread's columns to be consecutive.
    const int spacing = is_ordered_ ? 1 : schedule_.depth;
    const int pitch = is_ordered_ ? batch : 1;
    const Value step = first + Convert(depth, first.dtype()) * pitch;
    const Value column = begin + (sweep.reverse ? count - 1 - step : step);
    Round round;
    for (int i = 0; i < batch; ++i) {
      Scope& scope = round.columns.emplace_back(rows.Nested());
      scope.Bind(kColumnSlot, column, (sweep.reverse ? -i : i) * spacing);
      const bool is_sure = (schedule_.depth - 1) * pitch + i * spacing < sure;
      round.exists.push_back(is_sure ? Value() : count - step > i * spacing);
      scope.Restrict(round.exists.back());
    }
    return round;
  }

  void RunRound(Scope& rows, Round& round, const Sweep& sweep, SweepState& state) {
    const std::vector<TermId> roots = RootsOf(sweep.stages);
    rows.Preload(roots);
    for (Scope& scope : round.columns) scope.Preload(roots);
    rows.Hoist(roots);
    if (schedule_.depth > 1) {
      state.StartFromShare(round.columns, round.exists,
                           std::bind_front(&Team::ScanMembers, &*team_));
    }
    for (size_t i = 0; i < round.columns.size(); ++i) {
      round.columns[i].Write(state.Step(round.columns[i], sweep.stages, round.exists[i]));
    }
  }

  void EmitRounds(const Scope& rows, const Sweep& sweep, SweepState& state, Value part,
                  Value depth) {
    KernelBuilder& b = rows.builder();
    const DType dtype = rows.CounterType(sweep.length);
    const int round_length = schedule_.depth * schedule_.batch;
    const Extent length = kernel_.is_split() ? kernel_.parts.length : sweep.length;
    const bool has_ragged_part = kernel_.HasRaggedPart(sweep);
    const bool is_ragged = has_ragged_part || length.KnownFactor() % round_length != 0;
    const Value begin = Convert(part, dtype) * b.Int(length, dtype);
    Value count = b.Int(length, dtype);
    if (has_ragged_part) count = Min(count, b.Int(sweep.length, dtype) - begin);

    b.If(count > 0, [&] {
      Scope outer = rows.Nested();
      outer.Hoist(RootsOf(sweep.stages));
      const auto run = [&](Value from, Value to, int batch, bool is_whole) {
        const int step = schedule_.depth * batch;
        b.For(from, to, step, [&](Value first) {
          Round round =
              NewRound(outer, sweep, depth, first, begin, count, is_whole ? step : 0, batch);
          RunRound(outer, round, sweep, state);
          state.EndRound(first / step, batch);
        });
      };
      if (!is_ragged || schedule_.batch <= kMostMaskedLoads) {
        return run(b.Int(0, dtype), count, schedule_.batch, !is_ragged);
      }

      const Value whole = count / round_length * round_length;
      run(b.Int(0, dtype), whole, schedule_.batch, /*is_whole=*/true);
      run(whole, count, kMostMaskedLoads, /*is_whole=*/false);
    });
  }

  Terms& terms_;
  PlanBuilder& plan_;
  FusedKernel kernel_;
  const ColumnSweep schedule_;
  const bool is_ordered_;
  const Extent rows_;
  const Extent tiles_;
  std::optional<Team> team_;
};

}  // namespace

Job Generate(Launcher& launcher, FusedKernel kernel, const ColumnSweep& schedule) {
  const auto generator = std::make_shared<ColumnGenerator>(launcher, std::move(kernel), schedule);
  return {.tasks = generator->Blocks(),
          .block = {schedule.width * schedule.depth},
          .emit = std::bind_front(&ColumnGenerator::Emit, generator)};
}

}  // namespace kiln
