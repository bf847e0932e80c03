// Hopper's product. A block stays to take one task after another: its writer keeps a ring of tiles
// full, and its warp groups multiply them.

#include <array>
#include <deque>
#include <map>
#include <optional>

#include "kiln/codegen/product/cuda/product_kernels.h"
#include "kiln/codegen/product/cuda/product_tasks.h"
#include "kiln/codegen/product/cuda/row_gatherer.h"
#include "kiln/codegen/product/cuda/subtotal.h"

namespace kiln::cuda {
namespace {

constexpr int kGroupThreads = kGroupWarps * kWarpSize;

Roles RolesOf(const Terms& terms, const Multiplication& product, const Tiling& tiling) {
  const bool gathers = !AsStrided(terms, product.left) || !AsStrided(terms, product.right);
  return {tiling.warps(), /*writers=*/1, tiling.cluster, gathers,
          /*writer_registers=*/gathers ? 40 : 24};
}

class PipelinedProduct {
 public:
  PipelinedProduct(Launcher& launcher, const Multiplication& product, const Tiling& tiling)
      : terms_(launcher.terms),
        plan_(launcher.plan),
        product_(product),
        tiling_(tiling),
        tasks_(terms_, plan_, product, tiling),
        b_(plan_),
        depth_(kPanelBytes / SizeOf(product.left.dtype)),
        left_shape_(product.left.Shape(tiling.rows, depth_)),
        right_shape_(product.right.Shape(tiling.warp_columns, depth_)),
        staging_(tiling.stages * stage_bytes()),
        barriers_(staging_ + tiling.warps() * tiling.staging_bytes()),
        shared_(b_, barriers_ + tiling.stages * Ring::kBarrierBytes + TaskQueue::kSharedBytes),
        roles_(RolesOf(terms_, product, tiling)),
        ring_(b_, shared_, {0, stage_bytes(), tiling.stages, barriers_}, tiling.task_warps(),
              tiling.cluster, roles_.has_writing_group ? kGroupThreads : 0),
        queue_(b_, shared_, roles_, tasks_.count(), TaskQueue::IsWorthDrawing(tiling.clocks)) {
    AddSource(product.left, tiling.rows, 0);
    AddSource(product.right, tiling.columns, left_shape_.bytes());
    if (product.partner)
      AddSource(*product.partner, tiling.columns, left_shape_.bytes() + right_shape_.bytes() / 2);
    if (tiling.slabs > 0) {
      fragments_.emplace(
          b_, terms_, product.result, *EpilogueMatrices::Of(terms_, plan_, product.result),
          FragmentWriter::Layout{tiling.warp_rows / kStripRows, tiling.columns, tiling.slabs},
          product.IsGrouped(kMSlot));
    }
  }

  void Launch() {
    const auto write = [&](int /*writer*/) {
      queue_.ForEach(TaskQueue::Role::kFirstWriter,
                     [&](Value number) { Copy(tasks_.Locate(b_, number)); });
    };
    roles_.Run(b_, write, [&](Value warp) { Read(warp); });
    plan_.AddLaunch(b_, tasks_.Describe(blocks(), roles_.Block()));
  }

 private:
  // A factor's part of each stage. Without a copier, the writing threads gather it.
  struct Source {
    const Factor& factor;
    TileShape shape;
    int start;
    std::optional<TileCopier> copier;
  };

  int stage_bytes() const { return left_shape_.bytes() + right_shape_.bytes(); }
  Extent blocks() const { return TaskQueue::Blocks(plan_, tasks_.count(), tiling_.cluster); }

  void AddSource(const Factor& factor, int outer, int start) {
    const int sharers = sources_.empty() ? 1 : tiling_.cluster;
    Source& source = sources_.emplace_back(factor, factor.Shape(outer, depth_), start);
    if (!AsStrided(terms_, factor)) return;
    source.copier.emplace(b_, terms_, factor, source.shape, sharers);
  }

  void Copy(const ProductTask& task) {
    const auto outer = [&](size_t source) {
      return source == 0 ? task.corner.row : task.corner.column;
    };
    int bytes = 0;
    std::map<size_t, Value> matrices;
    std::map<size_t, RowGatherer> gatherers;
    for (size_t i = 0; i < sources_.size(); ++i) {
      const auto& [factor, shape, start, copier] = sources_[i];
      if (copier) {
        bytes += copier->bytes();
        matrices[i] = task.group_begin ? task.group_begin : copier->MatrixOf(task.corner.batch);
      } else {
        gatherers.try_emplace(
            i, b_, terms_, factor, shape,
            TileOrigin{task.corner.batch, outer(i), task.first_term, task.group_begin});
      }
    }
    const Value warp = gatherers.empty() ? Value() : WarpOfBlock(b_);
    b_.For(0, task.steps, 1, [&](Value step) {
      const Ring::Claim claim = ring_.ClaimNext();
      const Value term = task.DepthAt(step, depth_);
      const auto tile = [&](size_t i) {
        return Tile(sources_[i].shape, shared_, claim.start + sources_[i].start);
      };
      const auto start_engine = [&] {
        ring_.Expect(claim, bytes);
        for (const auto& [i, matrix] : matrices)
          sources_[i].copier->Copy(tile(i), matrix, outer(i), term, claim.barrier);
      };
      if (gatherers.empty()) return start_engine();
      b_.If(Eq(warp, roles_.reading_warps), [&] { InOneThread(b_, start_engine); });
      for (const auto& [i, gatherer] : gatherers) gatherer.Copy(tile(i), term);
      ring_.ArriveAfterCopies(claim);
    });
  }

  void Read(Value warp) {
    const Turns turns(b_, warp, tiling_.takes_turns ? tiling_.warps() : 0);
    const ir::Variable is_own =
        b_.Var(tiling_.takes_turns ? warp < kGroupWarps : b_.Bits({kBool}, 1));
    queue_.ForEach(TaskQueue::Role::kReader, [&](Value number) {
      // The assembler gives code that may fault no more registers than the block starts with.
      const ProductTask task = tasks_.Locate(b_, number, /*checks=*/false);
      if (!tiling_.takes_turns) return Run(task, warp, turns);
      b_.If(is_own.Get(), [&] { Run(task, warp, turns); }, [&] { ring_.Skip(task.steps); });
      is_own.Set(~is_own.Get());
    });
    if (fragments_) fragments_->Finish();
  }

  void Run(const ProductTask& task, Value warp, const Turns& turns) {
    const Value group = warp % tiling_.task_warps() / kGroupWarps;
    const Value own_row =
        group * (kGroupWarps * tiling_.warp_rows) + warp % kGroupWarps * kStripRows;
    FragmentWriter::Place place{task.corner, shared_, warp * tiling_.staging_bytes() + staging_};
    place.corner.row = place.corner.row + own_row;
    // The list of a product's groups ends in tiles that have no rows.
    const Value has_rows =
        place.corner.group_end ? place.corner.row < place.corner.group_end : Value();
    if (fragments_) b_.If(has_rows, [&] { fragments_->Prepare(place); });

    const Sums totals = NewSums();
    const int period = tiling_.steps_per_subtotal;
    turns.Await();
    const auto sum_all = [&](const Sums& sums) {
      SumSteps(sums, own_row, task.steps, [&] { turns.Pass(); });
    };
    if (period == 0 && tiling_.takes_turns && task.corner.group_end) {
      // Half of all groups end in the first strip of a tile.
      b_.If(
          task.corner.group_end - task.corner.row > kGroupRows, [&] { sum_all(totals); },
          [&] { sum_all(totals.FirstStrip()); });
    } else if (period == 0) {
      sum_all(totals);
    } else if (period == 1) {
      SumEachStep(totals, own_row, task, place.corner);
    } else {
      b_.For(0, Max(task.steps, 1), period, [&](Value first) {
        const Value is_last = task.steps - first <= period;
        const Sums sums = tiling_.stores_subtotals ? totals : NewSums();
        SumSteps(sums, own_row, Min(task.steps - first, period),
                 [&] { b_.If(is_last, [&] { turns.Pass(); }); });
        if (tiling_.stores_subtotals) return AddInMemory(sums, first > 0, ~is_last);
        b_.If(product_.scale ? task.steps > 0 : Value(), [&] {
          Subtotal(b_, terms_, product_, sums, place.corner, kGroupRows,
                   task.DepthAt(first, depth_))
              .AddTo(totals);
        });
      });
    }

    // Addresses that were worked out early would take registers all through the sum.
    for (Value* value : {&place.corner.row, &place.corner.column, &place.staging}) {
      if (fragments_ && fragments_->has_own_accesses()) *value = WarpShuffle(*value, 0);
    }
    if (fragments_) return b_.If(has_rows, [&] { fragments_->Write(place, totals); });
    ResultWriter(terms_, plan_, product_.result, totals.dtype(), tiling_.columns)
        .Write(b_, totals, place.corner, shared_, place.staging);
  }

  Sums NewSums() {
    return {b_.LaneOfWarp(), SumType(product_.left), tiling_.warp_rows, tiling_.warp_columns};
  }

  void StartStep(const Sums& sums, Value own_row, bool replaces) {
    const Value start = ring_.AwaitNext();
    Multiply(Unit::kWarpGroup, sums, {{left_shape_, shared_, start}, own_row},
             {{right_shape_, shared_, start + left_shape_.bytes()}, Int32(b_, 0)}, replaces);
  }

  // Every step is a subtotal, whose scales arrive while it is multiplied.
  void SumEachStep(const Sums& totals, Value own_row, const ProductTask& task,
                   const Corner& corner) {
    const Sums sums = NewSums();
    b_.For(0, task.steps, 1, [&](Value step) {
      Subtotal subtotal(b_, terms_, product_, sums, corner, kGroupRows, task.DepthAt(step, depth_));
      StartStep(sums, own_row, /*replaces=*/true);
      AwaitProducts(b_, 0, sums.variables());
      ring_.Release();
      subtotal.AddTo(totals);
    });
  }

  // Each step's multiplication is under way before the stage of the one before is given up.
  void SumSteps(const Sums& sums, Value own_row, Value steps,
                const std::function<void()>& during_last) {
    b_.For(0, steps, 1, [&](Value step) {
      StartStep(sums, own_row, /*replaces=*/false);
      AwaitProducts(b_, 1);
      ring_.Release(1, step > 0);
    });
    during_last();
    AwaitProducts(b_, 0, sums.variables());
    ring_.Release(0, steps > 0);
  }

  // Each thread has places of its own in a temporary.
  void AddInMemory(const Sums& sums, Value has_earlier, Value has_later) {
    const int threads = tiling_.warps() * kWarpSize;
    const int per_block = threads * 4 * static_cast<int>(sums.variables().size());
    const ir::MemoryId memory = b_.Bind(plan_.AddTemporary(sums.dtype(), blocks() * per_block));
    const auto for_each = [&](const std::function<void(const ir::Variable&, Value)>& visit) {
      const Value first = Convert(b_.Block() * per_block + b_.Thread() * 4, kI64);
      for (int i = 0; i < std::ssize(sums.variables()); ++i)
        visit(sums.variables()[i], first + 4 * threads * i);
    };
    b_.If(has_earlier, [&] {
      for_each([&](const ir::Variable& four, Value offset) {
        four.Set(four.Get() + b_.Load(memory, offset, 4, {.alignment = kChunkBytes}));
      });
    });
    b_.If(has_later, [&] {
      for_each([&](const ir::Variable& four, Value offset) {
        b_.Store(memory, offset, four.Get(), {.alignment = kChunkBytes});
      });
      sums.Clear();
    });
  }

  Terms& terms_;
  PlanBuilder& plan_;
  const Multiplication& product_;
  const Tiling& tiling_;
  const ProductTasks tasks_;
  KernelBuilder b_;
  const int depth_;
  const TileShape left_shape_;
  const TileShape right_shape_;  // With the partner's columns.
  const int staging_;
  const int barriers_;
  const SharedBytes shared_;
  const Roles roles_;
  const Ring ring_;
  const TaskQueue queue_;
  std::deque<Source> sources_;
  std::optional<FragmentWriter> fragments_;
};

}  // namespace

void LaunchPipelined(Launcher& launcher, const Multiplication& product, const Tiling& tiling) {
  PipelinedProduct(launcher, product, tiling).Launch();
}

}  // namespace kiln::cuda
