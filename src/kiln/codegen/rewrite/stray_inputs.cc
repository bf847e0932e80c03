#include <map>
#include <utility>

#include "kiln/codegen/choose/rewrites.h"
#include "kiln/codegen/rewrite/passes.h"

namespace kiln {

void TransposeStrayInputs(LoweredProgram& program) {
  EditSections(program, [](SectionEditor& editor) {
    std::map<TermId, TermId> copies;  // Loads of inputs, and of what stands in for them.
    for (size_t i = 0; i < editor.stages.size(); ++i) {
      const Stage& original = editor.stages[i];
      for (const TermId load : LoadsToTranspose(editor.terms, editor.plan, original)) {
        if (copies.contains(load)) continue;
        const Store copy = editor.Allocate(editor.terms[load].dtype, original.shape);
        editor.Add(i, {.shape = original.shape, .values = {load}, .stores = {copy}});
        copies[load] = editor.Load(copy);
      }
      if (copies.empty()) continue;
      Stage stage = original;
      Rewriter to_copies(editor.terms, {.terms = copies});
      if (stage.kind != Stage::Kind::kCustom) stage.Rewrite(to_copies);
      editor.Add(i, std::move(stage));
    }
  });
}

}  // namespace kiln
