#include "kiln/codegen/choose/rewrites.h"
#include "kiln/codegen/rewrite/passes.h"

namespace kiln {

void SizeArgFolds(LoweredProgram& program) {
  EditSections(program, [](SectionEditor& editor) {
    Terms& terms = editor.terms;
    for (size_t i = 0; i < editor.stages.size(); ++i) {
      const Stage& fold = editor.stages[i];
      if (fold.monoid != Monoid::kArgMin && fold.monoid != Monoid::kArgMax) continue;
      const auto [value, position] = ArgFoldTypesFor(
          editor.plan.target(), terms[fold.values[0]].dtype, CountAlong(fold.shape, fold.folded));
      const std::vector values = {terms.Cast(fold.values[0], value),
                                  terms.Cast(fold.values[1], position)};
      if (values == fold.values) continue;
      const std::vector<TermId> totals = editor.AddFold(i, fold.folded, fold.monoid, values);
      for (size_t total = 0; total < totals.size(); ++total) {
        editor.DefineTotal(i, total, terms.Cast(totals[total], terms[fold.values[total]].dtype));
      }
    }
  });
}

}  // namespace kiln
