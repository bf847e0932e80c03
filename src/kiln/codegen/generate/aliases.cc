#include "kiln/codegen/generate/aliases.h"

#include <algorithm>
#include <map>
#include <set>

namespace kiln {
namespace {

// Whether the thread that overwrites an element of `input` is the only one to read it, and has.
bool ReadsBeforeWriting(const Terms& terms, const FusedKernel& kernel, const Stage& writer,
                        const Store& store, BufferId input) {
  const auto reads = [&](std::span<const Stage> stages, bool may_read) {
    return std::ranges::all_of(stages, [&](const Stage& stage) {
      return std::ranges::all_of(terms.Find(stage.Roots(), TermKind::kLoad), [&](TermId load) {
        return terms[load].id != input || (may_read && terms[load].index == store.offset);
      });
    });
  };
  if (kernel.sweeps.empty()) return reads(kernel.row_stages, true);
  const auto own = std::ranges::find_if(kernel.sweeps, [&](const Sweep& sweep) {
    return std::ranges::any_of(sweep.stages, [&](const Stage& stage) { return &stage == &writer; });
  });
  if (own == kernel.sweeps.end() || own->length == 1) return false;
  if (!reads(kernel.row_stages, false) || !reads(kernel.column_stages, false)) return false;
  // A schedule may leave these folds to a later kernel.
  for (const Stage* stage : kernel.Stages()) {
    if (FoldsRows(*stage) && !terms.Find(stage->Roots(), TermKind::kResult).empty()) return false;
  }
  return std::ranges::all_of(kernel.sweeps, [&](const Sweep& sweep) {
    return reads(sweep.stages,
                 &sweep <= &*own && sweep.length == own->length && sweep.reverse == own->reverse);
  });
}

}  // namespace

void AllowAliases(const Terms& terms, PlanBuilder& plan,
                  const std::vector<FusedSection>& sections) {
  std::map<BufferId, const FusedKernel*> last_reader;
  std::map<BufferId, int> writes;
  for (const FusedSection& section : sections) {
    for (const FusedKernel& kernel : section.kernels) {
      for (const Stage* stage : kernel.Stages()) {
        for (const BufferId buffer : Reads(terms, *stage)) last_reader[buffer] = &kernel;
        for (const Store& store : stage->Writes()) ++writes[store.buffer];
      }
    }
  }
  for (const FusedSection& section : sections) {
    if (section.repeats) continue;
    for (const FusedKernel& kernel : section.kernels) {
      if (kernel.custom) continue;
      std::set<BufferId> inputs;
      for (const TermId load : terms.Find(kernel.Roots(), TermKind::kLoad)) {
        const BufferId buffer = terms[load].id;
        if (plan.IsInput(buffer) && plan.IsDense(buffer) && last_reader[buffer] == &kernel)
          inputs.insert(buffer);
      }
      for (const Stage* stage : kernel.Stages()) {
        for (const Store& store : stage->stores) {
          if (!plan.IsOutput(store.buffer) || writes[store.buffer] != 1) continue;
          for (const BufferId input : inputs) {
            if (SizeOf(plan.ElementType(input)) == SizeOf(plan.ElementType(store.buffer)) &&
                plan.ElementsOf(input) == plan.ElementsOf(store.buffer) &&
                ReadsBeforeWriting(terms, kernel, *stage, store, input)) {
              plan.AllowAlias(store.buffer, input);
            }
          }
        }
      }
    }
  }
}

}  // namespace kiln
