// A task takes its block through the steps a span at a time. It stages the span's operands, runs
// each tile through the span, and then drains the folds' totals into the outputs. With reversed
// carries the spans run from the last, after a kernel that leaves checkpoints of the others.

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "kiln/base/format.h"
#include "kiln/codegen/generate/launcher.h"
#include "kiln/codegen/generate/monoid.h"
#include "kiln/codegen/steps/tile_steps.h"

namespace kiln::steps {
namespace {

using ir::Value;
using Later = Crew::Later;

// Whether most of the accesses have neighbouring steps side by side in memory.
bool LiesAlongTime(const Terms& terms, std::span<const TermId> roots, std::vector<Index> offsets) {
  for (const TermId load : terms.Find(roots, TermKind::kLoad)) offsets.push_back(terms[load].index);
  int votes = 0;
  for (const Index& offset : offsets) {
    const Extent stride = StrideAlong(terms, offset, kTime).value_or(0);
    if (stride != 0) votes += stride == 1 || stride == -1 ? 1 : -1;
  }
  return votes > 0;
}

class LoopKernel {
 public:
  LoopKernel(KernelBuilder& b, Terms& terms, const StepWork& work, const Tiling& tiling, int span,
             const Checkpoints& checkpoints, Value task)
      : b_(b),
        terms_(terms),
        work_(work),
        loop_(work.loop),
        tiling_(tiling),
        span_(span),
        crew_((b.target().is_cuda() ? CudaCrew : HostCrew)(b, terms, loop_, tiling, span)),
        view_(b, terms, loop_.shape, tiling, task),
        tiles_(b, terms, work, tiling, *crew_, view_, staged_, checkpoints, task) {
    for (const StepWork::Operand& operand : work.staged) {
      const int side = std::countr_zero(operand.sides);
      staged_.push_back(
          crew_->Common(terms[operand.term].dtype, int64_t{span} * StrideOfSteps(tiling, side)));
      operands_[side].push_back(operand.term);
    }
    for (const Loop::Output& output : loop_.outputs) {
      if ((output.folded & kBothSides) == 0) continue;
      drains_[OtherSide(std::countr_zero(output.folded & kBothSides))].push_back({&output});
    }
  }

  void Write() {
    ForTiles([&](const Tile& tile) { tiles_.Start(tile); });
    for (const int side : kSides) StartSums(side);
    const Value rounds = b_.Int(b_.plan().CeilDiv(loop_.shape[kTime], span_), view_.time_type());
    // Each round stages the next one's operands, so there is one before the first.
    b_.For(-1, rounds, 1, [&](Value round) {
      const Span now = SpanAt(round, rounds, round >= 0);
      const Span next = SpanAt(round + 1, rounds, round + 1 < rounds);
      const std::array stage = {Stage(kRows, next), Stage(kColumns, next)};
      const std::array drain = {Drain(kRows, now), Drain(kColumns, now)};
      b_.If(round >= 0, [&] {
        ForTiles([&](const Tile& tile) {
          loop_.IsTwoWay() ? tiles_.RunBackwards(tile, now.first, now.count)
                           : tiles_.RunForwards(tile, now.first, now.count);
        });
        crew_->Barrier();
        for (const Later& finish : drain) finish();
      });
      for (const Later& finish : stage) finish();
      crew_->Barrier();
    });
    ForTiles([&](const Tile& tile) { tiles_.Finish(tile); });
    for (const int side : kSides) FinishSums(side, SpanAt(rounds * 0, {}, {}));
  }

 private:
  struct Span {
    Value first;
    Value count;   // Of its steps, if it exists.
    Value exists;  // May be absent.
  };

  struct Drained {
    const Loop::Output* output;
    ir::MemoryId sums;  // If it has a monoid.
  };

  // Without `rounds` it counts from the first step, whichever way the loop runs.
  Span SpanAt(Value round, Value rounds, Value exists) const {
    const Extent& steps = loop_.shape[kTime];
    const Value first = (rounds && loop_.IsTwoWay() ? rounds - 1 - round : round) * span_;
    const bool is_whole = rounds && steps.KnownFactor() % span_ == 0;
    return {first,
            is_whole ? b_.Int(span_, kI32)
                     : Convert(Min(b_.Int(steps, first.dtype()) - first, span_), kI32),
            exists};
  }

  void ForTiles(const std::function<void(const Tile&)>& body) {
    crew_->ForTiles(view_.positions(), body);
  }

  Patch Within(Patch patch, const Span& span) const {
    patch.steps = span.exists ? ir::Select(span.exists, span.count, 0) : span.count;
    patch.positions = view_.positions()[patch.side];
    return patch;
  }

  Later Stage(int side, const Span& span) {
    if (operands_[side].empty()) return [] {};
    const Patch patch =
        Within(crew_->PatchAlong(side, LiesAlongTime(terms_, operands_[side], {})), span);
    return crew_->ForSpots(patch, [this, patch, span](const Spot& spot) -> Later {
      const auto scope = std::make_shared<LoopScope>(view_.At(patch, spot, span.first));
      scope->Preload(operands_[patch.side]);
      return [this, patch, spot, scope] {
        const Value offset = spot.Offset(patch, StrideOfSteps(tiling_, patch.side));
        const int run = b_.target().is_cuda() && offset.lanes() == 1 ? patch.lanes : 0;
        for (size_t i = 0; i < staged_.size(); ++i) {
          if (work_.staged[i].sides != AxisBit(patch.side)) continue;
          const Value value = Splat((*scope)(work_.staged[i].term), patch.lanes);
          const int alignment = std::min(run * SizeOf(value.dtype()), kWidestGpuAccess);
          b_.Store(staged_[i], offset, value, {.mask = spot.active, .alignment = alignment});
        }
      };
    });
  }

  std::vector<TermId> DrainedValues(int side) const {
    std::vector<TermId> values;
    for (const Drained& each : drains_[side]) values.push_back(each.output->value);
    return values;
  }

  Patch DrainPatch(int side) const {
    std::vector<Index> offsets;
    for (const Drained& each : drains_[side]) offsets.push_back(each.output->store.offset);
    return crew_->PatchAlong(side, LiesAlongTime(terms_, DrainedValues(side), std::move(offsets)));
  }

  Later Drain(int side, const Span& span) {
    if (drains_[side].empty()) return [] {};
    const Patch patch = Within(DrainPatch(side), span);
    return crew_->ForSpots(patch, [this, patch, span](const Spot& spot) -> Later {
      const auto scope = std::make_shared<LoopScope>(view_.At(patch, spot, span.first));
      scope->Preload(DrainedValues(patch.side));
      return [this, patch, spot, scope] { DrainSpot(patch, spot, *scope); };
    });
  }

  void DrainSpot(const Patch& patch, const Spot& spot, LoopScope& at) {
    for (const Loop::Fold& fold : loop_.folds) {
      if (fold.is_shared || fold.side == patch.side) continue;
      at.scope.DefineResult(fold.name, crew_->Collect(fold, patch, spot));
    }
    for (const auto& [output, sums] : drains_[patch.side]) {
      const Value value = at(output->value);
      if (!output->monoid) {
        at.Write(output->store, value);
        continue;
      }
      const Tuple sum = {b_.Load(sums, spot.turn * patch.lanes, patch.lanes)};
      const Tuple grown = Combine(*output->monoid, sum, {Splat(value, patch.lanes)});
      b_.Store(sums, spot.turn * patch.lanes, Select(at.scope.Mask(), grown, sum)[0]);
    }
  }

  void StartSums(int side) {
    for (auto& [output, sums] : drains_[side]) {
      if (!output->monoid) continue;
      const Patch patch = DrainPatch(side);
      const int spots = crew_->SpotsPerThread(patch);
      const ir::Type type{terms_[output->value].dtype, patch.lanes};
      sums = crew_->Own(type.dtype, int64_t{spots} * patch.lanes);
      const Value identity = FoldIdentity(b_, static_cast<FoldKind>(*output->monoid), type);
      const auto clear = [&, memory = sums](Value turn) {
        b_.Store(memory, turn * patch.lanes, identity);
      };
      b_.For(0, spots, 1, clear, b_.target().is_cuda() ? spots : 1);
    }
  }

  void FinishSums(int side, const Span& span) {
    for (const Drained& each : drains_[side]) {
      if (!each.output->monoid) continue;
      const Patch patch = Within(DrainPatch(side), span);
      crew_->ForSpots(patch, [&](const Spot& spot) -> Later {
        view_.At(patch, spot, span.first)
            .Write(each.output->store, b_.Load(each.sums, spot.turn * patch.lanes, patch.lanes));
        return [] {};
      })();
    }
  }

  KernelBuilder& b_;
  Terms& terms_;
  const StepWork& work_;
  const Loop& loop_;
  const Tiling& tiling_;
  const int span_;
  const std::unique_ptr<Crew> crew_;
  BlockView view_;
  std::vector<ir::MemoryId> staged_;
  TileSteps tiles_;
  BySide<std::vector<TermId>> operands_;
  BySide<std::vector<Drained>> drains_;  // By the side that they keep.
};

void Launch(Launcher& launcher, const Loop& loop, const Tiling& tiling, int span,
            const Checkpoints& checkpoints, const std::string& name, ValueId origin) {
  PlanBuilder& plan = launcher.plan;
  const StepWork work(launcher.terms, loop);
  KernelBuilder b(plan);
  const auto write = [&](Value task) {
    LoopKernel(b, launcher.terms, work, tiling, span, checkpoints, task).Write();
  };
  PlanBuilder::Launch launch{
      .schedule = Format("{} tile={}x{} block={}x{} span={}", name, tiling.tile.rows,
                         tiling.tile.columns, tiling.block(kRows), tiling.block(kColumns), span),
      .tasks = checkpoints.tasks,
      .nodes = {origin}};
  if (plan.target().is_cuda()) {
    write(b.Block());
    launch.block.threads = tiling.warps.rows * tiling.warps.columns * kWarpSize;
  } else {
    b.For(b.FirstTask(), b.LastTask(), 1, write);
    // As for a sweep, only small amounts matter.
    launch.work = plan.Min(ElementCount(loop.shape), int64_t{1} << 40) *
                  (1 + launcher.terms.Cost(work.loop.StepRoots()) / 2);
  }
  plan.AddLaunch(b, launch);
}

}  // namespace

void LoopAlgorithm::Schedule(Launcher& launcher, const FusedKernel& kernel) const {
  launcher.Flush();
  const Terms& terms = launcher.terms;
  PlanBuilder& plan = launcher.plan;
  const ValueId origin = kernel.custom->origin;
  Loop main = loop;
  for (size_t i = 0; i < main.outputs.size(); ++i) main.outputs[i].store = kernel.custom->totals[i];
  std::erase_if(main.outputs, [](const Loop::Output& output) { return !output.store.needed; });
  main = main.Pruned(terms);
  Checkpoints checkpoints{.tasks = TaskCount(plan, loop.shape, tiling)};
  if (!main.IsTwoWay()) {
    return Launch(launcher, main, tiling, tiling.span, checkpoints, "steps", origin);
  }

  // Only the first kernel sees the forward carries' last states.
  Loop first = main;
  const auto is_first = [&](const Loop::Output& output) {
    const auto carry = std::ranges::find(loop.carries, terms[output.value].id, &Loop::Carry::name);
    return output.folded == AxisBit(kTime) && !carry->is_reversed;
  };
  std::erase_if(first.outputs, std::not_fn(is_first));
  std::erase_if(main.outputs, is_first);
  main = main.Pruned(terms);
  const Extent size = plan.CeilDiv(loop.shape[kTime], tiling.interval) * checkpoints.tasks *
                      tiling.block(kRows) * tiling.block(kColumns);
  std::vector<BufferId> saved;
  for (const Loop::Carry& carry : main.carries) {
    if (carry.is_reversed) continue;
    saved.push_back(carry.name);
    checkpoints.buffers[carry.name] = plan.AddTemporary(terms[carry.next].dtype, size);
  }
  first = first.Pruned(terms, saved);
  if (!first.carries.empty()) {
    Launch(launcher, first, tiling, tiling.checkpoint_span, checkpoints, "checkpoints", origin);
  }
  Launch(launcher, main, tiling, tiling.span, checkpoints, "steps_back", origin);
}

}  // namespace kiln::steps
