#include "kiln/codegen/lower/attention.h"

#include <algorithm>
#include <map>
#include <memory>
#include <set>

#include "kiln/codegen/match/softmax.h"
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
      uses, [&](const auto& use) { return lowering.facts.uses[use.first].count == use.second; });
}

class AttentionMatcher {
 public:
  AttentionMatcher(GraphLowering& graph, ValueId value, const Stage& product)
      : graph_(graph),
        terms_(graph.lowering.terms),
        producers_(graph.lowering.producers()),
        value_(value),
        product_(product),
        key_slot_(static_cast<int>(product.shape.size()) - 1),
        inline_maps_(terms_, {.load = [this](TermId load) { return Inlined(load); }}) {}

  std::optional<Stage> Match() {
    const DType dtype = terms_[product_.values[0]].dtype;
    if (!IsFloat(dtype)) return std::nullopt;
    TermId weight = Narrowest(terms_, producers_.Open(product_.values[0]));
    const DType weight_type = terms_[weight].dtype;
    if (IsNarrow(weight_type)) {
      if (SizeOf(weight_type) == 1 || terms_[weight].kind != TermKind::kCast) return std::nullopt;
      weight = terms_[weight].operands[0];
    }
    const std::optional<Exponentials> softmax = MatchSoftmax(producers_, weight, product_.shape);
    if (!softmax || softmax->axes != AxisBit(key_slot_)) return std::nullopt;
    const TermId score = inline_maps_(softmax->x);
    if (terms_.Cost({&score, 1}) > kLargestScoreCost) return std::nullopt;
    for (const TermId load : terms_.Find({&score, 1}, TermKind::kLoad)) {
      if (terms_[load].dtype != dtype) continue;
      if (std::optional<Stage> stage = Around(load, score, weight_type)) return stage;
    }
    return std::nullopt;
  }

 private:
  using Producer = Producers::Producer;

  // Undoes the storing of a value that is as large as the weights, or is made from positions.
  TermId Inlined(TermId load) {
    if (!Varies(load, key_slot_) || inlined_ == kMostInlinedMaps) return load;
    const std::optional<Producer> source = producers_.Of(load);
    if (!source || source->stage->kind != Stage::Kind::kMap) return load;
    const std::vector<TermId>& values = source->stage->values;
    if (terms_.AxesOf(load) != terms_.AxesOf(product_.values[0]) &&
        !terms_.Find(values, TermKind::kLoad).empty()) {
      return load;
    }
    ++inlined_;
    return inline_maps_(producers_.ValueAt(*source, values[0]));
  }

  bool Varies(TermId term, int slot) const { return (terms_.AxesOf(term) & AxisBit(slot)) != 0; }

  // Attention, if `load` is that of the queries times the keys.
  std::optional<Stage> Around(TermId load, TermId score, DType weight_type) {
    std::optional<Producer> source = producers_.Of(load);
    if (!source || source->stage->kind == Stage::Kind::kMap) return std::nullopt;
    const Stage& scores = *source->stage;
    const Graph& graph = graph_.graph;
    if (graph.NodeOf(scores.origin).op != Op::kMatMul ||
        !FlowsOnlyInto(graph_, scores.origin, value_)) {
      return std::nullopt;
    }
    // A product that the target refused is a fold.
    std::optional<Producers::Pair> factors = producers_.Binary(scores.values[0], Op::kMul);
    if (scores.kind == Stage::Kind::kCustom) {
      if (scores.values.size() != 2) return std::nullopt;
      factors = {scores.values[0], scores.values[1]};
    }
    if (!factors) return std::nullopt;
    source->point.back() = terms_.Axis(key_slot_ + 1, scores.shape.back());
    TermId queries = producers_.ValueAt(*source, factors->first);
    TermId keys = producers_.ValueAt(*source, factors->second);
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
  const Producers producers_;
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
