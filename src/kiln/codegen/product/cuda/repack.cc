#include "kiln/codegen/product/cuda/repack.h"

#include <algorithm>
#include <array>

#include "kiln/codegen/product/cuda/run.h"

namespace kiln::cuda {
namespace {

// Later chips have no wgmma.
constexpr int kHopper = 90;
constexpr int kThreads = 256;

// Each thread writes one chunk, and neighbouring threads read neighbouring memory.
TermId Repack(Launcher& launcher, const Factor& factor, const Extent& batch,
              const Extent& enabled) {
  Terms& terms = launcher.terms;
  PlanBuilder& plan = launcher.plan;
  const auto& [row_slot, rows] = factor.rows();
  const auto& [column_slot, columns] = factor.columns();
  const int lanes = kChunkBytes / SizeOf(factor.dtype);
  const int alignment = Typical(columns) > 256 ? kPanelBytes / SizeOf(factor.dtype) : lanes;
  const Extent pitch = plan.CeilDiv(columns, alignment) * alignment;
  const Extent matrices = (terms.AxesOf(factor.value) & AxisBit(kBatchSlot)) != 0 ? batch : 1;
  const bool turns = RunsAlongOuter(terms, factor) != factor.is_transposed;
  // An ordinary kernel transposes through shared memory, but leaves no gaps between rows.
  if (turns && enabled == 1 && columns.KnownFactor() % lanes == 0) {
    const std::array axes{SlotExtent{kBatchSlot, batch}, factor.rows(), factor.columns()};
    return StoreOperand(launcher, factor.value, axes);
  }
  const BufferId buffer = plan.AddTemporary(factor.dtype, matrices * rows * pitch * enabled);
  const Index line = terms.Axis(kBatchSlot, matrices) * rows + terms.Axis(row_slot, rows);
  const Extent chunks = plan.CeilDiv(columns, lanes);
  const Extent count = matrices * rows * chunks;
  const Run run(terms, plan, factor.value, factor.columns(), lanes);

  KernelBuilder b(plan);
  Scope scope(b, terms, 1);
  const DType dtype = scope.CounterType(count);
  Value position = Convert(b.Block(), dtype) * kThreads + Convert(b.Thread(), dtype);
  b.If(position < b.Int(count, dtype), [&] {
    std::array<SlotExtent, 2> axes{{{kChunkSlot, chunks}, factor.rows()}};
    if (turns) std::swap(axes[0], axes[1]);
    for (const auto& [slot, extent] : axes) {
      const Value length = Max(b.Int(extent, dtype), 1);
      scope.Bind(slot, position % length);
      position = position / length;
    }
    scope.Bind(kBatchSlot, position);
    const TermId offset = terms.ValueOf(line * pitch + terms.Axis(kChunkSlot, chunks) * lanes);
    b.Store(b.Bind(buffer), scope(offset), Bitcast(run.Words(scope, run.Load(scope)), factor.dtype),
            {.alignment = kChunkBytes});
  });
  plan.AddLaunch(b, {.schedule = "an operand of a product, in aligned rows",
                     .tasks = plan.CeilDiv(count, kThreads) * enabled,
                     .block = {kThreads}});
  return terms.Load(buffer, factor.dtype, line * pitch + terms.Axis(column_slot, columns));
}

}  // namespace

bool PrepareFactors(Launcher& launcher, std::span<const Use> uses, const Extent& batch,
                    const Extent& enabled) {
  // Beside scalar multiply-adds, a few instructions for each element loaded are not felt.
  constexpr int kCheapBesideScalars = 16;
  Terms& terms = launcher.terms;
  const auto is_ready = [&](const Use& use) {
    return AsStrided(terms, *use.factor) ||
           (use.may_gather && GatheredRow(terms, launcher.plan, *use.factor));
  };
  const bool has_engine =
      launcher.plan.target().level == kHopper && std::ranges::all_of(uses, [&](const Use& use) {
        return use.factor->is_narrow() && (use.is_reused || is_ready(use));
      });
  for (const Use& use : uses) {
    Factor& factor = *use.factor;
    const bool is_cheap = has_engine ? is_ready(use)
                                     : ChunkOffset(terms, launcher.plan, factor) ||
                                           (!factor.is_narrow() &&
                                            terms.Cost({&factor.value, 1}) <= kCheapBesideScalars);
    if (use.is_reused && !is_cheap) factor.value = Repack(launcher, factor, batch, enabled);
  }
  return has_engine && std::ranges::all_of(uses, is_ready);
}

}  // namespace kiln::cuda
