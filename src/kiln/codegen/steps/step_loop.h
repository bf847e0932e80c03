#pragma once

#include <array>
#include <optional>
#include <vector>

#include "kiln/codegen/plan_builder.h"
#include "kiln/codegen/tensor/stage.h"

// Recurrences that run in one kernel with the folds of their states, which so stay in registers.
namespace kiln::steps {

// A loop's slots. A step's states are a matrix for each group, and folds run along its two sides.
inline constexpr int kTime = 0;
inline constexpr int kGroup = 1;
inline constexpr int kRows = 2;
inline constexpr int kColumns = 3;
inline constexpr std::array kSides = {kRows, kColumns};
inline constexpr AxisSet kBothSides = AxisBit(kRows) | AxisBit(kColumns);
constexpr int OtherSide(int side) { return kRows + kColumns - side; }

// One number for each side.
template <typename T>
struct BySide {
  T& operator[](int side) { return side == kRows ? rows : columns; }
  const T& operator[](int side) const { return side == kRows ? rows : columns; }

  T rows;
  T columns;
};

// Terms read a carry's entering state, or a fold's total, as a kResult of its name.
struct Loop {
  struct Carry {
    BufferId name;
    TermId initial;
    TermId next;
    bool is_reversed = false;  // It runs from the last step, and may read the others' states.
  };

  struct Fold {
    BufferId name;
    Monoid monoid;
    TermId value;
    int side;
    // The step itself reads the total, so all of a row's columns lie in one warp.
    bool is_shared = false;
    bool is_reversed = false;  // Like the carries that share it.
    bool contracts = false;    // If its value is a product, that may join the sum unrounded.
  };

  // It has a value for each point of the axes that are not `folded`. Without a side it comes from
  // that side's folds, and without time alone from the last states.
  struct Output {
    TermId value;
    Store store;
    AxisSet folded = 0;
    // With a side and time folded: combines the values of steps that are a span apart.
    std::optional<Monoid> monoid;
  };

  // Without the carries and folds that neither the outputs nor `kept` depend on.
  Loop Pruned(const Terms& terms, std::vector<BufferId> kept = {}) const;
  bool IsTwoWay() const;
  bool HasSharedFolds() const;
  // What is worked out for every element at every step.
  std::vector<TermId> StepRoots() const;

  Shape shape;
  std::vector<Carry> carries;
  std::vector<Fold> folds;  // A shared one comes after those that it reads.
  std::vector<Output> outputs;
};

// A task takes a block of one group's matrix through all the steps. The block is cut into warps,
// and those into tiles. On the host the warps take turns, and their lanes are those of vectors.
struct Tiling {
  int block(int side) const { return warps[side] * lanes[side] * tile[side]; }
  int elements() const { return tile.rows * tile.columns; }

  BySide<int> tile{1, 1};
  BySide<int> lanes{1, 1};
  BySide<int> warps{1, 1};
  int batch = 1;     // The steps whose folds a tile hands over together.
  int interval = 1;  // The steps between two checkpoints, whose states a tile holds all at once.
  // The steps whose operands are staged together: by the kernel that gives the outputs, and by the
  // one that leaves checkpoints for it. Each is a multiple of the interval.
  int span = 1;
  int checkpoint_span = 1;
};

// Nothing if the loop does not fit the target.
std::optional<Tiling> ChooseTiling(Terms& terms, PlanBuilder& plan, const Loop& loop);

// The stage has the loop's shape. Its values are all the loop's terms, and its totals the outputs.
struct LoopAlgorithm final : Algorithm {
  bool TakesEpilogue() const override { return false; }
  void Schedule(Launcher& launcher, const FusedKernel& kernel) const override;

  Loop loop;
  Tiling tiling;
  // If it stands for just one recurrence and the folds that feed it: those, the recurrence last.
  std::vector<Stage> cycle;
};

}  // namespace kiln::steps
