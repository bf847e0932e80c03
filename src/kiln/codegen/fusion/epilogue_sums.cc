#include "kiln/codegen/fusion/epilogue_sums.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "kiln/codegen/choose/rewrites.h"
#include "kiln/codegen/product/algorithms.h"

namespace kiln {
namespace {

// The kernel's one fold, if that is a plain sum and is all that it sweeps.
Stage* LoneSum(const Terms& terms, FusedKernel& kernel) {
  if (kernel.sweeps.size() != 1 || kernel.sweeps[0].stages.size() != 1) return nullptr;
  Stage& fold = kernel.sweeps[0].stages[0];
  const bool is_sum = fold.kind == Stage::Kind::kFold && fold.monoid == Monoid::kAdd &&
                      fold.folded == AxisBit(kColumnSlot) && fold.values.size() == 1;
  return is_sum && terms[fold.values[0]].dtype == kF32 ? &fold : nullptr;
}

class Summer {
 public:
  Summer(Terms& terms, PlanBuilder& plan, std::vector<FusedKernel>& kernels)
      : terms_(terms), plan_(plan), kernels_(kernels) {}

  // Gives the buffers that some kernel no longer reads.
  std::set<BufferId> Run() {
    for (size_t i = 0; i < kernels_.size(); ++i) {
      if (Stage* fold = LoneSum(terms_, kernels_[i])) Start(kernels_[i], *fold);
      for (const Stage* stage : kernels_[i].Stages()) {
        for (const Store& store : stage->Writes()) writer_[store.buffer] = i;
      }
    }
    return spared_;
  }

 private:
  void Start(FusedKernel& kernel, Stage& fold) {
    std::optional<size_t> last;
    const std::vector<BufferId> reads = Reads(terms_, fold);
    for (const BufferId buffer : reads) {
      if (writer_.contains(buffer)) last = std::max(last, std::optional(writer_[buffer]));
    }
    if (!last || !kernels_[*last].custom || !SumsInEpilogue(terms_, plan_, *kernels_[*last].custom))
      return;
    FusedKernel& product = kernels_[*last];
    const Shape& shape = product.custom->shape;
    const Extent& columns = shape[shape.size() - 2];
    const Extent rows = *DivideExactly(product.rows(), columns);
    const Point place = terms_.Digits(terms_.Axis(kRowSlot, product.rows()), {rows, columns});
    for (const int slot : {kNSlot, kMSlot}) {
      const auto [kept, summed] = slot == kNSlot ? std::pair(0, 1) : std::pair(1, 0);
      const Shape sides{rows, columns};
      // Groups of rows start anywhere, and so would cut the runs.
      const bool has_runs =
          shape[shape.size() - 3 + summed].KnownFactor() % kSummedRun == 0 &&
          (slot == kNSlot || ProductAlgorithm::Of(*product.custom)->grouped_slot != kMSlot);
      if (!has_runs || fold.shape != Shape{sides[kept], sides[summed]}) continue;
      const std::optional<TermId> value =
          InEpilogue(product, *last, fold.values[0], {place[kept], place[summed]});
      if (!value) continue;
      std::vector epilogue{*value};
      for (const Stage& map : product.row_stages)
        epilogue.insert(epilogue.end(), map.values.begin(), map.values.end());
      if (!HasTimeToSum(terms_, *product.custom, epilogue)) return;
      const Extent runs = *DivideExactly(sides[summed], kSummedRun);
      const BufferId sums = plan_.AddTemporary(kF32, runs * sides[kept]);
      const Index offset = terms_.FloorDiv(place[summed], kSummedRun) * sides[kept] + place[kept];
      product.row_stages.push_back({.kind = Stage::Kind::kFold,
                                    .shape = {product.rows(), 1},
                                    .folded = AxisBit(slot),
                                    .values = {*value},
                                    .totals = {{sums, offset}},
                                    .origin = fold.origin});
      kernel.sweeps[0].length = fold.shape[kColumnSlot] = runs;
      fold.values = {terms_.Load(
          sums, kF32,
          terms_.Axis(kColumnSlot, runs) * sides[kept] + terms_.Axis(kRowSlot, sides[kept]))};
      spared_.insert(reads.begin(), reads.end());
      return;
    }
  }

  // The value at that row and column of the fold, if the epilogue has all it needs at hand.
  std::optional<TermId> InEpilogue(const FusedKernel& product, size_t position, TermId value,
                                   const Point& there) {
    const Index own = terms_.Axis(kRowSlot, product.rows());
    Substitution at_hand;
    for (const Store& total : product.custom->totals) {
      at_hand.terms[terms_.Load(total.buffer, kF32, own)] = terms_.Result(total.buffer, kF32, own);
    }
    for (const Stage& map : product.row_stages) {
      for (size_t i = 0; i < map.stores.size(); ++i) {
        const auto& [buffer, offset, needed] = map.stores[i];
        at_hand.terms[terms_.Load(buffer, plan_.ElementType(buffer), offset)] = map.values[i];
      }
    }
    value = Rewriter(terms_, Substitution::Of(there))(value);
    value = Rewriter(terms_, std::move(at_hand))(value);
    const bool waits = std::ranges::any_of(Reads(terms_, {.values = {value}}), [&](BufferId id) {
      return writer_.contains(id) && writer_[id] == position;
    });
    return waits ? std::nullopt : std::optional(value);
  }

  Terms& terms_;
  PlanBuilder& plan_;
  std::vector<FusedKernel>& kernels_;
  std::map<BufferId, size_t> writer_;
  std::set<BufferId> spared_;
};

}  // namespace

void SumInEpilogues(Terms& terms, PlanBuilder& plan, std::vector<FusedSection>& sections) {
  std::set<BufferId> unread;
  for (FusedSection& section : sections) {
    if (!section.repeats) unread.merge(Summer(terms, plan, section.kernels).Run());
  }
  if (unread.empty()) return;
  std::vector<Stage*> stages;
  for (FusedSection& section : sections) {
    for (FusedKernel& kernel : section.kernels)
      std::ranges::copy(kernel.Stages(), std::back_inserter(stages));
  }
  for (const Stage* stage : stages) {
    for (const BufferId buffer : Reads(terms, *stage)) unread.erase(buffer);
  }
  for (Stage* stage : stages) {
    for (auto* stores : {&stage->stores, &stage->totals}) {
      for (Store& store : *stores)
        store.needed =
            store.needed && (plan.IsOutput(store.buffer) || !unread.contains(store.buffer));
    }
  }
}

}  // namespace kiln
