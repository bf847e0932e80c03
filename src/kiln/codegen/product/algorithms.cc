#include "kiln/codegen/product/algorithms.h"

#include <algorithm>
#include <bit>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/schedule_kernel.h"

namespace kiln {
namespace {

// With fewer queries than this, heads that share their keys are better taken together.
constexpr int64_t kFewestQueries = 16;

// Makes the axes of `rows` count through batches of `m`.
Substitution InBatchesOf(Terms& terms, const Shape& rows, const Extent& m) {
  const Extent batch = *DivideExactly(ElementCount(rows), m);
  return Substitution::Of(
      terms.Digits(terms.Axis(kBatchSlot, batch) * m + terms.Axis(kMSlot, m), rows));
}

// The longest run of rows, all batch axes included, along which none of `shared` varies.
Extent SharingRows(Terms& terms, const Shape& rows, std::span<const TermId> shared) {
  const auto is_shared = [&](const Extent& run) {
    Substitution substitution = InBatchesOf(terms, rows, run);
    // The stage's later axes may have kMSlot's number.
    for (size_t slot = rows.size(); slot < rows.size() + 3; ++slot) {
      substitution.axes[slot] = terms.Axis(kKSlot + slot - rows.size(), INT32_MAX);
    }
    Rewriter rewrite(terms, std::move(substitution));
    return std::ranges::none_of(
        shared, [&](TermId term) { return (terms.AxesOf(rewrite(term)) & AxisBit(kMSlot)) != 0; });
  };
  AxisSet varying = 0;
  for (const TermId term : shared) varying |= terms.AxesOf(term);
  Extent run = rows.back();
  int slot = static_cast<int>(rows.size()) - 2;
  for (; slot >= 0 && (varying & AxisBit(slot)) == 0; --slot) run *= rows[slot];
  if (slot < 0) return run;
  // Grouped heads: the operand sees only the quotient of the axis.
  for (const TermId quotient : terms.Find(shared, TermKind::kQuotient)) {
    const Extent& group = terms[quotient].extent;
    if (terms.AxesOf(quotient) == AxisBit(slot) && DivideExactly(rows[slot], group) &&
        is_shared(run * group)) {
      return run * group;
    }
  }
  return run;
}

// From a stage's axes to the slots of product.h. `last_slots` are those of the axes after m.
Rewriter ToSlots(Terms& terms, const Stage& stage, const Shape& rows, const Extent& m,
                 std::span<const int> last_slots) {
  Substitution substitution = InBatchesOf(terms, rows, m);
  for (size_t i = 0; i < last_slots.size(); ++i) {
    substitution.axes[rows.size() + i] = terms.Axis(last_slots[i], stage.shape[rows.size() + i]);
  }
  return {terms, std::move(substitution)};
}

std::vector<TermId> ValuesOf(const Stage& stage, Rewriter rewrite) {
  std::vector<TermId> values;
  values.reserve(stage.values.size());
  for (const TermId value : stage.values) values.push_back(rewrite(value));
  return values;
}

Product AsProduct(Terms& terms, const Stage& stage) {
  const ProductAlgorithm* algorithm = ProductAlgorithm::Of(stage);
  const bool is_grouped = algorithm != nullptr && algorithm->grouped_slot;
  const Shape rows(stage.shape.begin(), stage.shape.end() - 2);
  const Extent m = is_grouped ? rows.back() : SharingRows(terms, rows, {&stage.values[1], 1});
  const std::vector<TermId> values =
      ValuesOf(stage, ToSlots(terms, stage, rows, m, std::array{kNSlot, kKSlot}));
  Product product{.batch = *DivideExactly(ElementCount(rows), m),
                  .m = m,
                  .n = stage.shape[rows.size()],
                  .k = stage.shape.back(),
                  .dtype = terms[values[0]].dtype,
                  .a = values[0],
                  .b = values[1]};
  if (is_grouped) product.groups = {*algorithm->grouped_slot, rows[rows.size() - 2], values[2]};
  if (algorithm && algorithm->is_scaled) product.scale = values[2];
  if (stage.totals.size() == 2) product.partner = values.back();
  return product;
}

Attention AsAttention(Terms& terms, const Stage& stage, const AttentionAlgorithm& algorithm) {
  const Shape rows(stage.shape.begin(), stage.shape.end() - 3);
  const Extent m = IsBelow(rows.back(), kFewestQueries)
                       ? SharingRows(terms, rows, std::array{stage.values[1], stage.values[3]})
                       : rows.back();
  Rewriter to_slots = ToSlots(terms, stage, rows, m, std::array{kWidthSlot, kNSlot, kKSlot});
  const std::vector<TermId> values = ValuesOf(stage, to_slots);
  std::vector<Statistic> statistics;
  statistics.reserve(stage.stores.size());
  for (const Store& store : stage.stores) {
    statistics.push_back(
        {{store.buffer, to_slots(store.offset)}, algorithm.maxima.contains(store.buffer)});
  }
  return {.scores = {.batch = *DivideExactly(ElementCount(rows), m),
                     .m = m,
                     .n = stage.shape[rows.size() + 1],
                     .k = stage.shape.back(),
                     .dtype = terms[values[0]].dtype,
                     .a = values[0],
                     .b = values[1],
                     .epilogue = {.result = algorithm.products}},
          .score = values[2],
          .weight = values[4],
          .weight_type = algorithm.weight_type,
          .width = stage.shape[rows.size()],
          .values = values[3],
          .statistics = std::move(statistics)};
}

size_t FirstsOf(const Stage& chain) { return std::popcount(chain.folded) - 1; }

Chain AsChain(Terms& terms, const Stage& stage) {
  const size_t keys = std::countr_zero(stage.folded);
  const Shape rows(stage.shape.begin(), stage.shape.begin() + static_cast<ptrdiff_t>(keys) - 1);
  std::vector<int> slots = {kWidthSlot, kNSlot};
  slots.insert(slots.end(), FirstsOf(stage), kKSlot);
  const std::vector<TermId> values =
      ValuesOf(stage, ToSlots(terms, stage, rows, rows.back(), slots));
  Chain chain{.width = stage.shape[keys - 1]};
  auto value = values.begin();
  for (size_t i = 0; i < FirstsOf(stage); ++i, value += 3) {
    chain.firsts.push_back({.batch = ElementCount(std::span(rows).first(rows.size() - 1)),
                            .m = rows.back(),
                            .n = stage.shape[keys],
                            .k = stage.shape[keys + 1 + i],
                            .dtype = terms[value[0]].dtype,
                            .a = value[0],
                            .b = value[1],
                            .epilogue = {.result = static_cast<BufferId>(terms[value[2]].id)}});
  }
  for (; value != values.end(); value += 2) chain.seconds.push_back({value[0], value[1]});
  return chain;
}

// What varies only along n would be worked out again for each tile of rows.
void StoreColumnTerms(Launcher& launcher, Chain& chain) {
  constexpr int kLeastCost = 4;
  Terms& terms = launcher.terms;
  const Product& shape = chain.firsts[0];
  Substitution stored;
  for (Chain::Second& second : chain.seconds) {
    terms.Walk({&second.weight, 1}, [&](TermId id) {
      const Term& term = terms[id];
      if ((terms.AxesOf(id) & ~AxisBit(kBatchSlot)) != AxisBit(kNSlot) || !IsFloat(term.dtype))
        return true;
      if (!stored.terms.contains(id) && term.kind != TermKind::kLoad &&
          terms.Cost({&id, 1}) >= kLeastCost) {
        stored.terms[id] =
            StoreOperand(launcher, id,
                         std::to_array<SlotExtent>({{kBatchSlot, shape.batch}, {kNSlot, shape.n}}));
      }
      return false;
    });
    second.weight = Rewriter(terms, stored)(second.weight);
  }
}

// Has a kernel load these, in place of using them as results.
Substitution AsLoads(Terms& terms, const FusedKernel& kernel, std::span<const Store> stores) {
  Substitution loads;
  for (const TermId id : terms.Find(kernel.Roots(), TermKind::kResult)) {
    const Term& result = terms[id];
    if (std::ranges::count(stores, result.id, &Store::buffer) == 0) continue;
    loads.terms[id] = terms.Load(result.id, result.dtype, result.index);
  }
  return loads;
}

// Takes the maps that need both of a chain's results, for a kernel after it.
FusedKernel TakeJointMaps(Terms& terms, FusedKernel& kernel) {
  FusedKernel later{.row_shape = kernel.row_shape};
  std::erase_if(kernel.row_stages, [&](const Stage& map) {
    if (terms.Find(map.Roots(), TermKind::kResult).size() < 2) return false;
    later.row_stages.push_back(map);
    return true;
  });
  for (Store& total : kernel.custom->totals) total.needed |= !later.row_stages.empty();
  Substitute(terms, later, AsLoads(terms, later, kernel.custom->totals));
  return later;
}

// For `count` totals from number `first` on. `last` is their last axis. The first total also takes
// the maps that use none.
Epilogue EpilogueOf(Terms& terms, const FusedKernel& kernel, const Product& product,
                    const SlotExtent& last, size_t first = 0, size_t count = 1) {
  Index matrix = terms.Axis(kBatchSlot, product.batch);
  if (product.groups && product.groups->slot == kMSlot) {
    matrix = terms.FloorDiv(matrix, product.groups->count);
  }
  const Index row = matrix * product.m + terms.Axis(kMSlot, product.m);
  const Index position = row * last.extent + terms.Axis(last.slot, last.extent);
  const auto totals = std::span(kernel.custom->totals).subspan(first, count);
  Epilogue epilogue{
      .result = totals[0].buffer, .maps = kernel.row_stages, .partner = totals.back().buffer};
  std::erase_if(epilogue.maps, [&](const Stage& map) {
    const std::vector<TermId> results = terms.Find(map.Roots(), TermKind::kResult);
    return results.empty() ? first != 0
                           : std::ranges::count(totals, terms[results[0]].id, &Store::buffer) == 0;
  });
  Rewriter rewrite(terms, {.axes = {{kRowSlot, position}}});
  for (Stage& map : epilogue.maps) map.Rewrite(rewrite);
  for (const Store& total : totals) {
    if (!total.needed) continue;
    epilogue.maps.push_back({.shape = {kernel.rows(), 1},
                             .values = {terms.Result(total.buffer, product.dtype, position)},
                             .stores = {{total.buffer, position}}});
  }
  for (const Stage* stage : kernel.Stages()) epilogue.nodes.push_back(stage->origin);
  return epilogue;
}

template <typename Problem>
bool TargetTakes(Terms& terms, PlanBuilder& plan, const Problem& problem) {
  return plan.target().is_cuda() ? CudaTakes(terms, plan, problem) : HostTakes(terms, problem);
}

template <typename Problem>
void ScheduleOnTarget(Launcher& launcher, const Problem& problem) {
  launcher.Flush();
  if (launcher.plan.target().is_cuda()) {
    ScheduleOnCuda(launcher, problem);
  } else {
    ScheduleOnHost(launcher, problem);
  }
}

}  // namespace

bool ProductAlgorithm::Takes(Terms& terms, PlanBuilder& plan, const Stage& stage) {
  return TargetTakes(terms, plan, AsProduct(terms, stage));
}

void ProductAlgorithm::Schedule(Launcher& launcher, const FusedKernel& kernel) const {
  Product product = AsProduct(launcher.terms, *kernel.custom);
  product.epilogue = EpilogueOf(launcher.terms, kernel, product, {kNSlot, product.n}, 0,
                                kernel.custom->totals.size());
  ScheduleOnTarget(launcher, product);
}

bool AttentionAlgorithm::Takes(Terms& terms, PlanBuilder& plan, const Stage& stage) const {
  return TargetTakes(terms, plan, AsAttention(terms, stage, *this));
}

void AttentionAlgorithm::Schedule(Launcher& launcher, const FusedKernel& kernel) const {
  Terms& terms = launcher.terms;
  Attention attention = AsAttention(terms, *kernel.custom, *this);
  // The epilogue loads a row's statistics, which the same task has just stored.
  FusedKernel own = kernel;
  own.custom.reset();
  Substitute(terms, own, AsLoads(terms, own, kernel.custom->stores));
  own.custom = kernel.custom;
  attention.epilogue = EpilogueOf(terms, own, attention.scores, {kWidthSlot, attention.width});
  ScheduleOnTarget(launcher, attention);
}

bool ChainAlgorithm::Takes(Terms& terms, PlanBuilder& plan, const Stage& stage) {
  return TargetTakes(terms, plan, AsChain(terms, stage));
}

std::optional<Stage> ChainAlgorithm::Paired(const Stage& first, const Stage& second) {
  const int axes = std::countr_zero(first.folded) + 1;
  if (first.totals.size() + second.totals.size() != 2 ||
      std::countr_zero(second.folded) + 1 != axes ||
      !std::equal(first.shape.begin(), first.shape.begin() + axes, second.shape.begin())) {
    return std::nullopt;
  }
  for (size_t i = 0; i < FirstsOf(second); ++i) {
    if (std::ranges::count(first.values, second.values[3 * i + 2]) == 0) return std::nullopt;
  }
  Stage both = first;
  both.values.insert(both.values.end(), second.values.end() - 2, second.values.end());
  both.totals.push_back(second.totals[0]);
  return both;
}

void ChainAlgorithm::Schedule(Launcher& launcher, const FusedKernel& kernel) const {
  FusedKernel own = kernel;
  const FusedKernel later = TakeJointMaps(launcher.terms, own);
  Chain chain = AsChain(launcher.terms, *own.custom);
  StoreColumnTerms(launcher, chain);
  for (size_t i = 0; i < chain.seconds.size(); ++i) {
    chain.seconds[i].epilogue =
        EpilogueOf(launcher.terms, own, chain.firsts[0], {kWidthSlot, chain.width}, i);
  }
  ScheduleOnTarget(launcher, chain);
  ScheduleKernel(launcher, later);
}

}  // namespace kiln
