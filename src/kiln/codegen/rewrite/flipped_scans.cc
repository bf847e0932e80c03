#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "kiln/codegen/rewrite/passes.h"

namespace kiln {
namespace {

// For each ordered stage, how many more loads of its prefixes go against its steps than with them.
std::map<size_t, int> CountBackwardReads(SectionEditor& editor) {
  Terms& terms = editor.terms;
  std::map<BufferId, size_t> writers;
  std::map<size_t, int> counts;
  for (size_t i = 0; i < editor.stages.size(); ++i) {
    const Stage& stage = editor.stages[i];
    if (stage.IsOrdered()) {
      const auto is_output = [&](const Store& store) { return editor.plan.IsOutput(store.buffer); };
      if (std::ranges::any_of(stage.stores, is_output)) continue;
      for (const Store& store : stage.stores) writers[store.buffer] = i;
    }
    // Another scan keeps its own direction, so it gains nothing.
    if (stage.IsOrdered() || writers.empty()) continue;
    for (const TermId load : terms.Find(stage.values, TermKind::kLoad)) {
      const auto writer = writers.find(terms[load].id);
      if (writer == writers.end()) continue;
      const Stage& scan = editor.stages[writer->second];
      const Index step = terms.Digits(terms[load].index, scan.shape)[std::countr_zero(scan.folded)];
      if (step.IsConstant()) continue;
      const bool is_backward = step.addends.size() == 1 && step.addends[0].weight == -1;
      counts[writer->second] += is_backward ? 1 : -1;
    }
  }
  return counts;
}

void Reverse(SectionEditor& editor, size_t index) {
  Terms& terms = editor.terms;
  const Stage& original = editor.stages[index];
  const int time = std::countr_zero(original.folded);
  const Extent& steps = original.shape[time];
  Substitution mirror{.axes = {{time, Index(steps - 1) - terms.Axis(time, steps)}}};
  const Index mirrored = Rewriter(terms, mirror)(original.stores[0].offset);

  Stage stage = original;
  stage.reverse = !stage.reverse;
  for (Store& store : stage.stores) {
    const Store turned = editor.Allocate(editor.plan.ElementType(store.buffer), stage.shape);
    mirror.terms[editor.Load(store)] = editor.Load(turned);  // A recurrence's own state.
    store = turned;
  }
  Rewriter rewrite(terms, std::move(mirror));
  for (TermId& value : stage.values) value = rewrite(value);
  editor.Add(index, stage);
  for (size_t i = 0; i < stage.stores.size(); ++i) {
    editor.Define(index, original.stores[i], stage.shape,
                  editor.Load({stage.stores[i].buffer, mirrored}));
  }
}

}  // namespace

void ReverseFlippedScans(LoweredProgram& program) {
  EditSections(program, [](SectionEditor& editor) {
    for (const auto& [index, count] : CountBackwardReads(editor)) {
      if (count > 0) Reverse(editor, index);
    }
  });
}

}  // namespace kiln
