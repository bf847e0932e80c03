#include <map>

#include "kiln/codegen/choose/rewrites.h"
#include "kiln/codegen/match/softmax.h"
#include "kiln/codegen/rewrite/passes.h"

namespace kiln {
namespace {

// The sum of exp(x - shift), from that of exp(x - highest) in which equal infinities count as 1.
TermId Rescaled(Terms& terms, TermId sum, const Exponentials& exponentials, const Extent& count) {
  const auto& [x, shift, highest, axes, shifts_by_highest] = exponentials;
  const TermId gap = terms.Apply(Op::kSub, {highest, shifts_by_highest ? highest : shift});
  // Between the maximum and itself the gap is 0, or a NaN that the sum must have too.
  const TermId rescaled = shifts_by_highest
                              ? terms.Apply(Op::kAdd, {sum, gap})
                              : terms.Apply(Op::kMul, {sum, terms.Apply(Op::kExp, {gap})});
  return terms.Select(terms.Less(0, count), rescaled, sum);
}

void EditSection(SectionEditor& editor) {
  Terms& terms = editor.terms;
  std::map<size_t, BufferId> sums;  // By the maximum's stage.
  for (size_t i = 0; i < editor.stages.size(); ++i) {
    const Stage& sum = editor.stages[i];
    if (sum.kind != Stage::Kind::kFold || sum.monoid != Monoid::kAdd) continue;
    const Producers producers(terms, editor.plan, editor.stages.first(i));
    const std::optional<Exponentials> found =
        MatchExponentials(producers, sum.values[0], sum.shape);
    if (!found || found->axes != (sum.folded & AxesIn(sum.shape))) continue;
    const Stage& maximum = *producers.Of(found->highest)->stage;
    if (!PrefersOnlineSoftmax(terms, editor.plan, maximum)) continue;

    const DType dtype = terms[found->x].dtype;
    const auto [entry, is_new] = sums.try_emplace(&maximum - editor.stages.data());
    if (is_new) {
      Stage online = maximum;
      online.monoid = Monoid::kScaledSum;
      online.values.push_back(terms.Constant(dtype, 1.0));
      online.totals.push_back(editor.Allocate(dtype, Restrict(online.shape, ~online.folded)));
      entry->second = online.totals[1].buffer;
      editor.Add(entry->first, std::move(online));
    }
    const TermId total = editor.Load({entry->second, terms[found->highest].index});
    editor.DefineTotal(i, 0, Rescaled(terms, total, *found, CountAlong(sum.shape, sum.folded)));
  }
}

}  // namespace

void UseOnlineSoftmax(LoweredProgram& program) { EditSections(program, EditSection); }

}  // namespace kiln
