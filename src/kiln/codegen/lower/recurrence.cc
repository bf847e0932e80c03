// The `scan` op. Where each element of the carry depends only on itself, the loop runs inside a
// kernel and the rest of the body is computed for all steps at once. Otherwise the plan loops, a
// step in each round. With an early exit it loops in either case, so that it can stop: a round is
// then as many steps as a kernel should take in one go.

#include <algorithm>
#include <set>
#include <utility>

#include "kiln/codegen/choose/storing.h"
#include "kiln/codegen/lower/family.h"
#include "kiln/codegen/lower/graph_lowering.h"

namespace kiln {
namespace {

using Slots = std::array<Tensor, 2>;

// What some consecutive steps give.
struct Steps {
  Tensor rows;  // One for each step.
  Tensor carry;
  TermId has_stopped = Terms::kFalse;
};

class Recurrence {
 public:
  Recurrence(GraphLowering& graph, ValueId scan)
      : graph_(graph),
        lowering_(graph.lowering),
        terms_(lowering_.terms),
        scan_(scan),
        node_(graph.graph.NodeOf(scan)),
        bound_(node_.attributes.bound),
        init_(graph.tensors[node_.operands[0]]) {
    const auto roots = std::span(node_.operands).last(node_.attributes.early_exit ? 3 : 2);
    next_ = roots[0];
    row_ = roots[1];
    if (node_.attributes.early_exit) stop_ = roots[2];
    body_ = BodyUnder(roots);
  }

  Slots Lower() {
    const Extent most_steps =
        stop_ ? StepsPerRound(lowering_.plan, ElementCount(init_.shape)) : bound_;
    if (!MayRunInKernel() || most_steps == 1) return LowerAsPlanLoop(1);
    if (!(most_steps - bound_).IsNonNegative()) return LowerAsPlanLoop(most_steps);
    const std::optional<Steps> all = LowerInKernel(init_, 0, bound_);
    return all ? Slots{all->rows, all->carry} : LowerAsPlanLoop(1);
  }

 private:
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

  void LowerBody(const std::set<ValueId>& values, const Tensor& carry, const Index& step,
                 bool eagerly_inline) {
    for (const ValueId value : values) {
      const Node& node = graph_.graph.NodeOf(value);
      if (node.op != Op::kScanPlaceholder) {
        graph_.Lower(value, eagerly_inline);
      } else if (node.attributes.role == ScanRole::kCarry) {
        graph_.tensors[value] = carry;
      } else {
        Point source = terms_.Axes(node.type.shape);
        source.insert(source.begin(), step);
        const Tensor& xs = graph_.tensors[node_.operands[1 + node.attributes.index]];
        // The last round may have steps past the bound.
        graph_.tensors[value] =
            lowering_.Reindex(xs, node.type.shape, source, terms_.Less(step, bound_));
      }
    }
    lowering_.origin = scan_;
  }

  bool MayRunInKernel() const {
    if ((1 - bound_).IsNonNegative() || ElementCount(init_.shape) == 0) return false;
    return std::ranges::none_of(body_, [&](ValueId value) {
      const Family family = FamilyOf(graph_.graph.NodeOf(value).op);
      // Some steps after an early exit are still computed here, and must not fault.
      return family == Family::kScatter || family == Family::kSort ||
             (stop_ && family == Family::kIndexedRead);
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

  // `count` steps from step `first`, unless the carry's elements depend on each other.
  std::optional<Steps> LowerInKernel(const Tensor& initial, const Index& first,
                                     const Extent& count) {
    lowering_.steps = count;
    const Index time = first + terms_.Axis(kTimeSlot, count);
    Stage stage{.kind = Stage::Kind::kRecurrence,
                .shape = init_.shape,
                .folded = AxisBit(kTimeSlot),
                .initial = initial.parts};
    Tensor carry{init_.shape};
    Tensor last{init_.shape};
    for (const TermId part : init_.parts) {
      stage.stores.push_back(lowering_.Allocate(terms_[part].dtype, init_.shape, stage.folded));
      stage.totals.push_back(lowering_.Allocate(terms_[part].dtype, init_.shape, 0));
      carry.parts.push_back(lowering_.LoadFrom(stage.stores.back()));
      last.parts.push_back(lowering_.LoadFrom(stage.totals.back()));
    }

    const size_t first_new_stage = lowering_.sections.back().stages.size();
    const std::set<ValueId> chain = BodyUnder({&next_, 1});
    LowerBody(chain, carry, time, /*eagerly_inline=*/true);
    stage.values = graph_.tensors[next_].parts;
    if (!ReadsOnlyItsOwnElement(stage, first_new_stage)) {
      lowering_.sections.back().stages.resize(first_new_stage);
      lowering_.ForgetMaterialized();
      return std::nullopt;
    }
    lowering_.Emit(std::move(stage));

    std::set<ValueId> rest = body_;
    std::erase_if(rest, [&](ValueId value) { return chain.contains(value); });
    LowerBody(rest, carry, time, /*eagerly_inline=*/false);
    const Tensor rows = Stack(graph_.tensors[row_]);
    return stop_ ? CutAtFirstStop(rows, first) : Steps{rows, last};
  }

  Steps CutAtFirstStop(const Tensor& rows, const Index& first) {
    const Extent count = lowering_.steps;
    const TermId time = terms_.ValueOf(terms_.Axis(0, count));
    const TermId never = terms_.ValueOf(count);
    const TermId stops = terms_.Truth(Stack(graph_.tensors[*stop_]).term());
    const TermId first_stop =
        lowering_.Fold({count}, AxisBit(0), Monoid::kMin, {terms_.Select(stops, time, never)})[0];
    const TermId final_step =
        terms_.Apply(Op::kMinimum, {first_stop, terms_.ValueOf(Index(bound_ - 1) - first)});

    Point source = terms_.Axes(init_.shape);
    source.insert(source.begin(), terms_.Clamp(final_step, count));
    return {lowering_.Select(terms_.Apply(Op::kLe, {time, first_stop}), rows, Zeros(rows.shape)),
            lowering_.Reindex(Stack(graph_.tensors[next_]), init_.shape, source),
            terms_.Apply(Op::kLt, {first_stop, never})};
  }

  Steps LowerOneStep(const Tensor& carry, const Index& step) {
    LowerBody(body_, carry, step, /*eagerly_inline=*/false);
    lowering_.steps = 1;
    return {Stack(graph_.tensors[row_]), graph_.tensors[next_],
            stop_ ? terms_.Truth(graph_.tensors[*stop_].term()) : Terms::kFalse};
  }

  Tensor Zeros(const Shape& shape) {
    return lowering_.Fill({graph_.graph.TypeOf(row_).dtype, shape}, int64_t{0});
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
    return state;
  }

  Slots LowerAsPlanLoop(const Extent& most_steps) {
    PlanBuilder& plan = lowering_.plan;
    const State carry = NewState(init_);
    const TermId unlimited = terms_.ValueOf(bound_);
    const State limit = NewState({{}, {unlimited}});

    lowering_.sections.emplace_back();
    Extent rounds = plan.CeilDiv(bound_, most_steps);
    std::optional<Steps> round;
    if (most_steps != 1) {
      const Extent count = plan.Min(bound_, most_steps);
      round = LowerInKernel(carry.tensor, terms_.Iteration(rounds) * count, count);
    }
    if (!round) {
      rounds = bound_;
      round = LowerOneStep(carry.tensor, terms_.Iteration(rounds));
    }
    lowering_.sections.back().repeats = rounds;
    Tensor rows = StoreRows(round->rows, rounds);

    std::vector<std::pair<const State*, Tensor>> updates = {{&carry, round->carry}};
    if (stop_) {
      lowering_.sections.back().limit = limit.stores[0].buffer;
      const TermId so_far = terms_.ValueOf(terms_.Iteration(rounds) + 1);
      const TermId wanted = terms_.Select(round->has_stopped, so_far, unlimited);
      updates.push_back(
          {&limit, {{}, {terms_.Apply(Op::kMinimum, {limit.tensor.term(), wanted})}}});
      rows = ZeroFrom(rows, terms_.Apply(Op::kMul, {limit.tensor.term(),
                                                    terms_.ValueOf(round->rows.shape[0])}));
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
    return {rows, carry.tensor};
  }

  // Stores one round's rows, and gives the tensor of all rows.
  Tensor StoreRows(const Tensor& some, const Extent& rounds) {
    Tensor rows{some.shape};
    rows.shape[0] = bound_;
    if (ElementCount(rows.shape) == 0) return Zeros(rows.shape);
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
    return lowering_.Select(ran, lowering_.Reindex(rows, rows.shape, point, ran),
                            Zeros(rows.shape));
  }

  GraphLowering& graph_;
  Lowering& lowering_;
  Terms& terms_;
  const ValueId scan_;
  const Node& node_;
  const Extent bound_;
  const Tensor init_;
  ValueId next_ = 0;
  ValueId row_ = 0;
  std::optional<ValueId> stop_;
  std::set<ValueId> body_;
};

}  // namespace

std::array<Tensor, 2> LowerRecurrence(GraphLowering& graph, ValueId scan) {
  return Recurrence(graph, scan).Lower();
}

}  // namespace kiln
