#include <cfloat>
#include <map>
#include <tuple>

#include "kiln/codegen/choose/rewrites.h"
#include "kiln/codegen/match/deviation.h"
#include "kiln/codegen/rewrite/passes.h"

namespace kiln {
namespace {

class VarianceEditor {
 public:
  explicit VarianceEditor(SectionEditor& editor) : editor_(editor), terms_(editor.terms) {}

  void Edit(size_t index) {
    const Stage& sum = editor_.stages[index];
    const Producers producers(terms_, editor_.plan, editor_.stages.first(index));
    const std::optional<Deviations> found = MatchDeviations(producers, sum);
    if (!found) return;
    Stage samples = sum;
    samples.values = {found->x};
    // Narrow values lie too far apart for the error of their mean to matter.
    const bool is_narrow = Narrowest(terms_, found->x) != found->x;
    if (IsLongFold(terms_, editor_.plan, samples)) {
      editor_.DefineTotal(index, 0, FromMoments(index, *found));
    } else if (!found->is_mean_rounded && !is_narrow) {
      editor_.DefineTotal(index, 0, FromSecondPass(index, *found));
    }
  }

 private:
  // Folds of the same values share their totals.
  const std::vector<TermId>& Fold(size_t index, Monoid monoid, const std::vector<TermId>& values) {
    const Stage& sum = editor_.stages[index];
    const auto [entry, is_new] = totals_.try_emplace({sum.shape, sum.folded, values});
    if (is_new) entry->second = editor_.AddFold(index, sum.folded, monoid, values);
    return entry->second;
  }

  TermId Count(size_t index) {
    const Stage& sum = editor_.stages[index];
    return terms_.Cast(terms_.ValueOf(CountAlong(sum.shape, sum.folded)),
                       terms_[sum.values[0]].dtype);
  }

  // By how much a sum of squares about some point exceeds that about the true mean.
  TermId Excess(TermId count, TermId distances) {
    return terms_.Apply(Op::kMul, {distances, terms_.Apply(Op::kDiv, {distances, count})});
  }

  // The sum of squares about the true mean, from sums about a point near it.
  TermId Recentre(TermId count, TermId distances, TermId squares) {
    const DType dtype = terms_[squares].dtype;
    const TermId largest = terms_.Constant(dtype, dtype == kF32 ? FLT_MAX : DBL_MAX);
    // This leaves an infinite sum infinite, and an empty one 0.
    const TermId finite = terms_.Apply(Op::kFmin, {Excess(count, distances), largest});
    return terms_.Apply(Op::kMaximum,
                        {terms_.Apply(Op::kSub, {squares, finite}), terms_.Constant(dtype, 0.0)});
  }

  TermId FromSecondPass(size_t index, const Deviations& found) {
    const TermId deviation = terms_.Apply(Op::kSub, {found.x, found.mean});
    const TermId distances = Fold(index, Monoid::kAdd, {deviation})[0];
    if (!found.is_squared) return distances;
    const TermId square = terms_.Apply(Op::kMul, {deviation, deviation});
    return Recentre(Count(index), distances, Fold(index, Monoid::kAdd, {square})[0]);
  }

  TermId FromMoments(size_t index, const Deviations& found) {
    const DType dtype = terms_[found.x].dtype;
    const TermId zero = terms_.Constant(dtype, -0.0);  // Adding it is free.
    const std::vector<TermId>& moments =
        Fold(index, Monoid::kMoments, {terms_.Constant(dtype, 1.0), found.x, zero, zero});
    const TermId count = Count(index);
    const TermId squares = Recentre(count, moments[2], moments[3]);
    if (found.is_squared && !found.is_mean_rounded) return squares;

    const TermId shift = terms_.Apply(Op::kSub, {moments[1], found.mean});
    const TermId distances =
        terms_.Apply(Op::kAdd, {terms_.Apply(Op::kMul, {count, shift}), moments[2]});
    const TermId total =
        found.is_squared ? terms_.Apply(Op::kAdd, {squares, Excess(count, distances)}) : distances;
    return terms_.Select(terms_.Truth(count), total, count);  // The mean of nothing is NaN.
  }

  SectionEditor& editor_;
  Terms& terms_;
  std::map<std::tuple<Shape, AxisSet, std::vector<TermId>>, std::vector<TermId>> totals_;
};

}  // namespace

void UseRunningVariance(LoweredProgram& program) {
  EditSections(program, [](SectionEditor& editor) {
    VarianceEditor variances(editor);
    for (size_t i = 0; i < editor.stages.size(); ++i) variances.Edit(i);
  });
}

}  // namespace kiln
