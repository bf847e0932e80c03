#include "kiln/codegen/fusion/fused_kernel.h"

namespace kiln {

std::vector<Stage*> FusedKernel::Stages() {
  std::vector<Stage*> stages;
  if (custom) stages.push_back(&*custom);
  for (Sweep& sweep : sweeps) {
    for (Stage& stage : sweep.stages) stages.push_back(&stage);
  }
  for (Stage& stage : row_stages) stages.push_back(&stage);
  for (Stage& stage : column_stages) stages.push_back(&stage);
  return stages;
}

std::vector<const Stage*> FusedKernel::Stages() const {
  const std::vector<Stage*> stages = const_cast<FusedKernel*>(this)->Stages();
  return {stages.begin(), stages.end()};
}

std::vector<TermId> FusedKernel::Roots() const {
  std::vector<TermId> roots;
  for (const Stage* stage : Stages()) {
    const std::vector<TermId> own = stage->Roots();
    roots.insert(roots.end(), own.begin(), own.end());
  }
  return roots;
}

}  // namespace kiln
