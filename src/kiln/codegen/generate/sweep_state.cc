#include "kiln/codegen/generate/sweep_state.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace kiln {
namespace {

using ir::Value;

// If the first of these is an outlier, their variance loses this factor of its precision.
constexpr int kStepsPerCentre = 16;

Tuple Read(std::span<const ir::Variable> variables) {
  Tuple values;
  for (const ir::Variable& variable : variables) values.push_back(variable.Get());
  return values;
}

// Whether the stage takes the moments of single elements, rather than joining those of parts.
bool TakesSamples(const Scope& scope, const Stage& stage) {
  return stage.monoid == Monoid::kMoments && scope.terms().AsConstant(stage.values[0]);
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

Tuple Accumulator::Subtotal() const { return Read(current_); }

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
  // A GPU thread's lanes are separate registers, so one running value does as well as many.
  const int lanes = hooks_.scan && row.builder().target().is_cuda() ? 1 : lanes_;
  for (const Stage& stage : sweep.stages) {
    std::optional<Accumulator>& state = states_.emplace_back();
    if (stage.folded != AxisBit(kColumnSlot)) continue;

    const Tuple initial = stage.initial.empty() ? IdentityOf(row, stage, lanes)
                                                : Map(Evaluate(row, stage.initial),
                                                      [&](Value x) { return Splat(x, lanes); });
    const bool is_sum = stage.kind != Stage::Kind::kRecurrence && stage.monoid == Monoid::kAdd &&
                        IsFloat(initial[0].dtype());
    // Many lanes already share a sum between them, so they can go on for longer.
    const bool blocked = is_sum && !IsBelow(steps, kStepsPerFlush * (hooks_.scan ? 8 : 2) + 1);
    is_blocked_ = is_blocked_ || blocked;
    state.emplace(stage.monoid, initial, blocked);
    // A GPU thread has many elements at hand in each round, and takes them in bulk.
    if (TakesSamples(row, stage) && !row.builder().target().is_cuda()) {
      sampled_.insert(states_.size() - 1);
    }
  }
}

Tuple SweepState::Masked(const Stage& stage, const Tuple& values, Value valid) const {
  const Tuple wide = Map(values, [&](Value value) { return Splat(value, lanes_); });
  return Select(valid, wide, Identity(stage.monoid, wide));
}

Tuple SweepState::Advance(const Scope& scope, size_t number, const Tuple& values) {
  const Stage& stage = sweep_->stages[number];
  const Accumulator& state = *states_[number];
  if (stage.kind == Stage::Kind::kFold) {
    if (state.Subtotal()[0].lanes() < lanes_) {
      state.Add(TakesSamples(scope, stage) ? MomentsOfLanes(values)
                                           : FoldLanes(stage.monoid, values));
    } else if (sampled_.contains(number)) {
      state.Set(AddSample(state.Subtotal(), values));
    } else if (CombinesInBulk(stage.monoid)) {
      waiting_[number].push_back(values);
    } else {
      state.Add(values);
    }
    return {};
  }
  if (hooks_.scan) return hooks_.scan(stage, state, values);
  const Tuple before = state.Get();
  state.Add(values);
  return stage.exclusive ? before : state.Get();
}

void SweepState::StartFromShare(std::deque<Scope>& steps, std::span<const Value> valid,
                                const std::function<Prefixes(Monoid, const Tuple&)>& share) {
  for (size_t i = 0; i < states_.size(); ++i) {
    const Stage& stage = sweep_->stages[i];
    if (!stage.IsOrdered()) continue;
    std::vector<Tuple> own;
    own.reserve(steps.size());
    for (size_t step = 0; step < steps.size(); ++step) {
      own.push_back(Masked(stage, Evaluate(steps[step], stage.values), valid[step]));
    }
    const auto [before, all] = share(stage.monoid, CombineAll(stage.monoid, std::move(own)));
    after_round_[i] = Combine(stage.monoid, states_[i]->Subtotal(), all);
    states_[i]->Add(before);
  }
}

void SweepState::Settle() {
  for (auto& [number, parts] : std::exchange(waiting_, {})) {
    parts.insert(parts.begin(), states_[number]->Subtotal());
    states_[number]->Set(CombineAll(sweep_->stages[number].monoid, std::move(parts)));
  }
  for (const auto& [number, state] : std::exchange(after_round_, {})) states_[number]->Set(state);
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
      results = Advance(scope, i, Masked(stage, Evaluate(scope, stage.values), valid));
      DefineResults(scope, stage.stores, results);
    }
    AddStores(stage.stores, results, stores);
  }
  return stores;
}

void SweepState::EndRound(Value count, int steps) {
  Settle();
  const auto every = [&](int interval, const std::function<void()>& work) {
    const int period = std::bit_floor(static_cast<unsigned>(std::max(interval / steps, 1)));
    count.builder().If(Eq(count & (period - 1), period - 1), work);
  };
  for (const size_t number : sampled_) {
    const Accumulator& state = *states_[number];
    every(kStepsPerCentre, [&] { state.Add(Identity(Monoid::kMoments, state.Get())); });
  }
  if (!is_blocked_) return;
  every(kStepsPerFlush, [&] {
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

std::vector<SweepState::Total> SweepState::Totals() {
  Settle();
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
