#include "kiln/codegen/lower/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <memory>
#include <ranges>
#include <set>

#include "kiln/codegen/product/algorithms.h"

namespace kiln {
namespace {

constexpr int kMostInlinedMaps = 8;
constexpr int kLargestScoreCost = 400;

// Whether all that is computed from `source` goes into the first operand of `sink`.
bool FlowsOnlyInto(const GraphLowering& lowering, ValueId source, ValueId sink) {
  const Graph& graph = lowering.graph;
  const ValueId last = graph.NodeOf(sink).operands[0];
  std::set<ValueId> ancestors;
  for (std::vector<ValueId> pending = {last}; !pending.empty();) {
    const ValueId value = pending.back();
    pending.pop_back();
    if (value <= source || !ancestors.insert(value).second) continue;
    std::ranges::copy(graph.NodeOf(value).operands, std::back_inserter(pending));
  }
  std::map<ValueId, int> uses = {{source, 0}};
  for (const ValueId value : ancestors) {
    for (const ValueId operand : graph.NodeOf(value).operands) {
      if (!uses.contains(operand)) continue;
      ++uses[operand];
      uses.try_emplace(value);
    }
  }
  ++uses[last];
  return std::ranges::all_of(
      uses, [&](const auto& use) { return lowering.facts.uses[use.first] == use.second; });
}

// Its first total is the maximum, and its second the sum.
bool IsOnlineSoftmax(const Stage& stage) {
  return stage.kind == Stage::Kind::kFold && stage.monoid == Monoid::kScaledSum;
}

class AttentionMatcher {
 public:
  AttentionMatcher(GraphLowering& graph, ValueId value, const Stage& product)
      : graph_(graph),
        terms_(graph.lowering.terms),
        value_(value),
        product_(product),
        key_slot_(static_cast<int>(product.shape.size()) - 1),
        inline_maps_(terms_, {.load = [this](TermId load) { return Inlined(load); }}) {}

  std::optional<Stage> Match() {
    const DType dtype = terms_[product_.values[0]].dtype;
    if (!IsFloat(dtype)) return std::nullopt;
    TermId weight = graph_.lowering.Stored(inline_maps_(product_.values[0]));
    const DType weight_type = terms_[weight].dtype;
    if (IsNarrow(weight_type)) {
      if (SizeOf(weight_type) == 1 || terms_[weight].kind != TermKind::kCast) return std::nullopt;
      weight = terms_[weight].operands[0];
    }
    const std::optional<TermId> score = SoftmaxOperand(weight);
    if (!score || terms_.Cost({&*score, 1}) > kLargestScoreCost) return std::nullopt;
    for (const TermId load : terms_.Find({&*score, 1}, TermKind::kLoad)) {
      if (terms_[load].dtype != dtype) continue;
      if (std::optional<Stage> stage = Around(load, *score, weight_type)) return stage;
    }
    return std::nullopt;
  }

 private:
  using Pair = std::array<TermId, 2>;

  // The stage that wrote all of a load's buffer, and its point that gave the element.
  struct Source {
    const Stage* stage;
    Point point;
  };

  std::optional<Source> SourceOf(TermId id) {
    const Term& load = terms_[id];
    const PlanBuilder& plan = graph_.lowering.plan;
    if (load.kind != TermKind::kLoad || load.operands[0] != Terms::kTrue || plan.IsInput(load.id)) {
      return std::nullopt;
    }
    for (const Stage& stage : graph_.lowering.sections.back().stages | std::views::reverse) {
      const std::vector<Store>& writes = stage.totals.empty() ? stage.stores : stage.totals;
      const bool is_single = writes.size() == 1 || IsOnlineSoftmax(stage);
      if (!is_single || writes[0].buffer != load.id) continue;
      Shape kept = stage.shape;
      for (size_t slot = 0; slot < kept.size(); ++slot) {
        if ((stage.folded & AxisBit(slot)) != 0) kept[slot] = 1;
      }
      if (ElementCount(kept) != plan.ElementsOf(load.id) ||
          writes[0].offset != Dot(terms_.Axes(kept), DenseStrides(kept))) {
        break;
      }
      return Source{&stage, terms_.Digits(load.index, kept)};
    }
    return std::nullopt;
  }

  TermId ValueAt(const Source& source, TermId value) {
    return Rewriter(terms_, Substitution::Of(source.point))(value);
  }

  // Undoes the storing of a value that is as large as the weights, or is made from positions.
  TermId Inlined(TermId load) {
    if (!Varies(load, key_slot_) || inlined_ == kMostInlinedMaps) return load;
    const std::optional<Source> source = SourceOf(load);
    if (!source || source->stage->kind != Stage::Kind::kMap) return load;
    const std::vector<TermId>& values = source->stage->values;
    if (terms_.AxesOf(load) != terms_.AxesOf(product_.values[0]) &&
        !terms_.Find(values, TermKind::kLoad).empty()) {
      return load;
    }
    ++inlined_;
    return inline_maps_(ValueAt(*source, values[0]));
  }

  bool Varies(TermId term, int slot) const { return (terms_.AxesOf(term) & AxisBit(slot)) != 0; }

  // What the term is the fold of, along all the keys.
  std::optional<TermId> Folded(TermId total, Monoid monoid) {
    std::optional<Source> source = Varies(total, key_slot_) ? std::nullopt : SourceOf(total);
    if (!source) return std::nullopt;
    const Stage& fold = *source->stage;
    const size_t slot = std::countr_zero(fold.folded);
    if (fold.kind != Stage::Kind::kFold || fold.monoid != monoid ||
        !std::has_single_bit(fold.folded) || fold.shape[slot] != product_.shape.back()) {
      return std::nullopt;
    }
    source->point[slot] = terms_.Axis(key_slot_, fold.shape[slot]);
    return inline_maps_(ValueAt(*source, fold.values[0]));
  }

  // The operands, if the term is that op. One alone comes twice.
  std::optional<Pair> OperandsOf(std::optional<TermId> id, Op op) const {
    if (!id) return std::nullopt;
    const Term& term = terms_[*id];
    const bool matches = (term.kind == TermKind::kApply && term.op == op) ||
                         (term.kind == TermKind::kSoftExp && op == Op::kExp);
    return matches ? std::optional(Pair{term.operands.front(), term.operands.back()})
                   : std::nullopt;
  }

  std::optional<TermId> OperandOf(std::optional<TermId> id, Op op) const {
    const std::optional<Pair> operands = OperandsOf(id, op);
    return operands ? std::optional((*operands)[0]) : std::nullopt;
  }

  // As OperandsOf(), for a difference that may also be spelled a + -b.
  std::optional<Pair> Difference(std::optional<TermId> id) const {
    if (const std::optional<Pair> sum = OperandsOf(id, Op::kAdd)) {
      for (const int side : {0, 1}) {
        if (const auto b = OperandOf((*sum)[side], Op::kNeg)) return Pair{(*sum)[1 - side], *b};
      }
    }
    return OperandsOf(id, Op::kSub);
  }

  bool IsConstant(TermId term, double value) const {
    const std::optional<Number> number = terms_.AsConstant(term);
    return number && ToDouble(*number) == value;
  }

  // The x of exp(x - highest) / sum, if `highest` and `sum` are those of a softmax.
  std::optional<TermId> Checked(const std::optional<Pair>& centred, std::optional<TermId> sum) {
    if (!centred || !sum) return std::nullopt;
    auto [x, highest] = *centred;
    // A long softmax has one fold for both, and adds highest - highest to its sum.
    if (const std::optional<Pair> parts = OperandsOf(sum, Op::kAdd);
        parts && Difference((*parts)[1]) == Pair{highest, highest}) {
      if (Folded(highest, Monoid::kScaledSum) == x) return x;
    }
    if (Difference(OperandOf(Folded(*sum, Monoid::kAdd), Op::kExp)) != centred) {
      return std::nullopt;
    }
    if (const std::optional<Pair> both = OperandsOf(highest, Op::kMaximum)) {
      for (const int side : {0, 1}) {
        if (IsConstant((*both)[side], -HUGE_VAL)) highest = (*both)[1 - side];
      }
    }
    return Folded(highest, Monoid::kMax) == x ? std::optional(x) : std::nullopt;
  }

  std::optional<TermId> SoftmaxOperand(TermId weight) {
    const auto centred = [&](TermId exp) { return Difference(OperandOf(exp, Op::kExp)); };
    if (const std::optional<Pair> quotient = OperandsOf(weight, Op::kDiv)) {
      return Checked(centred((*quotient)[0]), (*quotient)[1]);
    }
    const std::optional<Pair> factors = OperandsOf(weight, Op::kMul);
    const std::optional<Pair> exponent = centred(weight);
    const std::optional<Pair> log_sum =
        exponent ? OperandsOf((*exponent)[1], Op::kAdd) : std::nullopt;
    for (const int side : {0, 1}) {
      std::optional<TermId> x;
      if (factors) x = Checked(centred((*factors)[side]), Inverted((*factors)[1 - side]));
      if (log_sum) {
        x = Checked(Pair{(*exponent)[0], (*log_sum)[side]},
                    OperandOf((*log_sum)[1 - side], Op::kLog));
      }
      if (x) return x;
    }
    if (!exponent) return std::nullopt;
    return Checked(Difference((*exponent)[0]), OperandOf((*exponent)[1], Op::kLog));
  }

  std::optional<TermId> Inverted(TermId term) const {
    const std::optional<Pair> quotient = OperandsOf(term, Op::kDiv);
    return quotient && IsConstant((*quotient)[0], 1) ? (*quotient)[1] : OperandOf(term, Op::kRecip);
  }

  // Attention, if `load` is that of the queries times the keys.
  std::optional<Stage> Around(TermId load, TermId score, DType weight_type) {
    std::optional<Source> source = SourceOf(load);
    if (!source || source->stage->kind == Stage::Kind::kMap) return std::nullopt;
    const Stage& scores = *source->stage;
    const Graph& graph = graph_.graph;
    if (graph.NodeOf(scores.origin).op != Op::kMatMul ||
        !FlowsOnlyInto(graph_, scores.origin, value_)) {
      return std::nullopt;
    }
    // A product that the target refused is a fold.
    std::optional<Pair> factors = OperandsOf(scores.values[0], Op::kMul);
    if (scores.kind == Stage::Kind::kCustom) {
      if (scores.values.size() != 2) return std::nullopt;
      factors = {scores.values[0], scores.values[1]};
    }
    if (!factors) return std::nullopt;
    source->point.back() = terms_.Axis(key_slot_ + 1, scores.shape.back());
    TermId queries = ValueAt(*source, (*factors)[0]);
    TermId keys = ValueAt(*source, (*factors)[1]);
    if (Varies(queries, key_slot_)) std::swap(queries, keys);
    if (Varies(queries, key_slot_) || Varies(keys, key_slot_ - 2)) return std::nullopt;

    const Term& product = terms_[load];
    const TermId result = terms_.Result(product.id, product.dtype, product.index);
    Rewriter to_result(terms_, {.load = [&](TermId each) { return each == load ? result : each; }});
    Stage stage{.kind = Stage::Kind::kCustom,
                .shape = product_.shape,
                .folded = AxisBit(key_slot_) | AxisBit(key_slot_ + 1),
                .values = {queries, keys, to_result(score), product_.values[1]},
                .algorithm = std::make_shared<AttentionAlgorithm>(product.id, weight_type)};
    stage.shape.push_back(scores.shape.back());
    // Its own result must not be read from memory as well, at another place.
    if (std::ranges::binary_search(Reads(terms_, stage), product.id)) return std::nullopt;
    return stage;
  }

  GraphLowering& graph_;
  Terms& terms_;
  const ValueId value_;
  const Stage& product_;
  const int key_slot_;
  Rewriter inline_maps_;
  int inlined_ = 0;
};

}  // namespace

std::optional<Stage> MatchAttention(GraphLowering& graph, ValueId value, const Stage& product) {
  return AttentionMatcher(graph, value, product).Match();
}

}  // namespace kiln
