#include <bit>
#include <deque>
#include <memory>
#include <utility>

#include "kiln/base/format.h"
#include "kiln/codegen/schedule/accesses.h"
#include "kiln/codegen/schedule/cuda/schedules.h"
#include "kiln/codegen/schedule/cuda/team.h"

namespace kiln {
namespace {

using ir::Value;

class ColumnSchedule {
 public:
  ColumnSchedule(Launcher& launcher, FusedKernel kernel, const ColumnTiling& tiling)
      : terms_(launcher.terms),
        plan_(launcher.plan),
        kernel_(std::move(kernel)),
        tiling_(tiling),
        rows_(kernel_.rows()),
        tiles_(plan_.CeilDiv(rows_, tiling.width * tiling.lanes)) {
    VectorizeRows(terms_, plan_, kernel_, rows_, tiling.lanes);
  }

  Extent Blocks() const { return tiles_ * kernel_.layout.parts; }

  void Emit(KernelBuilder& b, Value block, Value /*last*/) {
    Scope rows(b, terms_, tiling_.lanes);
    const Value tiles = b.Int(tiles_, kI32);
    const Value part = kernel_.layout.is_split ? block / tiles : b.Int(0, kI32);
    const DType dtype = rows.CounterType(rows_);
    const Value chunk = Convert(block - part * tiles, dtype) * tiling_.width +
                        Convert(b.Thread() & (tiling_.width - 1), dtype);
    const bool is_ragged = rows_.KnownFactor() % (tiling_.width * tiling_.lanes) != 0;
    rows.Bind(kPartSlot, part);
    rows.BindChunk(chunk, 0, is_ragged ? std::optional(rows_) : std::nullopt);
    const Value depth = tiling_.depth == 1
                            ? b.Int(0, kI32)
                            : b.Thread() >> std::countr_zero<unsigned>(tiling_.width);
    Team team = Team::OfEvery(b, tiling_.width, tiling_.width * tiling_.depth);

    std::vector<PendingStore> stores;
    for (const Sweep& sweep : kernel_.sweeps) {
      const Extent length = kernel_.layout.is_split ? kernel_.layout.part_length : sweep.length;
      SweepState state(rows, sweep, plan_.CeilDiv(length, tiling_.depth), {});
      if (tiling_.depth == 1 && !kernel_.layout.is_split && CanUnroll(terms_, sweep)) {
        rows.Write(StepThroughAll(terms_, rows, sweep, state));
      } else {
        EmitRounds(rows, sweep, state, part, depth);
      }
      std::vector<SweepState::Total> totals = state.Totals();
      team.Fold(totals, /*is_in_loop=*/false);
      Publish(rows, totals, stores);
    }
    b.If(Eq(depth, 0), [&] {
      Scope leader = rows.Nested();
      FinishRow(leader, kernel_, std::move(stores));
    });
  }

 private:
  void EmitRounds(const Scope& rows, const Sweep& sweep, SweepState& state, Value part,
                  Value depth) const {
    KernelBuilder& b = rows.builder();
    const Layout& layout = kernel_.layout;
    const DType dtype = rows.CounterType(sweep.length);
    const int round_length = tiling_.depth * tiling_.batch;
    const Extent length = layout.is_split ? layout.part_length : sweep.length;
    const bool has_ragged_part = layout.is_split && !DivideExactly(sweep.length, length);
    const bool is_ragged = has_ragged_part || length.KnownFactor() % round_length != 0;
    const Value begin = Convert(part, dtype) * b.Int(length, dtype);
    Value count = b.Int(length, dtype);
    if (has_ragged_part) count = Min(count, b.Int(sweep.length, dtype) - begin);
    const std::vector<TermId> roots = RootsOf(sweep.stages);

    b.If(count > 0, [&] {
      Scope outer = rows.Nested();
      outer.Hoist(roots);
      b.For(b.Int(0, dtype), count, round_length, [&](Value round) {
        const Value step = round + Convert(depth, dtype);
        const Value column = begin + (sweep.reverse ? count - 1 - step : step);
        std::deque<Scope> batch;
        std::vector<Value> exists;
        for (int i = 0; i < tiling_.batch; ++i) {
          Scope& scope = batch.emplace_back(outer.Nested());
          scope.Bind(kColumnSlot, column, (sweep.reverse ? -i : i) * tiling_.depth);
          exists.push_back(is_ragged ? count - step > i * tiling_.depth : Value());
          scope.Restrict(exists.back());
          scope.Preload(roots);
        }
        for (int i = 0; i < tiling_.batch; ++i)
          batch[i].Write(state.Step(batch[i], sweep.stages, exists[i]));
        state.FlushNowAndThen(round / round_length, tiling_.batch);
      });
    });
  }

  Terms& terms_;
  PlanBuilder& plan_;
  FusedKernel kernel_;
  const ColumnTiling tiling_;
  const Extent rows_;
  const Extent tiles_;
};

}  // namespace

Job CudaColumns(Launcher& launcher, FusedKernel kernel, const ColumnTiling& tiling) {
  const std::string name =
      Format("{} sweep(s) across {}rows, {} x {} threads, {} x {} elements each",
             kernel.sweeps.size(), kernel.layout.is_split ? "parts of " : "", tiling.depth,
             tiling.width, tiling.batch, tiling.lanes);
  const auto schedule = std::make_shared<ColumnSchedule>(launcher, std::move(kernel), tiling);
  return {.name = name,
          .tasks = schedule->Blocks(),
          .block = {tiling.width * tiling.depth},
          .emit = std::bind_front(&ColumnSchedule::Emit, schedule)};
}

}  // namespace kiln
