#include "kiln/codegen/match/attention.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "kiln/codegen/match/softmax.h"
#include "kiln/codegen/product/algorithms.h"

namespace kiln {
namespace {

constexpr int kMostInlinedMaps = 24;
constexpr int kLargestScoreCost = 600;
constexpr size_t kMostScores = 2;

using Pair = Producers::Pair;

// The operands of a product, which is a fold if the target refused it.
std::optional<Pair> FactorsOf(const Producers& producers, const Stage& stage) {
  if (stage.shape.size() < 3 || stage.folded != AxisBit(stage.shape.size() - 1) ||
      !IsFloat(producers.terms[stage.values[0]].dtype)) {
    return std::nullopt;
  }
  if (ProductAlgorithm::IsPlain(stage)) {
    return Pair{stage.values[0], stage.values[1]};
  }
  if (stage.kind != Stage::Kind::kFold || stage.monoid != Monoid::kAdd) return std::nullopt;
  return producers.Binary(stage.values[0], Op::kMul);
}

// The shape has the batch axes, the queries, the values' width and the keys.
class Matcher {
 public:
  Matcher(const Producers& producers, Shape shape, const Pair& factors)
      : terms_(producers.terms),
        producers_(producers),
        shape_(std::move(shape)),
        weights_(factors.first),
        values_(factors.second),
        dtype_(terms_[weights_].dtype),
        key_slot_(static_cast<int>(shape_.size()) - 1),
        inline_maps_(terms_, {.load = [this](TermId load) { return Inlined(load); }}) {}

  std::optional<FusedProduct> Match() {
    if (Varies(weights_, key_slot_ - 1) || Varies(values_, key_slot_ - 2) ||
        !Varies(weights_, key_slot_) || Faults(values_)) {
      return std::nullopt;
    }
    if (std::optional<FusedProduct> attention = AsAttention()) return attention;
    return AsChain();
  }

 private:
  // A load of queries times keys.
  struct Score {
    TermId load;
    TermId result;
    TermId queries;
    TermId keys;
    Extent depth;
  };

  // A softmax, and the multiple of it that is a weight.
  struct Weighting {
    Exponentials exponentials;
    TermId softmax;
    TermId weight;
  };

  bool Varies(TermId term, int slot) const { return (terms_.AxesOf(term) & AxisBit(slot)) != 0; }
  bool Uses(TermId term, TermId part) const {
    return std::ranges::count(terms_.Find({&term, 1}, terms_[part].kind), part) > 0;
  }
  bool Faults(TermId term) const { return !terms_.Find({&term, 1}, TermKind::kCheck).empty(); }

  // Undoes the storing of a value that is as large as the weights, or is made from positions.
  TermId Inlined(TermId load) {
    if (!Varies(load, key_slot_) || inlined_ == kMostInlinedMaps) return load;
    const std::optional<Producers::Producer> source = producers_.Of(load);
    if (!source || source->stage->kind != Stage::Kind::kMap) return load;
    const std::vector<TermId>& values = source->stage->values;
    const bool is_square = Varies(load, key_slot_ - 2) && IsMadeOfLines(values[0]);
    if (terms_.AxesOf(load) != terms_.AxesOf(weights_) && !is_square &&
        !terms_.Find(values, TermKind::kLoad).empty()) {
      return load;
    }
    ++inlined_;
    return inline_maps_(producers_.ValueAt(*source, values[0]));
  }

  // Whether all that a value loads is much smaller than itself, as with a mask of documents.
  bool IsMadeOfLines(TermId value) const {
    return std::ranges::none_of(terms_.Find({&value, 1}, TermKind::kLoad), [&](TermId load) {
      return terms_.AxesOf(load) == terms_.AxesOf(value);
    });
  }

  // Looks through what only scales weights, as dropout does. A select will not do, since it would
  // hide the NaN of a row that sees nothing.
  std::optional<Weighting> FindSoftmax(TermId id, int depth) {
    if (const std::optional<Exponentials> found = MatchSoftmax(producers_, id, shape_)) {
      return Weighting{*found, id, id};
    }
    Term term = terms_[producers_.Open(id)];
    const auto is_linear_in = [&](size_t i) {
      if (term.kind == TermKind::kCast) return IsFloat(term.dtype) && SizeOf(term.dtype) > 1;
      return term.kind == TermKind::kApply &&
             (term.op == Op::kMul || (term.op == Op::kDiv && i == 0));
    };
    for (size_t i = 0; depth > 0 && i < term.operands.size(); ++i) {
      std::optional<Weighting> found =
          is_linear_in(i) ? FindSoftmax(term.operands[i], depth - 1) : std::nullopt;
      if (!found) continue;
      for (size_t j = 0; j < term.operands.size(); ++j) {
        term.operands[j] = j == i ? found->weight : inline_maps_(term.operands[j]);
        if (j != i && Uses(term.operands[j], found->softmax)) return std::nullopt;
      }
      found->weight = terms_.Make(std::move(term));
      return found;
    }
    return std::nullopt;
  }

  std::optional<FusedProduct> AsAttention() {
    constexpr int kMostFactors = 6;
    TermId weight = Narrowest(terms_, producers_.Open(weights_));
    const DType weight_type = terms_[weight].dtype;
    if (IsNarrow(weight_type)) {
      if (SizeOf(weight_type) == 1 || terms_[weight].kind != TermKind::kCast) return std::nullopt;
      weight = terms_[weight].operands[0];
    }
    const std::optional<Weighting> found = FindSoftmax(weight, kMostFactors);
    if (!found || found->exponentials.axes != AxisBit(key_slot_) ||
        terms_[found->softmax].dtype != dtype_) {
      return std::nullopt;
    }
    const TermId score = inline_maps_(found->exponentials.x);
    const std::vector<Score> scores = ScoresIn(score, 1);
    if (scores.empty()) return std::nullopt;
    const auto& [load, result, queries, keys, depth] = scores[0];
    const TermId multiple = Rewriter(terms_, {.terms = {{found->softmax, result}}})(found->weight);
    if (!ScoresIn(multiple, 1).empty()) return std::nullopt;
    FusedProduct fused = Around(scores);
    fused.stage.values = {queries, keys, Rewriter(terms_, {.terms = {{load, result}}})(score),
                          values_, multiple};
    fused.stage.algorithm = std::make_shared<AttentionAlgorithm>(terms_[load].id, weight_type);
    fused.highest = found->exponentials.highest;
    return fused;
  }

  std::optional<FusedProduct> AsChain() {
    const TermId weight = inline_maps_(weights_);
    const std::vector<Score> scores = ScoresIn(weight, kMostScores);
    if (scores.empty() || Faults(weight)) return std::nullopt;
    FusedProduct fused = Around(scores);
    Substitution results;
    for (const Score& score : scores) {
      results.terms[score.load] = score.result;
      fused.stage.values.insert(fused.stage.values.end(),
                                {score.queries, score.keys, score.result});
    }
    const TermId of_results = Rewriter(terms_, std::move(results))(weight);
    if (!HasExponential(of_results)) return std::nullopt;
    fused.stage.values.insert(fused.stage.values.end(), {of_results, values_});
    fused.stage.algorithm = std::make_shared<ChainAlgorithm>();
    return fused;
  }

  bool HasExponential(TermId weight) const {
    bool found = false;
    terms_.Walk({&weight, 1}, [&](TermId id) {
      found =
          found || (IsExponential(terms_[id]) && !terms_.Find({&id, 1}, TermKind::kResult).empty());
      return !found;
    });
    return found;
  }

  FusedProduct Around(std::span<const Score> scores) const {
    FusedProduct fused{
        {.kind = Stage::Kind::kCustom, .shape = shape_, .folded = AxisBit(key_slot_)}};
    for (const Score& score : scores) {
      fused.stage.folded |= AxisBit(fused.stage.shape.size());
      fused.stage.shape.push_back(score.depth);
      fused.scores.insert(terms_[score.load].id);
    }
    return fused;
  }

  // The first few, each with its depth in a slot of its own.
  std::vector<Score> ScoresIn(TermId term, size_t most) const {
    std::vector<Score> scores;
    if (terms_.Cost({&term, 1}) > kLargestScoreCost) return scores;
    for (const TermId id : terms_.Find({&term, 1}, TermKind::kLoad)) {
      const Term& load = terms_[id];
      std::optional<Producers::Producer> source = producers_.Of(id);
      const std::optional<Pair> factors =
          source ? FactorsOf(producers_, *source->stage) : std::nullopt;
      if (!factors || load.dtype != dtype_ || scores.size() == most) continue;
      const Extent& depth = source->stage->shape.back();
      source->point.back() = terms_.Axis(key_slot_ + 1 + std::ssize(scores), depth);
      TermId queries = producers_.ValueAt(*source, factors->first);
      TermId keys = producers_.ValueAt(*source, factors->second);
      if (Varies(queries, key_slot_)) std::swap(queries, keys);
      if (Varies(queries, key_slot_) || Varies(keys, key_slot_ - 2) || !Varies(keys, key_slot_) ||
          Faults(queries) || Faults(keys)) {
        continue;
      }
      scores.push_back({id, terms_.Result(load.id, load.dtype, load.index), queries, keys, depth});
    }
    return scores;
  }

  Terms& terms_;
  const Producers& producers_;
  const Shape shape_;
  const TermId weights_;
  const TermId values_;
  const DType dtype_;
  const int key_slot_;
  Rewriter inline_maps_;
  int inlined_ = 0;
};

}  // namespace

std::optional<FusedProduct> MatchAttention(const Producers& producers, const Stage& product) {
  const std::optional<Pair> factors = FactorsOf(producers, product);
  if (!factors) return std::nullopt;
  if (auto fused = Matcher(producers, product.shape, *factors).Match()) return fused;

  Terms& terms = producers.terms;
  const int rows = static_cast<int>(product.shape.size()) - 3;
  Shape shape = product.shape;
  std::swap(shape[rows], shape[rows + 1]);
  Point point = terms.Axes(shape);
  std::swap(point[rows], point[rows + 1]);
  Rewriter transpose(terms, Substitution::Of(point));
  std::optional<FusedProduct> fused =
      Matcher(producers, shape, {transpose(factors->second), transpose(factors->first)}).Match();
  if (fused) fused->is_transposed = true;
  return fused;
}

}  // namespace kiln
