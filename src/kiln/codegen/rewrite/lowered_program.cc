#include "kiln/codegen/rewrite/lowered_program.h"

#include <algorithm>
#include <iterator>
#include <list>
#include <utility>

namespace kiln {

void InlineMaps(LoweredProgram& program, const std::map<BufferId, Stage>& maps) {
  if (maps.empty()) return;
  Terms& terms = program.terms;
  const auto value_of = [&](TermId id) {
    const Term& load = terms[id];
    const auto map = maps.find(load.id);
    if (map == maps.end()) return id;
    Substitution element = Substitution::Of(terms.Digits(load.index, map->second.shape));
    element.guard = load.operands[0];
    return Rewriter(terms, std::move(element))(map->second.values[0]);
  };
  Rewriter rewrite(terms, {.load = value_of});
  const auto is_defined = [&](BufferId buffer) { return maps.contains(buffer); };
  for (Section& section : program.sections) {
    for (Stage& stage : section.stages) {
      // An algorithm has accepted its operands as they are.
      if (stage.kind == Stage::Kind::kCustom) continue;
      if (std::ranges::any_of(Reads(terms, stage), is_defined)) stage.Rewrite(rewrite);
    }
  }
}

bool MayReorder(const Section& section) {
  return !section.repeats && std::ranges::none_of(section.stages, &Stage::overwrites);
}

bool PutWritersFirst(const Terms& terms, std::vector<Stage>& stages) {
  std::map<BufferId, int> writers;
  std::list<std::pair<Stage, std::vector<BufferId>>> waiting;
  for (Stage& stage : std::exchange(stages, {})) {
    std::vector<BufferId> reads = Reads(terms, stage);
    for (const Store& store : stage.Writes()) {
      ++writers[store.buffer];
      std::erase(reads, store.buffer);  // A recurrence loads its own state.
    }
    waiting.emplace_back(std::move(stage), std::move(reads));
  }
  while (!waiting.empty()) {
    const auto next = std::ranges::find_if(waiting, [&](const auto& entry) {
      return std::ranges::all_of(entry.second, [&](BufferId id) { return writers[id] == 0; });
    });
    if (next == waiting.end()) return false;
    for (const Store& store : next->first.Writes()) --writers[store.buffer];
    stages.push_back(std::move(next->first));
    waiting.erase(next);
  }
  return true;
}

void SectionEditor::Add(size_t replaced, Stage stage) {
  stage.origin = stages[replaced].origin;
  replacements_[replaced].push_back(std::move(stage));
}

std::vector<TermId> SectionEditor::AddFold(size_t replaced, AxisSet folded, Monoid monoid,
                                           std::vector<TermId> values) {
  Stage fold{.kind = Stage::Kind::kFold,
             .shape = stages[replaced].shape,
             .folded = folded,
             .values = std::move(values),
             .monoid = monoid};
  std::vector<TermId> totals;
  for (const TermId value : fold.values) {
    fold.totals.push_back(Allocate(terms[value].dtype, Restrict(fold.shape, ~folded)));
    totals.push_back(Load(fold.totals.back()));
  }
  Add(replaced, std::move(fold));
  return totals;
}

void SectionEditor::Define(size_t replaced, const Store& store, const Shape& shape, TermId value) {
  const Stage map{.shape = shape, .values = {value}, .stores = {store}};
  definitions_[store.buffer] = map;
  Add(replaced, map);
}

void SectionEditor::DefineTotal(size_t replaced, size_t total, TermId value) {
  const Stage& stage = stages[replaced];
  Define(replaced, stage.totals[total], Restrict(stage.shape, ~stage.folded), value);
}

Store SectionEditor::Allocate(DType dtype, const Shape& shape) {
  return {plan.AddTemporary(dtype, ElementCount(shape)), DenseOffset(terms, shape)};
}

TermId SectionEditor::Load(const Store& store) {
  return terms.Load(store.buffer, plan.ElementType(store.buffer), store.offset);
}

void EditSections(LoweredProgram& program, const std::function<void(SectionEditor&)>& edit) {
  std::map<BufferId, Stage> definitions;
  for (Section& section : program.sections) {
    SectionEditor editor(program, section.stages);
    edit(editor);
    if (editor.replacements_.empty()) continue;
    std::vector<Stage> edited;
    for (size_t i = 0; i < section.stages.size(); ++i) {
      const auto replacement = editor.replacements_.find(i);
      if (replacement == editor.replacements_.end()) {
        edited.push_back(std::move(section.stages[i]));
      } else {
        std::ranges::move(replacement->second, std::back_inserter(edited));
      }
    }
    section.stages = std::move(edited);
    definitions.merge(editor.definitions_);
  }
  InlineMaps(program, definitions);
}

}  // namespace kiln
