#include "kiln/codegen/generate/indexing/algorithms.h"

#include <array>

#include "kiln/codegen/generate/indexing/ordered_keys.h"
#include "kiln/codegen/generate/indexing/scatter.h"
#include "kiln/codegen/generate/indexing/sorting.h"
#include "kiln/codegen/generate/indexing/tournament.h"

namespace kiln {
namespace {

using ir::Value;

// Thinner slices would leave most lanes idle, and not repay inverting the indices. On a GPU that
// costs about as much as 16 atomics that hit the cache. A large float sum's cells take several
// passes, and past that miss the cache.
Extent ThinnestSlice(const Scatter& scatter) {
  constexpr int64_t kUsual = 16;
  constexpr int64_t kInPasses = 7;
  constexpr int64_t kUncached = 3;
  PlanBuilder& plan = scatter.plan;
  if (!plan.target().is_cuda() || !scatter.SumsFloats() || IsBelow(scatter.inner, kUncached) ||
      (scatter.inner - kUsual).IsNonNegative())
    return kUsual;
  const Extent cells =
      scatter.extent * scatter.inner * plan.LessEqual(scatter.extent, scatter.length);
  const int64_t cached = plan.target().gpu().l2_bytes / 20;
  return kUsual - plan.LessEqual(cached, cells) * (kUsual - kInPasses) -
         plan.LessEqual(8 * cached, cells) * (kInPasses - kUncached);
}

// Lines that share one short list of destinations, as in the gradient of resizing images. A long
// list could leave one thread with far too much.
bool HasManyLikeLines(const Scatter& scatter) {
  constexpr int64_t kFewestLines = 256;
  constexpr int64_t kLongestList = 1 << 14;
  constexpr int64_t kMostUpdatesEach = 16;
  return !scatter.VariesAlongOuter(scatter.destination) &&
         !scatter.VariesAlongInner(scatter.destination) &&
         !IsBelow(scatter.lines(), kFewestLines) && IsBelow(scatter.length, kLongestList + 1) &&
         (scatter.extent * kMostUpdatesEach - scatter.length).IsNonNegative();
}

}  // namespace

void SortAlgorithm::Schedule(Launcher& launcher, const FusedKernel& kernel) const {
  const AxisView view(launcher, kernel, inner_axes);
  const Terms& terms = view.terms;
  const bool is_partial = view.stage().folded != 0;
  const Extent& length = is_partial ? view.stage().shape.back() : view.extent;
  view.RequireShort(length);
  const TermId operand = view.At(view.stage().values[0], view.OnLine(length));
  const Results results = view.ResultsAt(view.OnLine(view.extent));
  const OrderedKeys keys(terms[operand].dtype, descending);

  const Store& positions = view.stage().totals[1];
  Sorting sorting{.lines = view.lines(),
                  .length = length,
                  .key_type = keys.key_type(),
                  .passes = BitsOf(terms[operand].dtype) / kDigitBits,
                  .tied_key = keys.LowerZero(),
                  .needs_positions = positions.needed};
  for (const TermId result : terms.Find(kernel.Roots(), TermKind::kResult)) {
    if (terms[result].id == positions.buffer) sorting.needs_positions = true;
  }
  sorting.read = [&](KernelBuilder& b, Value line, std::span<const Value> at) {
    std::vector<Value> encoded;
    for (const auto& values : EvaluateAlong(b, terms, {&operand, 1}, line, at)) {
      encoded.push_back(keys.Encode(values[0]));
    }
    return encoded;
  };
  sorting.write = [&](KernelBuilder& b, Value line, Value rank, Value key, Value position) {
    b.If(is_partial ? rank < b.Int(view.extent, rank.dtype()) : Value(), [&] {
      Scope scope = ScopeAt(b, terms, line, rank);
      scope.Write(results.Evaluate(scope, std::array{keys.Decode(key), Wide(position)}));
    });
  };
  PlanBuilder& plan = view.plan;
  const auto sort = [&] { (plan.target().is_cuda() ? SortOnCuda : SortOnHost)(view, sorting); };
  const Extent selects = is_partial ? PrefersTournament(view, sorting) : 0;
  if (selects == 0) return sort();
  plan.When(selects, selects == 1 ? "" : "k is small",
            [&] { SelectByTournament(view, sorting, keys); });
  if (selects != 1) plan.When(1 - selects, "k is large", sort);
}

void ScatterAlgorithm::Schedule(Launcher& launcher, const FusedKernel& kernel) const {
  const Scatter scatter(launcher, kernel, inner_axes, kind);
  scatter.RequireShort(scatter.length);
  PlanBuilder& plan = scatter.plan;
  const bool has_slices = !scatter.VariesAlongInner(scatter.destination);
  Extent is_thick = has_slices ? plan.LessEqual(ThinnestSlice(scatter), scatter.inner) : 0;
  if (const std::optional<int64_t> usual = plan.Usual(is_thick)) {
    plan.Assume(*usual != 0 ? is_thick : 1 - is_thick);
    is_thick = *usual;
  }
  const auto when = [&](const Extent& holds, const char* condition, void (*add)(const Scatter&)) {
    if (holds != 0) plan.When(holds, holds == 1 ? "" : condition, [&] { add(scatter); });
  };
  when(is_thick, "slices are thick", ScatterSlices);
  when(1 - is_thick, "slices are thin",
       !plan.target().is_cuda()    ? ScatterElementsOnHost
       : HasManyLikeLines(scatter) ? ScatterLinesOnCuda
                                   : ScatterElementsOnCuda);
}

}  // namespace kiln
