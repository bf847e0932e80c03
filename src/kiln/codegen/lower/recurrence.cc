// The `scan` op. Where each element of the carries depends only on that element, or on folds of
// its row, the loop runs inside a kernel and the rest of the body is computed for all steps at
// once. Otherwise the plan loops, a step in each round. With an early exit it loops in either case,
// so that it can stop: a round is then as many steps as a kernel should take in one go.

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "kiln/codegen/choose/storing.h"
#include "kiln/codegen/lower/family.h"
#include "kiln/codegen/lower/graph_lowering.h"
#include "kiln/codegen/rewrite/step_folds.h"
#include "kiln/graph/analysis.h"

namespace kiln {
namespace {

using Tensors = std::vector<Tensor>;
using Carries = std::vector<size_t>;  // By their numbers.

// What some consecutive steps give.
struct Steps {
  Tensors rows;  // For each y, one for each step.
  Tensors carries;
  TermId has_stopped = Terms::kFalse;
};

class Recurrence {
 public:
  Recurrence(GraphLowering& graph, ValueId scan)
      : graph_(graph),
        lowering_(graph.lowering),
        terms_(lowering_.terms),
        scan_(scan),
        operands_(graph.graph.NodeOf(scan)),
        bound_(graph.graph.NodeOf(scan).attributes.bound),
        inits_(TensorsOf(operands_.inits)),
        stop_(operands_.stop),
        body_(BodyUnder(operands_.results)),
        cycles_(FindCycles()) {}

  Steps Lower() {
    Extent elements;
    for (const Tensor& init : inits_) {
      elements = lowering_.plan.CappedSum(elements, ElementCount(init.shape));
    }
    const Extent most_steps = stop_ ? StepsPerRound(lowering_.plan, elements) : bound_;
    if (!MayRunInKernel() || most_steps == 1) return LowerAsPlanLoop(1);
    if (!(most_steps - bound_).IsNonNegative()) return LowerAsPlanLoop(most_steps);
    // A gradient runs its forward scan again with other ys, which need no states of their own.
    std::vector<ValueId> key = {static_cast<ValueId>(inits_.size())};
    for (const auto values : {operands_.inits, operands_.xs, operands_.nexts}) {
      key.insert(key.end(), values.begin(), values.end());
    }
    for (const auto& [bound, run] : graph_.carried_runs[key]) {
      if (bound == bound_) return LowerRest(run, 0, bound_);
    }
    const std::optional<CarriedRun> run = RunCarries(inits_, 0, bound_);
    if (!run) return LowerAsPlanLoop(1);
    graph_.carried_runs[key].emplace_back(bound_, *run);
    return LowerRest(*run, 0, bound_);
  }

 private:
  Tensors TensorsOf(std::span<const ValueId> values) const {
    Tensors tensors;
    for (const ValueId value : values) tensors.push_back(graph_.tensors[value]);
    return tensors;
  }

  std::set<ValueId> BodyUnder(std::span<const ValueId> roots) const {
    std::set<ValueId> body;
    std::vector<ValueId> pending(roots.begin(), roots.end());
    while (!pending.empty()) {
      const ValueId value = pending.back();
      pending.pop_back();
      if (!graph_.facts.in_body[value] || !body.insert(value).second) continue;
      const std::vector<ValueId>& operands = graph_.graph.NodeOf(value).operands;
      pending.insert(pending.end(), operands.begin(), operands.end());
    }
    return body;
  }

  // The sets of carries that all depend on each other, each after those that it depends on.
  std::vector<Carries> FindCycles() const {
    std::vector<Carries> reads(inits_.size());
    for (size_t carry = 0; carry < inits_.size(); ++carry) {
      for (const ValueId value : BodyUnder(operands_.nexts.subspan(carry, 1))) {
        const Node& node = graph_.graph.NodeOf(value);
        if (node.op != Op::kScanPlaceholder || node.attributes.role != ScanRole::kCarry) continue;
        reads[carry].push_back(node.attributes.index);
      }
    }
    // A cycle's carries reach the same ones, and more than those of any cycle before it.
    std::map<std::pair<size_t, std::set<size_t>>, Carries> by_reach;
    for (size_t carry = 0; carry < inits_.size(); ++carry) {
      std::set<size_t> reach;
      for (Carries pending = {carry}; !pending.empty();) {
        const size_t next = pending.back();
        pending.pop_back();
        if (reach.insert(next).second)
          pending.insert(pending.end(), reads[next].begin(), reads[next].end());
      }
      by_reach[{reach.size(), reach}].push_back(carry);
    }
    std::vector<Carries> cycles;
    cycles.reserve(by_reach.size());
    for (auto& [reach, cycle] : by_reach) cycles.push_back(std::move(cycle));
    return cycles;
  }

  void LowerBody(const std::set<ValueId>& values, const Tensors& carries, const Index& step,
                 bool eagerly_inline) {
    for (const ValueId value : values) {
      const Node& node = graph_.graph.NodeOf(value);
      if (node.op != Op::kScanPlaceholder) {
        graph_.Lower(value, eagerly_inline);
      } else if (node.attributes.role == ScanRole::kCarry) {
        graph_.tensors[value] = carries[node.attributes.index];
      } else {
        Point source = terms_.Axes(node.type.shape);
        source.insert(source.begin(), step);
        const Tensor& xs = graph_.tensors[operands_.xs[node.attributes.index]];
        // The last round may have steps past the bound.
        graph_.tensors[value] =
            lowering_.Reindex(xs, node.type.shape, source, terms_.Less(step, bound_));
      }
    }
    lowering_.origin = scan_;
  }

  bool MayRunInKernel() const {
    if ((1 - bound_).IsNonNegative()) return false;
    for (const Carries& cycle : cycles_) {
      const Shape& shape = inits_[cycle[0]].shape;
      const auto differs = [&](size_t carry) { return inits_[carry].shape != shape; };
      if (ElementCount(shape) == 0 || std::ranges::any_of(cycle, differs)) return false;
    }
    return std::ranges::none_of(body_, [&](ValueId value) {
      const Op op = graph_.graph.NodeOf(value).op;
      const Family family = FamilyOf(op);
      // Some steps after an early exit are still computed here, and must not fault.
      return family == Family::kScatter || family == Family::kSort ||
             (stop_ && (family == Family::kIndexedRead || op == Op::kGroupedMatMul));
    });
  }

  // Makes time the first axis.
  Tensor Stack(const Tensor& x) {
    Tensor stacked = x;
    stacked.shape.insert(stacked.shape.begin(), lowering_.steps);
    const Point point = terms_.Axes(stacked.shape);
    Substitution shift = Substitution::Of({point.begin() + 1, point.end()});
    shift.axes[kTimeSlot] = point[0];
    Rewriter rewrite(terms_, std::move(shift));
    for (TermId& part : stacked.parts) part = rewrite(part);
    return stacked;
  }

  Tensors StackedYs() {
    Tensors stacks;
    for (const ValueId y : operands_.ys) stacks.push_back(Stack(graph_.tensors[y]));
    return stacks;
  }

  bool ReadsOnlyItsOwnElement(const Stage& stage, size_t first_new_stage) const {
    const auto state = [&](BufferId buffer) {
      return std::ranges::find(stage.stores, buffer, &Store::buffer);
    };
    const std::vector<Stage>& stages = lowering_.sections.back().stages;
    for (size_t i = first_new_stage; i < stages.size(); ++i) {
      for (const BufferId buffer : Reads(terms_, stages[i])) {
        if (state(buffer) != stage.stores.end()) return false;
      }
    }
    return std::ranges::all_of(terms_.Find(stage.values, TermKind::kLoad), [&](TermId load) {
      const auto store = state(terms_[load].id);
      return store == stage.stores.end() || store->offset == terms_[load].index;
    });
  }

  // For the stages from `first` on, whose last is a recurrence that the others feed.
  bool TryClosingCycle(size_t first) {
    std::vector<Stage>& stages = lowering_.sections.back().stages;
    const auto closed = CloseCycle(terms_, lowering_.plan, std::span(stages).subspan(first),
                                   graph_.facts.contracts);
    if (!closed) return false;
    stages.resize(first);
    stages.insert(stages.end(), closed->begin(), closed->end());
    return true;
  }

  // `count` steps from step `first`, unless a carry's elements depend on each other other than
  // through a short fold. Each cycle is a stage, which sees all the steps of the earlier ones.
  std::optional<CarriedRun> RunCarries(const Tensors& initial, const Index& first,
                                       const Extent& count) {
    lowering_.steps = count;
    const Index time = first + terms_.Axis(kTimeSlot, count);
    const size_t first_new_stage = lowering_.sections.back().stages.size();
    Tensors entering(inits_.size());
    Tensors last(inits_.size());
    std::set<ValueId> rest = body_;
    for (const Carries& cycle : cycles_) {
      const Shape& shape = inits_[cycle[0]].shape;
      Stage stage{.kind = Stage::Kind::kRecurrence, .shape = shape, .folded = AxisBit(kTimeSlot)};
      std::vector<ValueId> nexts;
      for (const size_t carry : cycle) {
        nexts.push_back(operands_.nexts[carry]);
        entering[carry].shape = last[carry].shape = shape;
        for (const TermId part : initial[carry].parts) {
          stage.initial.push_back(part);
          stage.stores.push_back(lowering_.Allocate(terms_[part].dtype, shape, stage.folded));
          stage.totals.push_back(lowering_.Allocate(terms_[part].dtype, shape, 0));
          entering[carry].parts.push_back(lowering_.LoadFrom(stage.stores.back()));
          last[carry].parts.push_back(lowering_.LoadFrom(stage.totals.back()));
        }
      }

      const size_t first_own_stage = lowering_.sections.back().stages.size();
      std::set<ValueId> chain = BodyUnder(nexts);
      std::erase_if(chain, [&](ValueId value) { return rest.erase(value) == 0; });
      LowerBody(chain, entering, time, /*eagerly_inline=*/true);
      for (const Tensor& next : TensorsOf(nexts)) {
        stage.values.insert(stage.values.end(), next.parts.begin(), next.parts.end());
      }
      const bool is_elementwise = ReadsOnlyItsOwnElement(stage, first_own_stage);
      lowering_.Emit(std::move(stage));
      if (!is_elementwise && !TryClosingCycle(first_own_stage)) {
        lowering_.sections.back().stages.resize(first_new_stage);
        lowering_.ForgetMaterialized();
        return std::nullopt;
      }
    }
    CarriedRun run{entering, last};
    for (const ValueId value : body_) {
      if (!rest.contains(value)) run.chain[value] = graph_.tensors[value];
    }
    return run;
  }

  Steps LowerRest(const CarriedRun& run, const Index& first, const Extent& count) {
    lowering_.steps = count;
    std::set<ValueId> rest = body_;
    for (const auto& [value, tensor] : run.chain) {
      graph_.tensors[value] = tensor;
      rest.erase(value);
    }
    LowerBody(rest, run.entering, first + terms_.Axis(kTimeSlot, count), /*eagerly_inline=*/false);
    return stop_ ? CutAtFirstStop(first) : Steps{StackedYs(), run.last};
  }

  Steps CutAtFirstStop(const Index& first) {
    const Extent count = lowering_.steps;
    const TermId time = terms_.ValueOf(terms_.Axis(0, count));
    const TermId never = terms_.ValueOf(count);
    const TermId stops = terms_.Truth(Stack(graph_.tensors[*stop_]).term());
    const TermId first_stop =
        lowering_.Fold({count}, AxisBit(0), Monoid::kMin, {terms_.Select(stops, time, never)})[0];
    const TermId final_step =
        terms_.Apply(Op::kMinimum, {first_stop, terms_.ValueOf(Index(bound_ - 1) - first)});

    Steps steps{.rows = StackedYs(), .has_stopped = terms_.Apply(Op::kLt, {first_stop, never})};
    for (Tensor& rows : steps.rows) {
      rows = lowering_.Select(terms_.Apply(Op::kLe, {time, first_stop}), rows, ZerosLike(rows));
    }
    for (const Tensor& next : TensorsOf(operands_.nexts)) {
      Point source = terms_.Axes(next.shape);
      source.insert(source.begin(), terms_.Clamp(final_step, count));
      steps.carries.push_back(lowering_.Reindex(Stack(next), next.shape, source));
    }
    return steps;
  }

  Steps LowerOneStep(const Tensors& carries, const Index& step) {
    LowerBody(body_, carries, step, /*eagerly_inline=*/false);
    lowering_.steps = 1;
    return {StackedYs(), TensorsOf(operands_.nexts),
            stop_ ? terms_.Truth(graph_.tensors[*stop_].term()) : Terms::kFalse};
  }

  Tensor ZerosLike(Tensor x) {
    for (TermId& part : x.parts) part = terms_.Constant(terms_[part].dtype, int64_t{0});
    return x;
  }

  // Memory that the plan's loop updates.
  struct State {
    std::vector<Store> stores;
    Tensor tensor;
  };

  State NewState(const Tensor& initial) {
    State state{{}, {initial.shape}};
    for (const TermId part : initial.parts) {
      state.stores.push_back(lowering_.Allocate(terms_[part].dtype, initial.shape, 0));
      state.tensor.parts.push_back(lowering_.LoadFrom(state.stores.back()));
    }
    lowering_.Emit({.shape = initial.shape, .values = initial.parts, .stores = state.stores});
    if (ElementCount(initial.shape) == 0) state.tensor = ZerosLike(state.tensor);
    return state;
  }

  Steps LowerAsPlanLoop(const Extent& most_steps) {
    PlanBuilder& plan = lowering_.plan;
    std::vector<State> states;
    Steps all;
    for (const Tensor& init : inits_)
      all.carries.push_back(states.emplace_back(NewState(init)).tensor);
    const TermId unlimited = terms_.ValueOf(bound_);
    const State limit = NewState({{}, {unlimited}});

    lowering_.sections.emplace_back();
    Extent rounds = plan.CeilDiv(bound_, most_steps);
    const Extent count = plan.Min(bound_, most_steps);
    std::optional<Steps> round;
    if (most_steps != 1) {
      const Index first = terms_.Iteration(rounds) * count;
      if (const auto run = RunCarries(all.carries, first, count)) {
        round = LowerRest(*run, first, count);
      }
    }
    if (!round) {
      rounds = bound_;
      round = LowerOneStep(all.carries, terms_.Iteration(rounds));
    }
    lowering_.sections.back().repeats = rounds;
    for (const Tensor& some : round->rows) all.rows.push_back(StoreRows(some, rounds));

    std::vector<std::pair<const State*, Tensor>> updates;
    updates.reserve(states.size() + 1);
    for (const State& state : states) updates.emplace_back(&state, round->carries[updates.size()]);
    if (stop_) {
      lowering_.sections.back().limit = limit.stores[0].buffer;
      const TermId so_far = terms_.ValueOf(terms_.Iteration(rounds) + 1);
      const TermId wanted = terms_.Select(round->has_stopped, so_far, unlimited);
      updates.push_back(
          {&limit, {{}, {terms_.Apply(Op::kMinimum, {limit.tensor.term(), wanted})}}});
      const TermId taken =
          terms_.Apply(Op::kMul, {limit.tensor.term(), terms_.ValueOf(lowering_.steps)});
      for (Tensor& rows : all.rows) rows = ZeroFrom(rows, taken);
    }
    for (auto& [state, value] : updates) value = lowering_.Materialize(value);
    for (const auto& [state, value] : updates) {
      lowering_.Emit({.shape = value.shape,
                      .values = value.parts,
                      .stores = state->stores,
                      .overwrites = true});
    }

    lowering_.sections.emplace_back();
    lowering_.ForgetMaterialized();
    return all;
  }

  // Stores one round's rows, and gives the tensor of all rows.
  Tensor StoreRows(const Tensor& some, const Extent& rounds) {
    Tensor rows{some.shape};
    rows.shape[0] = bound_;
    if (ElementCount(rows.shape) == 0) return ZerosLike({rows.shape, some.parts});
    const Extent count = ElementCount(some.shape);
    const Index offset = terms_.Iteration(rounds) * count + DenseOffset(terms_, some.shape);
    Stage stage{.shape = some.shape, .values = some.parts};
    for (const TermId part : some.parts) {
      const BufferId buffer = lowering_.plan.AddTemporary(terms_[part].dtype, rounds * count);
      stage.stores.push_back({buffer, offset});
      rows.parts.push_back(lowering_.LoadFrom({buffer, DenseOffset(terms_, rows.shape)}));
    }
    lowering_.Emit(std::move(stage));
    return rows;
  }

  // The rounds that never ran have left their rows undefined.
  Tensor ZeroFrom(const Tensor& rows, TermId first) {
    const Point point = terms_.Axes(rows.shape);
    const TermId ran = terms_.Apply(Op::kLt, {terms_.ValueOf(point[0]), first});
    return lowering_.Select(ran, lowering_.Reindex(rows, rows.shape, point, ran), ZerosLike(rows));
  }

  GraphLowering& graph_;
  Lowering& lowering_;
  Terms& terms_;
  const ValueId scan_;
  const ScanOperands operands_;
  const Extent bound_;
  const Tensors inits_;
  const std::optional<ValueId> stop_;
  const std::set<ValueId> body_;
  const std::vector<Carries> cycles_;
};

}  // namespace

std::vector<Tensor> LowerRecurrence(GraphLowering& graph, ValueId scan) {
  auto [slots, carries, has_stopped] = Recurrence(graph, scan).Lower();
  slots.insert(slots.end(), carries.begin(), carries.end());
  return slots;
}

}  // namespace kiln
