#pragma once

#include <vector>

#include "kiln/codegen/steps/block_view.h"
#include "kiln/codegen/steps/step_work.h"

namespace kiln::steps {

// The forward carries' states at every interval's first step, in the order in which tiles hold
// them.
struct Checkpoints {
  std::map<BufferId, BufferId> buffers;  // By carry.
  Extent tasks;
};

// Takes a block's tiles through the steps.
class TileSteps {
 public:
  // `staged` has an array for each of the work's staged operands.
  TileSteps(KernelBuilder& b, const Terms& terms, const StepWork& work, const Tiling& tiling,
            Crew& crew, BlockView& view, const std::vector<ir::MemoryId>& staged,
            const Checkpoints& checkpoints, ir::Value task);

  void Start(const Tile& tile);
  // Each takes the `count` steps from `first` on.
  void RunForwards(const Tile& tile, ir::Value first, ir::Value count);
  // One interval: the forward carries run from their checkpoint, and then all the rest runs back.
  void RunBackwards(const Tile& tile, ir::Value first, ir::Value count);
  void Finish(const Tile& tile);

 private:
  using Values = std::vector<ir::Value>;  // For each element.
  using Scopes = std::vector<LoopScope>;

  // An array of values for each element.
  struct Array {
    ir::MemoryId memory;
    int lanes;
  };

  struct State {
    std::vector<Values> residents;
    std::vector<std::vector<ir::Variable>> carries;
  };

  Array NewArray(TermId like, int lanes, int rows, bool is_local);
  Values Get(const Array& array, ir::Value row) const;
  void Put(const Array& array, ir::Value row, const Values& values) const;
  Values Evaluate(Scopes& scopes, TermId term) const;

  State Resume(const Tile& tile) const;
  Values Current(const State& state, size_t carry) const;
  Scopes BeginStep(const Tile& tile, const State& state, ir::Value first, ir::Value step);
  void Define(Scopes& scopes, BufferId name, const Values& values) const;
  void ShareFolds(const Tile& tile, Scopes& scopes, bool with_reversed);
  // Where `exists` is false, the carries stay as they are.
  void Advance(Scopes& scopes, const State& state, bool is_reversed, ir::Value exists) const;
  // The batch of steps from `step` on, within the span of `count` from `first`. `recall` defines
  // what the forward carries have left for a step that runs back.
  void TakeBatch(const Tile& tile, const State& state, ir::Value first, ir::Value count,
                 ir::Value step, const std::function<void(Scopes&, ir::Value step)>& recall);
  Values FoldTile(const Tile& tile, Scopes& scopes, const Loop::Fold& fold) const;

  // Calls `access` for each run of a tile's elements in the checkpoint at a step.
  void ForCheckpoint(const Tile& tile, BufferId carry, ir::Value step,
                     const std::function<void(ir::MemoryId, ir::Value offset, int first, int count,
                                              ir::Access)>& access) const;
  Values LoadCheckpoint(const Tile& tile, BufferId carry, ir::Value step) const;

  KernelBuilder& b_;
  const Terms& terms_;
  const StepWork& work_;
  const Loop& loop_;
  const Tiling& tiling_;
  Crew& crew_;
  BlockView& view_;
  const std::vector<ir::MemoryId>& staged_;
  const Checkpoints& checkpoints_;
  const ir::Value task_;
  const int lanes_;
  std::vector<Array> residents_;
  std::vector<Array> carries_;
};

}  // namespace kiln::steps
