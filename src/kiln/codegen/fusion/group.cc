#include "kiln/codegen/fusion/group.h"

#include <algorithm>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/codegen/fusion/layout_rules.h"

namespace kiln {
namespace {

// Past these, registers spill and compile time grows faster than the saving in traffic.
constexpr int kLargestKernelCost = 1200;
constexpr size_t kMostMembers = 32;
// Below this, a launch costs more than a poor access pattern.
constexpr int64_t kSmallElements = 16384;

// With lanes across the rows, a longer sweep may need splitting to keep the machine busy.
constexpr int64_t kLongestAcrossRows = 512;

// Whether a large stage's columns jump in memory every few elements.
bool HasShortRuns(const Terms& terms, const Stage& bound) {
  if (IsBelow(ElementCount(bound.shape), kSmallElements)) return false;
  return std::ranges::any_of(terms.Find(bound.Roots(), TermKind::kQuotient), [&](TermId digit) {
    return (terms.AxesOf(digit) & AxisBit(kColumnSlot)) != 0 &&
           IsBelow(terms[digit].extent, kShortestRun);
  });
}

Shape WithoutOnes(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

// In a kernel of the stage's own. A map that transposes goes through tiles there.
int ScatteredAlone(const Terms& terms, const PlanBuilder& plan, const Stage& stage) {
  if (stage.kind == Stage::Kind::kMap && !TurnedLoads(terms, stage.shape, stage.values).empty())
    return 0;
  int least = INT32_MAX;
  for (size_t slot = 0; slot < stage.shape.size(); ++slot) {
    if (stage.shape[slot] == 1) continue;
    least = std::min(least, ScatteredBytes(terms, plan, stage, AxesIn(stage.shape), slot));
  }
  return least;
}

}  // namespace

Group::Group(Terms& terms, PlanBuilder& plan, const Stage& seed, bool finishes)
    : terms_(&terms),
      plan_(&plan),
      frame_(terms, seed),
      rows_(ElementCount(frame_.row_shape())),
      is_settled_(finishes) {
  if (seed.kind == Stage::Kind::kCustom) {
    RecordCustom(seed);
    return;
  }
  Stage bound = *frame_.Apply(seed, frame_.seed_binding());
  if (seed.kind != Stage::Kind::kMap) {
    columns_ = bound.shape[kColumnSlot];
    layout_ = ChooseLayout(terms, plan, bound, !finishes);
  }
  KILN_CHECK(ForwardProducts(bound));
  Record(*Place(std::move(bound)));
  originals_.push_back(seed);
}

bool Group::TryAdd(const Stage& stage, bool finishes) {
  if (stage.kind == Stage::Kind::kCustom || (custom_ && !custom_->algorithm->TakesEpilogue())) {
    return false;
  }
  if (members_.size() >= kMostMembers || (!columns_ && stage.kind != Stage::Kind::kMap)) {
    return false;
  }
  const bool added = std::ranges::any_of(frame_.BindingsFor(stage), [&](const Binding& binding) {
    return TryBinding(stage, binding, finishes);
  });
  is_settled_ = is_settled_ || (added && finishes);
  return added;
}

std::optional<Group> Group::TryRegroupAround(const Stage& seed) const {
  if (is_settled_ || seed.folded == 0 || seed.kind == Stage::Kind::kCustom ||
      (columns_ && !layout_.across_rows)) {
    return std::nullopt;
  }
  Group group(*terms_, *plan_, seed, /*finishes=*/false);
  if (columns_ && group.layout_.across_rows) return std::nullopt;
  group.members_.clear();
  group.products_.clear();
  group.originals_.clear();
  const bool fits =
      std::ranges::all_of(originals_, [&](const Stage& stage) { return group.TryAdd(stage); }) &&
      group.TryBinding(seed, group.frame_.seed_binding(), /*finishes=*/false);
  return fits ? std::optional(std::move(group)) : std::nullopt;
}

bool Group::TryBinding(const Stage& stage, const Binding& binding, bool finishes) {
  std::optional<Stage> bound = frame_.Apply(stage, binding);
  if (!bound || !ForwardProducts(*bound) || !SuitsLayout(stage, *bound, finishes)) return false;
  std::vector<TermId> roots = bound->values;
  for (const Member& member : members_) {
    roots.insert(roots.end(), member.stage.values.begin(), member.stage.values.end());
  }
  if (terms_->Cost(roots) > kLargestKernelCost) return false;
  std::optional<Member> member = Place(*std::move(bound));
  if (!member) return false;
  Record(*std::move(member));
  frame_.Remember(stage, binding);
  originals_.push_back(stage);
  return true;
}

bool Group::SuitsLayout(const Stage& original, const Stage& bound, bool finishes) const {
  const Extent& length = bound.shape[kColumnSlot];
  if (length != columns_.value_or(1)) {
    // A slice or a padded copy of the row may have a sweep of its own, if one task can afford it.
    const int64_t longest = layout_.across_rows ? kLongestAcrossRows : kSmallElements;
    const bool is_short = IsBelow(length, longest + 1) && !HasShortRuns(*terms_, bound);
    const bool is_affordable =
        columns_ && (finishes || is_short || (*columns_ * 2 + 64 - length).IsNonNegative());
    if (layout_.is_split || !is_affordable || FoldsRows(bound)) return false;
  }
  if (finishes && GivesPartials(bound)) return false;
  if (FoldsRows(bound) &&
      (layout_.across_rows || layout_.is_split || !CanFoldBothWays(plan_->target(), length))) {
    return false;
  }
  if (bound.IsOrdered() && ChooseLayout(*terms_, *plan_, bound, true) != layout_) return false;
  if (IsBelow(ElementCount(bound.shape), kSmallElements) || (columns_ && length == 1)) return true;

  // Joining must not turn neighbouring accesses into scattered ones.
  const int lane_slot = columns_ && !layout_.across_rows ? kColumnSlot : kRowSlot;
  const AxisSet axes = (rows_ == 1 ? 0 : AxisBit(kRowSlot)) | (columns_ ? AxisBit(kColumnSlot) : 0);
  const auto scattered = [&](const Stage& stage) {
    return ScatteredBytes(*terms_, *plan_, stage, axes, lane_slot);
  };
  // A map that keeps its own shape and order reads as it would alone.
  const bool keeps_order = !columns_ && WithoutOnes(original.shape) == frame_.row_shape() &&
                           scattered({.shape = bound.shape, .stores = bound.stores}) == 0;
  return keeps_order || scattered(bound) <= ScatteredAlone(*terms_, *plan_, original);
}

bool Group::ForwardProducts(Stage& stage) const {
  bool is_at_hand = true;
  const auto forward = [&](TermId id) {
    const Term& load = (*terms_)[id];
    const bool is_own_state = stage.kind == Stage::Kind::kRecurrence &&
                              std::ranges::count(stage.stores, load.id, &Store::buffer) > 0;
    if (is_own_state) return terms_->Result(load.id, load.dtype, load.index);
    const auto product = products_.find(load.id);
    if (product == products_.end()) return id;
    is_at_hand = is_at_hand && product->second.value && product->second.offset == load.index;
    return product->second.value.value_or(id);
  };
  Rewriter rewrite(*terms_, {.load = forward});
  stage.Rewrite(rewrite);
  return is_at_hand;
}

std::optional<Group::Member> Group::Place(Stage stage) const {
  SweepKey sweep{0, stage.shape[kColumnSlot], stage.reverse};
  std::optional<SweepKey> tied;
  const std::vector<TermId> initial_results = terms_->Find(stage.initial, TermKind::kResult);
  for (const TermId result : terms_->Find(stage.Roots(), TermKind::kResult)) {
    const auto product = products_.find((*terms_)[result].id);
    // A recurrence's own state, or the custom stage's total.
    if (product == products_.end() || !product->second.member) continue;
    const SweepKey& source = members_[*product->second.member].sweep;
    if (product->second.is_total) {
      sweep.number = std::max(sweep.number, source.number + 1);
      continue;
    }
    // A prefix is at hand only during the step that makes it.
    if ((tied && tied != source) || std::ranges::binary_search(initial_results, result)) {
      return std::nullopt;
    }
    tied = source;
  }
  if (tied) {
    const bool turns = stage.IsOrdered() && (layout_.is_split || tied->reverse != sweep.reverse);
    if (tied->number < sweep.number || tied->length != sweep.length || turns) return std::nullopt;
    sweep = *tied;
  }
  const bool is_tied = tied || stage.folded == AxisBit(kColumnSlot);
  return Member{std::move(stage), sweep, is_tied};
}

bool Group::GivesPartials(const Stage& stage) const {
  return stage.kind == Stage::Kind::kFold && (layout_.is_split || FoldsRows(stage));
}

void Group::Record(Member member) {
  const Stage& stage = member.stage;
  const auto record = [&](const Store& store, std::optional<TermId> value, bool is_total) {
    const auto [entry, is_new] =
        products_.emplace(store.buffer, Product{members_.size(), store.offset, value, is_total});
    if (!is_new) entry->second.value.reset();
  };
  const auto result = [&](const Store& store) {
    return terms_->Result(store.buffer, plan_->ElementType(store.buffer), store.offset);
  };
  for (size_t i = 0; i < stage.stores.size(); ++i) {
    const Store& store = stage.stores[i];
    record(store, stage.kind == Stage::Kind::kMap ? stage.values[i] : result(store), false);
  }
  for (const Store& total : stage.totals) {
    const bool is_at_hand = !layout_.is_split && !FoldsRows(stage);
    record(total, is_at_hand ? std::optional(result(total)) : std::nullopt, true);
  }
  members_.push_back(std::move(member));
}

void Group::RecordCustom(const Stage& seed) {
  custom_ = seed;
  is_settled_ = true;
  for (const Store& store : seed.stores) products_[store.buffer] = {};
  Rewriter to_rows(*terms_, Substitution::Of(frame_.seed_binding().point));
  for (const Store& total : seed.totals) {
    const Index offset = to_rows(total.offset);
    const TermId value = terms_->Result(total.buffer, plan_->ElementType(total.buffer), offset);
    products_[total.buffer] = {std::nullopt, offset, value, true};
  }
}

bool Group::IsPartial(BufferId buffer) const {
  if (custom_) return false;
  const Stage& stage = members_[*products_.at(buffer).member].stage;
  return GivesPartials(stage) && std::ranges::count(stage.totals, buffer, &Store::buffer) > 0;
}

Stage Group::Finish(BufferId buffer) {
  is_settled_ = true;
  Stage& stage = members_[*products_.at(buffer).member].stage;
  const Extent parts = layout_.is_split ? layout_.parts : RowParts(*plan_, rows_, *columns_);
  const Extent count = plan_->ElementsOf(buffer);
  Stage finish{.kind = Stage::Kind::kFold,
               .shape = {parts, count},
               .folded = AxisBit(0),
               .monoid = stage.monoid,
               .origin = stage.origin};
  const Point point = terms_->Axes(finish.shape);
  for (Store& total : stage.totals) {
    const DType dtype = plan_->ElementType(total.buffer);
    const BufferId partials = plan_->AddTemporary(dtype, parts * count);
    finish.values.push_back(terms_->Load(partials, dtype, point[0] * count + point[1]));
    finish.totals.push_back({total.buffer, point[1]});
    total = {partials, terms_->Axis(kPartSlot, parts) * count + total.offset};
  }
  return finish;
}

void Group::NoteRead(BufferId buffer) {
  const auto product = products_.find(buffer);
  if (product != products_.end() && product->second.is_total) is_settled_ = true;
}

FusedKernel Group::Build(const std::function<bool(BufferId)>& needed) const {
  FusedKernel kernel{.row_shape = frame_.row_shape(), .layout = layout_, .custom = custom_};
  if (custom_) {
    for (Store& total : kernel.custom->totals) total.needed = needed(total.buffer);
  }
  std::map<SweepKey, std::vector<size_t>> sweeps;
  std::vector<Stage> stages;
  for (const Member& member : members_) {
    Stage& stage = stages.emplace_back(member.stage);
    for (Store& store : stage.stores) store.needed = needed(store.buffer);
    for (Store& store : stage.totals) store.needed = needed(store.buffer);
    if (member.is_tied) sweeps[member.sweep].push_back(stages.size() - 1);
    if (FoldsRows(stage)) kernel.row_parts = RowParts(*plan_, rows_, *columns_);
  }
  // Stores wait for the last sweep that will do, so that an output can overwrite an input.
  for (size_t i = 0; i < members_.size(); ++i) {
    if (members_[i].is_tied || !std::ranges::any_of(stages[i].Writes(), &Store::needed)) continue;
    SweepKey key = members_[i].sweep;
    if (key.length == 1 && !FoldsRows(stages[i])) {
      kernel.row_stages.push_back(stages[i]);
      continue;
    }
    for (const auto& [other, indices] : sweeps) {
      if (other.length == key.length && other.number >= key.number) key = other;
    }
    sweeps[key].push_back(i);
  }
  for (const auto& [key, indices] : sweeps) {
    Sweep& sweep = kernel.sweeps.emplace_back(key.length, key.reverse);
    for (const size_t i : indices) sweep.stages.push_back(stages[i]);
  }
  return kernel;
}

}  // namespace kiln
