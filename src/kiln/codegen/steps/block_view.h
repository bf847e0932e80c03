#pragma once

#include <map>
#include <utility>

#include "kiln/codegen/generate/scope.h"
#include "kiln/codegen/steps/crew.h"

namespace kiln::steps {

// A scope at one point of a loop, which takes terms in the loop's own axes.
class LoopScope {
 public:
  LoopScope(Scope scope, Rewriter& rewrite) : scope(std::move(scope)), rewrite_(&rewrite) {}

  ir::Value operator()(TermId term) { return scope((*rewrite_)(term)); }
  void Define(TermId term, ir::Value value) { scope.Define((*rewrite_)(term), value); }
  void Preload(std::vector<TermId> roots);
  void Write(const Store& store, ir::Value value);

  Scope scope;

 private:
  Rewriter* rewrite_;
};

// Where a task's block lies in the loop.
class BlockView {
 public:
  BlockView(KernelBuilder& b, Terms& terms, const Shape& shape, const Tiling& tiling,
            ir::Value task);

  // A scope for each of a tile's elements, in row-major order. `time` may be absent.
  std::vector<LoopScope> Elements(const Tile& tile, ir::Value time);
  LoopScope At(const Patch& patch, const Spot& spot, ir::Value first_step);
  // Whether a tile's position `i` along one side lies within the loop. Absent if all do.
  ir::Value Exists(const Tile& tile, int side, int i) const;

  const BySide<ir::Value>& positions() const { return positions_; }
  DType time_type() const { return time_type_; }

 private:
  bool IsRagged(int side) const { return shape_[side].KnownFactor() % tiling_.block(side) != 0; }
  // Each axis is at its position plus its shift, which along the vector axis counts whole vectors.
  LoopScope Bind(const std::array<ir::Value, 4>& point, const std::array<int, 4>& shifts,
                 int vector_axis, int lanes);
  ir::Value Position(int side, ir::Value within) const;

  KernelBuilder& b_;
  Terms& terms_;
  const Shape& shape_;
  const Tiling& tiling_;
  DType time_type_;
  ir::Value group_;
  BySide<ir::Value> first_;
  BySide<ir::Value> positions_;
  std::map<std::pair<int, int>, Rewriter> rewriters_;  // By vector axis and lanes.
};

Extent TaskCount(PlanBuilder& plan, const Shape& shape, const Tiling& tiling);

}  // namespace kiln::steps
