// The `scan` op. Where each element of the carry depends only on itself, the loop runs inside a
// kernel and the rest of the body is computed for all steps at once. Otherwise the plan loops.

#include <algorithm>
#include <set>
#include <utility>

#include "kiln/codegen/lower/graph_lowering.h"

namespace kiln {
namespace {

using Slots = std::array<Tensor, 2>;

struct Affine {
  TermId scale;
  TermId offset;
};

// Matches scale * carry + offset, where neither reads the carry's buffer.
std::optional<Affine> MatchAffine(Terms& terms, TermId next, TermId carry) {
  const DType dtype = terms[next].dtype;
  const auto is_free = [&](TermId term) {
    const std::vector<TermId> loads = terms.Find({&term, 1}, TermKind::kLoad);
    return std::ranges::none_of(loads,
                                [&](TermId load) { return terms[load].id == terms[carry].id; });
  };
  const auto other_factor = [&](const Term& product) -> std::optional<TermId> {
    if (product.operands[0] == carry) return product.operands[1];
    return product.operands[1] == carry ? std::optional(product.operands[0]) : std::nullopt;
  };
  const auto scale_of = [&](TermId term) -> std::optional<TermId> {
    if (term == carry) return terms.Constant(dtype, int64_t{1});
    const bool is_product = terms[term].kind == TermKind::kApply && terms[term].op == Op::kMul;
    return is_product ? other_factor(terms[term]) : std::nullopt;
  };

  const Term& root = terms[next];
  std::optional<TermId> scale = scale_of(next);
  TermId offset = terms.Constant(dtype, int64_t{0});
  if (root.kind == TermKind::kMulAdd) {
    scale = other_factor(root);
    offset = root.operands[2];
  } else if (root.kind == TermKind::kApply && (root.op == Op::kAdd || root.op == Op::kSub)) {
    const int side = is_free(root.operands[0]) ? 1 : 0;
    scale = scale_of(root.operands[side]);
    offset = root.operands[1 - side];
    if (scale && root.op == Op::kSub) {
      TermId& subtracted = side == 0 ? offset : *scale;
      subtracted = terms.Apply(Op::kNeg, {subtracted});
    }
  }
  if (!scale || !is_free(*scale) || !is_free(offset)) return std::nullopt;
  return Affine{*scale, offset};
}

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
    std::vector<Stage>& stages = lowering_.sections.back().stages;
    const size_t before = stages.size();
    if (MayRunInKernel()) {
      if (std::optional<Slots> slots = LowerInKernel()) return *std::move(slots);
      stages.resize(before);
      lowering_.ForgetMaterialized();
    }
    return LowerAsPlanLoop();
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
        graph_.tensors[value] = lowering_.Reindex(xs, node.type.shape, source);
      }
    }
    lowering_.origin = scan_;
  }

  bool MayRunInKernel() const {
    if ((1 - bound_).IsNonNegative() || ElementCount(init_.shape) == 0) return false;
    return std::ranges::none_of(body_, [&](ValueId value) {
      const Node& node = graph_.graph.NodeOf(value);
      const bool may_fault = node.op == Op::kGather || node.op == Op::kIndexSelect;
      const bool is_scatter = node.op >= Op::kIndexAdd && node.op <= Op::kScatter;
      // Steps after an early exit are still computed here, and must not fault.
      return is_scatter || node.op == Op::kSort || node.op == Op::kArgsort || (stop_ && may_fault);
    });
  }

  // A chain of dependent steps is the fastest way when there are enough chains to fill the machine.
  bool PrefersParallelTime(const Affine& affine) const {
    constexpr int64_t kShortestParallelTime = 256;
    if ((kShortestParallelTime - bound_).IsNonNegative()) return false;
    const int64_t enough_chains = lowering_.plan.target().is_cuda() ? 8192 : 64;
    if ((enough_chains - 1 - ElementCount(init_.shape)).IsNonNegative()) return true;
    const std::vector<TermId> loads =
        terms_.Find(std::array{affine.scale, affine.offset}, TermKind::kLoad);
    return !loads.empty() && std::ranges::all_of(loads, [&](TermId load) {
      const std::optional<Extent> stride = StrideAlong(terms_, terms_[load].index, kTimeSlot);
      return stride == 1 || (stride == 0 && loads.size() > 1);
    });
  }

  // The stage, as a scan of affine maps where that is faster.
  Stage Parallelized(Stage stage, const Tensor& carry) {
    if (carry.parts.size() != 1) return stage;
    const std::optional<Affine> affine = MatchAffine(terms_, stage.values[0], carry.term());
    if (!affine || !PrefersParallelTime(*affine)) return stage;
    const DType dtype = terms_[carry.term()].dtype;
    stage.kind = Stage::Kind::kScan;
    stage.monoid = Monoid::kAffine;
    stage.exclusive = true;
    stage.values = {affine->scale, affine->offset};
    stage.initial = {terms_.Constant(dtype, int64_t{1}), stage.initial[0]};
    stage.stores = {lowering_.Allocate(dtype, stage.shape, stage.folded), stage.stores[0]};
    stage.totals = {lowering_.Allocate(dtype, stage.shape, 0), stage.totals[0]};
    return stage;
  }

  // Makes time the first axis.
  Tensor Stack(const Tensor& x) {
    Tensor stacked = x;
    stacked.shape.insert(stacked.shape.begin(), bound_);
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

  std::optional<Slots> LowerInKernel() {
    lowering_.steps = bound_;
    const Index time = terms_.Axis(kTimeSlot, bound_);
    Stage stage{.kind = Stage::Kind::kRecurrence,
                .shape = init_.shape,
                .folded = AxisBit(kTimeSlot),
                .initial = init_.parts};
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
    if (!ReadsOnlyItsOwnElement(stage, first_new_stage)) return std::nullopt;
    lowering_.Emit(Parallelized(std::move(stage), carry));

    std::set<ValueId> rest = body_;
    std::erase_if(rest, [&](ValueId value) { return chain.contains(value); });
    LowerBody(rest, carry, time, /*eagerly_inline=*/false);
    const Slots slots = {Stack(graph_.tensors[row_]), last};
    return stop_ ? CutAtFirstStop(slots[0]) : slots;
  }

  Slots CutAtFirstStop(const Tensor& rows) {
    const Index time = terms_.Axis(0, bound_);
    const TermId stops = terms_.Truth(Stack(graph_.tensors[*stop_]).term());
    const TermId candidate = terms_.Select(stops, terms_.ValueOf(time), terms_.ValueOf(bound_ - 1));
    const TermId final_step = lowering_.Fold({bound_}, AxisBit(0), Monoid::kMin, {candidate})[0];

    Point source = terms_.Axes(init_.shape);
    source.insert(source.begin(), terms_.Clamp(final_step, bound_));
    const TermId ran = terms_.Less(0, bound_);
    const Tensor last = lowering_.Reindex(Stack(graph_.tensors[next_]), init_.shape, source, ran);
    const TermId reached = terms_.Apply(Op::kLe, {terms_.ValueOf(time), final_step});
    return {lowering_.Select(reached, rows, Zeros(rows.shape)), lowering_.Select(ran, last, init_)};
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

  Slots LowerAsPlanLoop() {
    const State carry = NewState(init_);
    const State running = NewState(lowering_.Fill({kU8}, int64_t{1}));
    if (stop_) lowering_.running = terms_.Truth(running.tensor.term());
    const TermId is_running = lowering_.running;

    lowering_.sections.push_back({.repeats = bound_});
    const Index step = terms_.Iteration(bound_);
    LowerBody(body_, carry.tensor, step, /*eagerly_inline=*/false);
    const Tensor& row = graph_.tensors[row_];
    const Tensor rows = StoreRow(lowering_.Select(is_running, row, Zeros(row.shape)), step);

    // After a stop the body must not fault, but the carry must still be read, to be kept.
    lowering_.running = Terms::kTrue;
    const auto while_running = [&](ValueId value) {
      const Tensor& x = graph_.tensors[value];
      return lowering_.Reindex(x, x.shape, terms_.Axes(x.shape), is_running);
    };
    std::vector<std::pair<const State*, Tensor>> updates = {
        {&carry, lowering_.Select(is_running, while_running(next_), carry.tensor)}};
    if (stop_) {
      const TermId goes_on = terms_.Not(terms_.Truth(while_running(*stop_).term()));
      updates.push_back({&running, {{}, {terms_.Cast(terms_.And(is_running, goes_on), kU8)}}});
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

  // Stores one step's row, and gives the tensor of all rows.
  Tensor StoreRow(const Tensor& row, const Index& step) {
    Tensor rows{row.shape};
    rows.shape.insert(rows.shape.begin(), bound_);
    if (ElementCount(rows.shape) == 0) return Zeros(rows.shape);
    Point point = terms_.Axes(row.shape);
    point.insert(point.begin(), step);
    Stage stage{.shape = row.shape, .values = row.parts};
    for (const TermId part : row.parts) {
      const Store whole = lowering_.Allocate(terms_[part].dtype, rows.shape, 0);
      stage.stores.push_back({whole.buffer, Dot(point, DenseStrides(rows.shape))});
      rows.parts.push_back(lowering_.LoadFrom(whole));
    }
    lowering_.Emit(std::move(stage));
    return rows;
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
