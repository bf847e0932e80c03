#include <utility>

#include "kiln/codegen/choose/rewrites.h"
#include "kiln/codegen/rewrite/passes.h"

namespace kiln {
namespace {

bool FillOneBuffer(const Stage& a, const Stage& b) {
  return a.kind == Stage::Kind::kMap && b.kind == Stage::Kind::kMap && a.shape == b.shape &&
         b.stores.size() == 1 && a.stores[0].buffer == b.stores[0].buffer;
}

}  // namespace

void MergeShortCopies(LoweredProgram& program) {
  for (Section& section : program.sections) {
    std::vector<Stage> merged;
    for (Stage& stage : section.stages) {
      if (!merged.empty() && FillOneBuffer(merged.back(), stage) &&
          PrefersOneCopy(program.terms, program.plan, merged.back(), stage)) {
        merged.back().values.push_back(stage.values[0]);
        merged.back().stores.push_back(stage.stores[0]);
      } else {
        merged.push_back(std::move(stage));
      }
    }
    section.stages = std::move(merged);
  }
}

}  // namespace kiln
