#include "kiln/codegen/schedule/sweep_state.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "kiln/codegen/fusion/layout_rules.h"

namespace kiln {
namespace {

using ir::Value;

Tuple Read(std::span<const ir::Variable> variables) {
  Tuple values;
  for (const ir::Variable& variable : variables) values.push_back(variable.Get());
  return values;
}

void AddStores(std::span<const Store> stores, const Tuple& values, std::vector<PendingStore>& to) {
  for (size_t i = 0; i < stores.size(); ++i) to.push_back({stores[i], values[i]});
}

void DefineResults(Scope& scope, std::span<const Store> stores, const Tuple& values) {
  for (size_t i = 0; i < stores.size(); ++i) scope.DefineResult(stores[i].buffer, values[i]);
}

}  // namespace

Accumulator::Accumulator(Monoid monoid, const Tuple& initial, bool blocked) : monoid_(monoid) {
  for (const Value value : initial) current_.push_back(value.builder().Var(value));
  if (!blocked) return;
  for (const Value value : Identity(monoid, initial))
    set_aside_.push_back(value.builder().Var(value));
}

Tuple Accumulator::Get() const {
  return set_aside_.empty() ? Read(current_) : Combine(monoid_, Read(set_aside_), Read(current_));
}

void Accumulator::Set(const Tuple& values) const {
  for (size_t i = 0; i < values.size(); ++i) current_[i].Set(values[i]);
}

void Accumulator::Add(const Tuple& values) const { Set(Combine(monoid_, Read(current_), values)); }

void Accumulator::Flush() const {
  if (set_aside_.empty()) return;
  const Tuple total = Get();
  for (size_t i = 0; i < total.size(); ++i) set_aside_[i].Set(total[i]);
  Set(Identity(monoid_, total));
}

std::vector<ir::Variable> Accumulator::Variables() const {
  std::vector<ir::Variable> variables = current_;
  variables.insert(variables.end(), set_aside_.begin(), set_aside_.end());
  return variables;
}

Tuple IdentityOf(const Scope& scope, const Stage& stage, int lanes) {
  Tuple like;
  for (const TermId value : stage.values) {
    like.push_back(scope.builder().Bits({scope.terms()[value].dtype, lanes}, 0));
  }
  return Identity(stage.monoid, like);
}

Tuple Evaluate(Scope& scope, std::span<const TermId> terms) {
  Tuple values;
  for (const TermId term : terms) values.push_back(scope(term));
  return values;
}

std::vector<PendingStore> EvaluateMaps(Scope& scope, std::span<const Stage> maps) {
  std::vector<PendingStore> stores;
  for (const Stage& map : maps) AddStores(map.stores, Evaluate(scope, map.values), stores);
  return stores;
}

std::vector<TermId> RootsOf(std::span<const Stage> stages) {
  std::vector<TermId> roots;
  for (const Stage& stage : stages) {
    const std::vector<TermId> own = stage.Roots();
    roots.insert(roots.end(), own.begin(), own.end());
  }
  return roots;
}

SweepState::SweepState(Scope& row, const Sweep& sweep, const Extent& steps, Hooks hooks)
    : sweep_(&sweep), hooks_(std::move(hooks)), lanes_(row.lanes()) {
  const bool has_scalar_carry = hooks_.scan && row.builder().target().is_cuda();
  for (const Stage& stage : sweep.stages) {
    std::optional<Accumulator>& state = states_.emplace_back();
    if (stage.folded != AxisBit(kColumnSlot)) continue;
    const int lanes = stage.IsOrdered() && has_scalar_carry ? 1 : lanes_;
    const Tuple initial = stage.initial.empty() ? IdentityOf(row, stage, lanes)
                                                : Map(Evaluate(row, stage.initial),
                                                      [&](Value x) { return Splat(x, lanes); });
    const bool is_sum = stage.kind != Stage::Kind::kRecurrence && stage.monoid == Monoid::kAdd &&
                        IsFloat(initial[0].dtype());
    // Many lanes already share a sum between them, so they can go on for longer.
    const bool blocked = is_sum && !IsBelow(steps, kStepsPerFlush * (hooks_.scan ? 8 : 2) + 1);
    is_blocked_ = is_blocked_ || blocked;
    state.emplace(stage.monoid, initial, blocked);
  }
}

Tuple SweepState::Advance(const Stage& stage, const Accumulator& state, const Tuple& values,
                          Value valid) const {
  const Tuple wide = Map(values, [&](Value value) { return Splat(value, lanes_); });
  const Tuple masked = Select(valid, wide, Identity(stage.monoid, wide));
  if (stage.kind == Stage::Kind::kFold) {
    state.Add(masked);
    return {};
  }
  const Tuple before = state.Get();
  if (!hooks_.scan) {
    state.Add(masked);
    return stage.exclusive ? before : state.Get();
  }
  const Prefixes prefixes = hooks_.scan(stage, masked);
  state.Add(prefixes.total);
  return Combine(stage.monoid, before, prefixes.each);
}

std::vector<PendingStore> SweepState::Step(Scope& scope, std::span<const Stage> stages,
                                           Value valid) {
  std::vector<PendingStore> stores;
  for (size_t i = 0; i < stages.size(); ++i) {
    const Stage& stage = stages[i];
    Tuple results;
    if (stage.kind == Stage::Kind::kRecurrence) {
      results = states_[i]->Get();
      DefineResults(scope, stage.stores, results);
      states_[i]->Set(Select(valid, Evaluate(scope, stage.values), results));
    } else if (stage.kind == Stage::Kind::kMap) {
      results = Evaluate(scope, stage.values);
    } else if (FoldsRows(stage)) {
      hooks_.fold_rows(scope, i, Evaluate(scope, stage.values));
    } else {
      results = Advance(stage, *states_[i], Evaluate(scope, stage.values), valid);
      DefineResults(scope, stage.stores, results);
    }
    AddStores(stage.stores, results, stores);
  }
  return stores;
}

void SweepState::FlushNowAndThen(Value count, int steps) const {
  if (!is_blocked_) return;
  const int period = std::bit_floor(static_cast<unsigned>(std::max(kStepsPerFlush / steps, 1)));
  count.builder().If(Eq(count & (period - 1), period - 1), [&] {
    for (const std::optional<Accumulator>& state : states_) {
      if (state) state->Flush();
    }
  });
}

std::vector<ir::Variable> SweepState::Variables() const {
  std::vector<ir::Variable> variables;
  for (const std::optional<Accumulator>& state : states_) {
    if (state) std::ranges::copy(state->Variables(), std::back_inserter(variables));
  }
  return variables;
}

std::vector<SweepState::Total> SweepState::Totals() const {
  std::vector<Total> totals;
  for (size_t i = 0; i < states_.size(); ++i) {
    if (!states_[i]) continue;
    const Stage& stage = sweep_->stages[i];
    Tuple values = states_[i]->Get();
    if (hooks_.scan) {
      values = stage.IsOrdered() ? Map(values, [](Value value) { return Lane(value, 0); })
                                 : FoldLanes(stage.monoid, values);
    }
    totals.push_back({&stage, std::move(values)});
  }
  return totals;
}

bool CanUnroll(const Terms& terms, const Sweep& sweep) {
  constexpr int64_t kMostColumns = 8;
  constexpr int64_t kLargestCost = 400;
  return IsBelow(sweep.length, kMostColumns + 1) &&
         sweep.length.constant() * terms.Cost(RootsOf(sweep.stages), AxisBit(kColumnSlot)) <=
             kLargestCost;
}

std::vector<PendingStore> StepThroughAll(Terms& terms, Scope& rows, const Sweep& sweep,
                                         SweepState& state) {
  std::vector<PendingStore> stores;
  const int64_t count = sweep.length.constant();
  for (int64_t step = 0; step < count; ++step) {
    Rewriter at_column(terms, {.axes = {{kColumnSlot, sweep.reverse ? count - 1 - step : step}}});
    std::vector<Stage> stages = sweep.stages;
    for (Stage& stage : stages) stage.Rewrite(at_column);
    std::ranges::move(state.Step(rows, stages, {}), std::back_inserter(stores));
  }
  return stores;
}

void Publish(Scope& row, std::span<const SweepState::Total> totals,
             std::vector<PendingStore>& stores) {
  for (const auto& [stage, values] : totals) {
    DefineResults(row, stage->totals, values);
    AddStores(stage->totals, values, stores);
  }
}

void FinishRow(Scope& row, const FusedKernel& kernel, std::vector<PendingStore> stores) {
  std::ranges::move(EvaluateMaps(row, kernel.row_stages), std::back_inserter(stores));
  row.Write(stores);
}

}  // namespace kiln
