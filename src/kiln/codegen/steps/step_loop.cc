#include "kiln/codegen/steps/step_loop.h"

#include <algorithm>
#include <set>

namespace kiln::steps {

Loop Loop::Pruned(const Terms& terms, std::vector<BufferId> kept) const {
  std::set<BufferId> used;
  const auto use = [&](TermId value) {
    for (const TermId result : terms.Find({&value, 1}, TermKind::kResult)) {
      kept.push_back(terms[result].id);
    }
  };
  for (const Output& output : outputs) use(output.value);
  while (!kept.empty()) {
    const BufferId name = kept.back();
    kept.pop_back();
    if (!used.insert(name).second) continue;
    const auto carry = std::ranges::find(carries, name, &Carry::name);
    use(carry != carries.end() ? carry->next : std::ranges::find(folds, name, &Fold::name)->value);
  }
  Loop pruned = *this;
  const auto is_unused = [&](const auto& each) { return !used.contains(each.name); };
  std::erase_if(pruned.carries, is_unused);
  std::erase_if(pruned.folds, is_unused);
  return pruned;
}

bool Loop::IsTwoWay() const { return std::ranges::any_of(carries, &Carry::is_reversed); }

bool Loop::HasSharedFolds() const { return std::ranges::any_of(folds, &Fold::is_shared); }

std::vector<TermId> Loop::StepRoots() const {
  std::vector<TermId> roots;
  roots.reserve(carries.size() + folds.size());
  for (const Carry& carry : carries) roots.push_back(carry.next);
  for (const Fold& fold : folds) roots.push_back(fold.value);
  for (const Output& output : outputs) {
    if (output.folded == 0) roots.push_back(output.value);
  }
  return roots;
}

}  // namespace kiln::steps
