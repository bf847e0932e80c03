#pragma once

#include <functional>
#include <map>
#include <span>
#include <vector>

#include "kiln/codegen/plan_builder.h"
#include "kiln/codegen/tensor/stage.h"

namespace kiln {

// A graph as stages.
struct LoweredProgram {
  Terms& terms;
  PlanBuilder& plan;
  std::vector<Section> sections;
};

// What a pass does to one section. It sees the stages as they were, until all its edits are made.
class SectionEditor {
 public:
  SectionEditor(LoweredProgram& program, std::span<const Stage> stages)
      : terms(program.terms), plan(program.plan), stages(stages) {}

  // A stage is replaced by all that is added for it, in order.
  void Add(size_t replaced, Stage stage);
  // Adds a fold over the stage's shape, and gives the loads of its totals.
  std::vector<TermId> AddFold(size_t replaced, AxisSet folded, Monoid monoid,
                              std::vector<TermId> values);
  // Says what a buffer that the stage wrote densely, over `shape`, now holds. Its readers compute
  // that themselves where they can, and a map stores it for the rest.
  void Define(size_t replaced, const Store& store, const Shape& shape, TermId value);
  void DefineTotal(size_t replaced, size_t total, TermId value);

  Store Allocate(DType dtype, const Shape& shape);
  TermId Load(const Store& store);

  Terms& terms;
  PlanBuilder& plan;
  const std::span<const Stage> stages;

 private:
  friend void EditSections(LoweredProgram& program,
                           const std::function<void(SectionEditor&)>& edit);

  std::map<size_t, std::vector<Stage>> replacements_;
  std::map<BufferId, Stage> definitions_;
};

void EditSections(LoweredProgram& program, const std::function<void(SectionEditor&)>& edit);

// Whether only what its stages read binds their order.
bool MayReorder(const Section& section);
// Keeps the order, except that a stage waits for all that it reads. False if none is possible.
bool PutWritersFirst(const Terms& terms, std::vector<Stage>& stages);

// Has the readers of each map's buffer, which it writes densely, compute its value themselves.
void InlineMaps(LoweredProgram& program, const std::map<BufferId, Stage>& maps);

}  // namespace kiln
