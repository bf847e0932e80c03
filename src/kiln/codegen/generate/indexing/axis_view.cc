#include "kiln/codegen/generate/indexing/axis_view.h"

#include <utility>

#include "kiln/base/format.h"
#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/sweep_state.h"

namespace kiln {

using ir::Value;

Results::Results(std::vector<Store> totals, std::vector<Stage> epilogue)
    : totals_(std::move(totals)), epilogue_(std::move(epilogue)) {}

std::vector<PendingStore> Results::Evaluate(Scope& scope, std::span<const Value> totals) const {
  for (size_t i = 0; i < totals.size(); ++i) scope.DefineResult(totals_[i].buffer, totals[i]);
  std::vector<PendingStore> stores = EvaluateMaps(scope, epilogue_);
  for (size_t i = 0; i < totals.size(); ++i) stores.push_back({totals_[i], totals[i]});
  return stores;
}

AxisView::AxisView(Launcher& launcher, const FusedKernel& kernel, int inner_axes)
    : launcher(launcher), terms(launcher.terms), plan(launcher.plan), kernel(kernel) {
  launcher.Flush();
  const std::span shape(stage().shape);
  rank_ = static_cast<int>(shape.size()) - (stage().folded != 0 ? 1 : 0);
  axis_ = rank_ - 1 - inner_axes;
  outer = ElementCount(shape.first(axis_));
  extent = shape[axis_];
  inner = ElementCount(shape.subspan(axis_ + 1, inner_axes));
}

bool AxisView::VariesAlongOuter(TermId term) const {
  return (terms.AxesOf(term) & (AxisBit(axis_) - 1)) != 0;
}

bool AxisView::VariesAlongInner(TermId term) const {
  return (terms.AxesOf(term) & (AxisBit(rank_) - AxisBit(axis_ + 1))) != 0;
}

AxisView::Place AxisView::OnLine(const Extent& count) const {
  const Point line = terms.Digits(terms.Axis(kRowSlot, lines()), {outer, inner});
  return {line[0], terms.Axis(kColumnSlot, count), line[1]};
}

AxisView::Place AxisView::AcrossLines(const Extent& count, int lanes) const {
  return {terms.Axis(kRowSlot, outer), terms.Axis(kColumnSlot, count),
          Chunked(terms, plan, inner, lanes)};
}

TermId AxisView::At(TermId term, const Place& place) const {
  const auto axes = stage().shape.begin();
  Point point = terms.Digits(place.outer, {axes, axes + axis_});
  point.push_back(place.position);
  for (const Index& digit : terms.Digits(place.inner, {axes + axis_ + 1, axes + rank_})) {
    point.push_back(digit);
  }
  point.push_back(place.position);
  return Rewriter(terms, Substitution::Of(point))(term);
}

Results AxisView::ResultsAt(const Place& place) const {
  const Index row = (place.outer * extent + place.position) * inner + place.inner;
  std::vector<Store> totals = stage().totals;
  for (Store& total : totals) total.offset = row;
  Rewriter rewrite(terms, {.axes = {{kRowSlot, row}}});
  std::vector<Stage> epilogue = kernel.row_stages;
  for (Stage& map : epilogue) map.Rewrite(rewrite);
  return {std::move(totals), std::move(epilogue)};
}

std::vector<ValueId> AxisView::Nodes() const {
  std::vector<ValueId> nodes;
  for (const Stage* each : kernel.Stages()) nodes.push_back(each->origin);
  return nodes;
}

void AxisView::LaunchTasks(const std::string& name, const Extent& tasks, const Extent& work,
                           const std::function<void(KernelBuilder&, Value)>& body,
                           const std::function<void(KernelBuilder&)>& finish) const {
  if (tasks == 0) return;
  KernelBuilder b(plan);
  b.For(b.FirstTask(), b.LastTask(), 1, [&](Value task) { body(b, task); });
  if (finish) finish(b);
  plan.AddLaunch(b, {.schedule = name, .tasks = tasks, .work = work, .nodes = Nodes()});
}

void AxisView::LaunchBlocks(const std::string& name, const Extent& blocks, int threads,
                            const std::function<void(KernelBuilder&)>& body,
                            int resident_blocks) const {
  if (blocks == 0) return;
  KernelBuilder b(plan);
  body(b);
  plan.AddLaunch(
      b,
      {.schedule = name, .tasks = blocks, .block = {threads, resident_blocks}, .nodes = Nodes()});
}

void AxisView::RequireShort(const Extent& count) const {
  plan.Require(kLongestLine - count,
               Format("a sorted or scattered axis may have at most {} elements", kLongestLine));
}

Scope ScopeAt(KernelBuilder& b, const Terms& terms, Value line, Value position) {
  Scope scope(b, terms, 1);
  scope.Bind(kRowSlot, line);
  scope.Bind(kColumnSlot, position);
  return scope;
}

std::vector<std::vector<Value>> EvaluateAlong(KernelBuilder& b, const Terms& terms,
                                              std::span<const TermId> roots, Value line,
                                              std::span<const Value> positions) {
  std::vector<Scope> scopes;
  for (const Value position : positions) {
    scopes.push_back(ScopeAt(b, terms, line, position));
    scopes.back().Preload(roots);
  }
  std::vector<std::vector<Value>> values;
  values.reserve(scopes.size());
  for (Scope& scope : scopes) values.push_back(Evaluate(scope, roots));
  return values;
}

}  // namespace kiln
