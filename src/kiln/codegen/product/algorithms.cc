#include "kiln/codegen/product/algorithms.h"

#include <algorithm>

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

// Puts a stage's values over the slots of product.h. `last_slots` are those of the axes after m.
std::vector<TermId> InSlots(Terms& terms, const Stage& stage, const Shape& rows, const Extent& m,
                            std::span<const int> last_slots) {
  Substitution substitution = InBatchesOf(terms, rows, m);
  for (size_t i = 0; i < last_slots.size(); ++i) {
    substitution.axes[rows.size() + i] = terms.Axis(last_slots[i], stage.shape[rows.size() + i]);
  }
  Rewriter rewrite(terms, std::move(substitution));
  std::vector<TermId> values;
  values.reserve(stage.values.size());
  for (const TermId value : stage.values) values.push_back(rewrite(value));
  return values;
}

Product AsProduct(Terms& terms, const Stage& stage) {
  const Shape rows(stage.shape.begin(), stage.shape.end() - 2);
  const Extent m = SharingRows(terms, rows, {&stage.values[1], 1});
  const std::vector<TermId> values = InSlots(terms, stage, rows, m, std::array{kNSlot, kKSlot});
  return {.batch = *DivideExactly(ElementCount(rows), m),
          .m = m,
          .n = stage.shape[rows.size()],
          .k = stage.shape.back(),
          .dtype = terms[values[0]].dtype,
          .a = values[0],
          .b = values[1]};
}

Attention AsAttention(Terms& terms, const Stage& stage, const AttentionAlgorithm& algorithm) {
  const Shape rows(stage.shape.begin(), stage.shape.end() - 3);
  const Extent m = IsBelow(rows.back(), kFewestQueries)
                       ? SharingRows(terms, rows, std::array{stage.values[1], stage.values[3]})
                       : rows.back();
  const std::vector<TermId> values =
      InSlots(terms, stage, rows, m, std::array{kWidthSlot, kNSlot, kKSlot});
  return {.scores = {.batch = *DivideExactly(ElementCount(rows), m),
                     .m = m,
                     .n = stage.shape[rows.size() + 1],
                     .k = stage.shape.back(),
                     .dtype = terms[values[0]].dtype,
                     .a = values[0],
                     .b = values[1],
                     .epilogue = {.result = algorithm.products}},
          .score = values[2],
          .weight_type = algorithm.weight_type,
          .width = stage.shape[rows.size()],
          .values = values[3]};
}

// `last` is the result's last axis.
Epilogue EpilogueOf(Terms& terms, const FusedKernel& kernel, const Product& product,
                    const SlotExtent& last) {
  const Index row =
      terms.Axis(kBatchSlot, product.batch) * product.m + terms.Axis(kMSlot, product.m);
  const Index position = row * last.extent + terms.Axis(last.slot, last.extent);
  const Store& total = kernel.custom->totals[0];
  Epilogue epilogue{total.buffer, kernel.row_stages};
  Rewriter rewrite(terms, {.axes = {{kRowSlot, position}}});
  for (Stage& map : epilogue.maps) map.Rewrite(rewrite);
  if (total.needed) {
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
  product.epilogue = EpilogueOf(launcher.terms, kernel, product, {kNSlot, product.n});
  ScheduleOnTarget(launcher, product);
}

bool AttentionAlgorithm::Takes(Terms& terms, PlanBuilder& plan, const Stage& stage) const {
  return TargetTakes(terms, plan, AsAttention(terms, stage, *this));
}

void AttentionAlgorithm::Schedule(Launcher& launcher, const FusedKernel& kernel) const {
  Attention attention = AsAttention(launcher.terms, *kernel.custom, *this);
  attention.epilogue =
      EpilogueOf(launcher.terms, kernel, attention.scores, {kWidthSlot, attention.width});
  ScheduleOnTarget(launcher, attention);
}

}  // namespace kiln
