#include <utility>

#include "kiln/codegen/choose/rewrites.h"
#include "kiln/codegen/rewrite/passes.h"

namespace kiln {

void FoldInTwoSteps(LoweredProgram& program) {
  EditSections(program, [](SectionEditor& editor) {
    // The second step may be worth two of its own, and so may the first.
    const std::function<void(size_t, Stage)> add = [&](size_t replaced, Stage fold) {
      if (const AxisSet axes = AxesToFoldFirst(editor.terms, editor.plan, fold)) {
        Stage first = fold;
        first.folded = axes;
        fold.shape = Restrict(fold.shape, ~axes);
        fold.folded &= ~axes;
        for (size_t i = 0; i < fold.values.size(); ++i) {
          first.totals[i] = editor.Allocate(editor.terms[fold.values[i]].dtype, fold.shape);
          fold.values[i] = editor.Load(first.totals[i]);
        }
        add(replaced, std::move(first));
        add(replaced, std::move(fold));
      } else {
        editor.Add(replaced, std::move(fold));
      }
    };
    for (size_t i = 0; i < editor.stages.size(); ++i) {
      if (editor.stages[i].kind == Stage::Kind::kFold) add(i, editor.stages[i]);
    }
  });
}

}  // namespace kiln
