#include "kiln/codegen/match/attention.h"

#include <algorithm>
#include <map>
#include <utility>

#include "kiln/codegen/choose/rewrites.h"
#include "kiln/codegen/match/softmax.h"
#include "kiln/codegen/product/algorithms.h"
#include "kiln/codegen/rewrite/passes.h"

namespace kiln {
namespace {

// What stands in for one product, if no stage then needs its scores.
struct Fusion {
  Stage stage;
  std::optional<Stage> transpose;  // A map from the stage's result to the product's.
  std::set<BufferId> scores;
};
using Fusions = std::map<size_t, Fusion>;  // By the product's position.

bool IsChain(const Stage& stage) {
  return dynamic_cast<const ChainAlgorithm*>(stage.algorithm.get()) != nullptr;
}

// Whether the offset is a sum of axes that reaches each of so many elements.
bool Covers(const Terms& terms, Index offset, const Extent& elements) {
  Extent covered = 1;
  while (!offset.addends.empty()) {
    const auto next = std::ranges::find(offset.addends, covered, &Index::Addend::weight);
    if (next == offset.addends.end() || terms[next->atom].kind != TermKind::kAxis) return false;
    covered *= terms[next->atom].extent;
    offset.addends.erase(next);
  }
  return offset.constant == 0 && covered == elements;
}

class Fuser {
 public:
  Fuser(LoweredProgram& program, size_t section)
      : program_(program),
        terms_(program.terms),
        plan_(program.plan),
        section_(section),
        stages_(program.sections[section].stages),
        may_reorder_(MayReorder(program.sections[section])) {}

  void Run() {
    for (size_t i = 0; i < stages_.size(); ++i) Match(i);
    while (!fusions_.empty()) {
      LoweredProgram trial = program_;
      std::vector<Stage>& stages = trial.sections[section_].stages;
      stages = Fused();
      if (may_reorder_ && !PutWritersFirst(terms_, stages)) {
        // Attention's own operands need its softmax's folds.
        for (auto& [position, fusion] : fusions_) fusion.stage.stores.clear();
        absorbed_.clear();
        continue;
      }
      if (DropWasted(trial)) continue;
      stages_ = std::move(stages);
      return Finish();
    }
  }

 private:
  void Match(size_t position) {
    const Stage& product = stages_[position];
    const Producers producers(terms_, plan_, std::span(stages_).first(position));
    std::optional<FusedProduct> fused = MatchAttention(producers, product);
    const auto is_score = [&](const auto& earlier) {
      return fused->scores.contains(stages_[earlier.first].totals[0].buffer);
    };
    if (!fused || std::ranges::any_of(fusions_, is_score)) return;
    Stage& stage = fused->stage;
    const bool is_taken =
        IsChain(stage)
            ? IsWorthChaining(plan_, stage) && ChainAlgorithm::Takes(terms_, plan_, stage)
            : static_cast<const AttentionAlgorithm&>(*stage.algorithm).Takes(terms_, plan_, stage);
    if (!is_taken) return;
    stage.origin = product.origin;
    stage.totals = product.totals;
    if (fused->highest && may_reorder_) AbsorbFolds(producers, *fused->highest, stage);
    Fusion fusion{.scores = fused->scores};
    if (fused->is_transposed) fusion.transpose = TransposeInto(product, stage);
    fusion.stage = std::move(stage);
    fusions_.emplace(position, std::move(fusion));
  }

  // Gives the stage a buffer of its own.
  Stage TransposeInto(const Stage& product, Stage& stage) {
    const size_t rank = product.shape.size() - 1;
    const Shape shape(product.shape.begin(), product.shape.end() - 1);
    const Shape turned(stage.shape.begin(), stage.shape.begin() + std::ssize(shape));
    const DType dtype = plan_.ElementType(product.totals[0].buffer);
    const BufferId buffer = plan_.AddTemporary(dtype, ElementCount(shape));
    stage.totals = {{buffer, DenseOffset(terms_, turned)}};
    Point point = terms_.Axes(shape);
    std::swap(point[rank - 2], point[rank - 1]);
    return {.shape = shape,
            .values = {terms_.Load(buffer, dtype, Dot(point, DenseStrides(turned)))},
            .stores = product.totals,
            .origin = product.origin};
  }

  // Attention finds each row's largest score and total weight anyway, so it stores them for every
  // fold that would have.
  void AbsorbFolds(const Producers& producers, TermId highest, Stage& stage) {
    const Stage& first = *producers.Of(highest)->stage;
    const Index& offset = terms_[highest].index;
    if (!Covers(terms_, offset, plan_.ElementsOf(terms_[highest].id))) return;
    auto algorithm = std::make_shared<AttentionAlgorithm>(
        static_cast<const AttentionAlgorithm&>(*stage.algorithm));
    const auto is_sum = [&](const Stage& fold, size_t position) {
      const Producers earlier(terms_, plan_, std::span(stages_).first(position));
      const auto found = MatchExponentials(earlier, fold.values[0], fold.shape);
      return found && found->shifts_by_highest &&
             algorithm->maxima.contains(terms_[found->highest].id) &&
             terms_[found->highest].index == fold.totals[0].offset;
    };
    for (size_t i = 0; i < stages_.size(); ++i) {
      const Stage& fold = stages_[i];
      if (fold.kind != Stage::Kind::kFold || fold.shape != first.shape ||
          fold.folded != first.folded || absorbed_.contains(i) ||
          plan_.ElementType(fold.totals[0].buffer) != terms_[stage.values[0]].dtype) {
        continue;
      }
      const bool is_maximum = fold.monoid == Monoid::kMax && fold.values == first.values;
      if (!is_maximum && !(fold.monoid == Monoid::kAdd && is_sum(fold, i))) continue;
      if (is_maximum) algorithm->maxima.insert(fold.totals[0].buffer);
      stage.stores.push_back({fold.totals[0].buffer, offset});
      absorbed_.insert(i);
    }
    stage.algorithm = std::move(algorithm);
  }

  std::vector<Stage> Fused() const {
    std::set<BufferId> taken;
    for (const auto& [position, fusion] : fusions_) {
      for (const Store& store : fusion.stage.stores) taken.insert(store.buffer);
    }
    std::vector<Stage> stages;
    for (size_t i = 0; i < stages_.size(); ++i) {
      if (const auto fusion = fusions_.find(i); fusion != fusions_.end()) {
        stages.push_back(fusion->second.stage);
        if (fusion->second.transpose) stages.push_back(*fusion->second.transpose);
      } else if (!absorbed_.contains(i) || !taken.contains(stages_[i].totals[0].buffer)) {
        stages.push_back(stages_[i]);
      }
    }
    return stages;
  }

  // Scores that are stored anyway are not worked out again. Notes what is read.
  bool DropWasted(LoweredProgram trial) {
    RemoveUnusedStages(trial);
    read_.clear();
    for (const Section& section : trial.sections) {
      for (const Stage& stage : section.stages) {
        for (const BufferId buffer : Reads(terms_, stage)) read_.insert(buffer);
      }
    }
    return 0 != std::erase_if(fusions_, [&](const auto& entry) {
             return std::ranges::any_of(entry.second.scores,
                                        [&](BufferId id) { return IsNeeded(id); });
           });
  }

  bool IsNeeded(BufferId buffer) const { return read_.contains(buffer) || plan_.IsOutput(buffer); }

  void Finish() {
    for (Stage& stage : stages_) {
      if (dynamic_cast<const AttentionAlgorithm*>(stage.algorithm.get()) == nullptr) continue;
      std::erase_if(stage.stores, [&](const Store& store) { return !IsNeeded(store.buffer); });
    }
    if (may_reorder_) PairChains();
    std::map<BufferId, Stage> transposes;
    for (const auto& [position, fusion] : fusions_) {
      if (fusion.transpose) transposes[fusion.transpose->stores[0].buffer] = *fusion.transpose;
    }
    InlineMaps(program_, transposes);
  }

  // The gradients of keys and of values share their scores.
  void PairChains() {
    for (size_t i = 0; i < stages_.size(); ++i) {
      for (size_t j = 0; IsChain(stages_[i]) && j < stages_.size(); ++j) {
        if (i == j || !IsChain(stages_[j])) continue;
        std::optional<Stage> both = ChainAlgorithm::Paired(stages_[i], stages_[j]);
        if (!both || !ChainAlgorithm::Takes(terms_, plan_, *both)) continue;
        std::vector<Stage> stages = stages_;
        stages[std::max(i, j)] = *std::move(both);
        stages.erase(stages.begin() + static_cast<ptrdiff_t>(std::min(i, j)));
        if (!PutWritersFirst(terms_, stages)) continue;
        stages_ = std::move(stages);
        return PairChains();
      }
    }
  }

  LoweredProgram& program_;
  Terms& terms_;
  PlanBuilder& plan_;
  const size_t section_;
  std::vector<Stage>& stages_;
  const bool may_reorder_;
  Fusions fusions_;
  std::set<size_t> absorbed_;
  std::set<BufferId> read_;
};

}  // namespace

void FuseAttention(LoweredProgram& program) {
  for (size_t section = 0; section < program.sections.size(); ++section)
    Fuser(program, section).Run();
  RemoveUnusedStages(program);
}

}  // namespace kiln
