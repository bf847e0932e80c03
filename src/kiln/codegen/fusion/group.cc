#include "kiln/codegen/fusion/group.h"

#include <algorithm>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/codegen/choose/fusion_profit.h"

namespace kiln {

Group::Group(Terms& terms, PlanBuilder& plan, const Stage& seed)
    : terms_(&terms), plan_(&plan), frame_(terms, seed), rows_(ElementCount(frame_.row_shape())) {
  if (seed.kind == Stage::Kind::kCustom) {
    RecordCustom(seed);
    return;
  }
  Stage bound = *frame_.Apply(seed, frame_.seed_binding());
  if (seed.kind != Stage::Kind::kMap) {
    columns_ = bound.shape[kColumnSlot];
    lies_across_rows_ = LiesAcrossRows(terms, plan, bound);
    turns_rows_ = TurnsRows(terms, plan, bound);
  }
  KILN_CHECK(Forward(bound, known_));
  Record(*Place(std::move(bound)));
  originals_.push_back(seed);
}

bool Group::TryAdd(const Stage& stage) {
  if (stage.kind == Stage::Kind::kCustom || (custom_ && !custom_->algorithm->TakesEpilogue())) {
    return false;
  }
  if (IsTooLarge(originals_.size() + 1, 0) || (!columns_ && stage.kind != Stage::Kind::kMap))
    return false;
  if (TryColumnStage(stage)) return true;
  const std::vector<Binding> bindings = frame_.BindingsFor(stage);
  return std::ranges::any_of(std::array{true, false}, [&](bool only_smoothly) {
    return std::ranges::any_of(bindings, [&](const Binding& binding) {
      return TryBinding(stage, binding, only_smoothly);
    });
  });
}

std::optional<Group> Group::TryRegroupAround(const Stage& seed) const {
  if (is_settled_ || seed.folded == 0 || seed.kind == Stage::Kind::kCustom ||
      (columns_ && !lies_across_rows_)) {
    return std::nullopt;
  }
  Group group(*terms_, *plan_, seed);
  if (columns_ && group.lies_across_rows_) return std::nullopt;
  group.members_.clear();
  group.known_.clear();
  group.originals_.clear();
  const bool fits =
      std::ranges::all_of(originals_, [&](const Stage& stage) { return group.TryAdd(stage); }) &&
      group.TryBinding(seed, group.frame_.seed_binding(), /*only_smoothly=*/false);
  return fits ? std::optional(std::move(group)) : std::nullopt;
}

bool Group::TryBinding(const Stage& stage, const Binding& binding, bool only_smoothly) {
  std::optional<Stage> bound = frame_.Apply(stage, binding);
  if (!bound || !Forward(*bound, known_)) return false;
  if (!columns_ && bound->shape[kColumnSlot] != 1) return false;
  // Only schedules along the rows can fold them, and only those across the rows run a recurrence.
  if (FoldsRows(*bound) && (bound->shape[kColumnSlot] != columns_ || lies_across_rows_))
    return false;
  if (bound->kind == Stage::Kind::kRecurrence && !lies_across_rows_) return false;
  std::vector<TermId> roots = bound->values;
  for (const Member& member : members_) {
    roots.insert(roots.end(), member.stage.values.begin(), member.stage.values.end());
  }
  const KernelOutline outline{frame_.row_shape(), columns_, lies_across_rows_, turns_rows_};
  if (IsTooLarge(0, terms_->Cost(roots))) return false;
  const bool is_smooth = FitsSmoothly(*terms_, *plan_, outline, stage, *bound);
  if (only_smoothly && !is_smooth) return false;
  std::optional<Member> member = Place(*std::move(bound));
  if (!member) return false;
  // A later sweep works a map's values out again, unless the schedule can hold the whole row.
  const int repeated = terms_->Cost(member->stage.values) - terms_->Cost(stage.values);
  has_doubt_ |= !is_smooth || (member->sweep.level > 0 && IsCostlyToRepeat(repeated));
  Record(*std::move(member));
  frame_.Remember(stage, binding);
  originals_.push_back(stage);
  return true;
}

// A map of the totals of the folds of the rows, such as a cast of a weight's gradient.
bool Group::TryColumnStage(const Stage& stage) {
  if (known_by_column_.empty() || stage.kind != Stage::Kind::kMap ||
      ElementCount(stage.shape) != *columns_) {
    return false;
  }
  Stage bound = stage;
  bound.shape = {1, *columns_};
  Rewriter by_column(
      *terms_, Substitution::Of(terms_->Digits(terms_->Axis(kColumnSlot, *columns_), stage.shape)));
  bound.Rewrite(by_column);
  if (!Forward(bound, known_by_column_) || terms_->Find(bound.values, TermKind::kResult).empty()) {
    return false;
  }
  for (size_t i = 0; i < bound.stores.size(); ++i) {
    const Store& store = bound.stores[i];
    const bool is_new = known_.insert_or_assign(store.buffer, Known{}).second;
    known_by_column_[store.buffer] = {.offset = store.offset};
    if (is_new) known_by_column_[store.buffer].value = bound.values[i];
  }
  column_stages_.push_back(std::move(bound));
  originals_.push_back(stage);
  return true;
}

// Replaces loads of what the group makes by those values, if all of them are at hand.
bool Group::Forward(Stage& stage, const std::map<BufferId, Known>& at_hand) const {
  bool is_at_hand = true;
  const auto forward = [&](TermId id) {
    const Term& load = (*terms_)[id];
    const bool is_own_state = stage.kind == Stage::Kind::kRecurrence &&
                              std::ranges::count(stage.stores, load.id, &Store::buffer) > 0;
    if (is_own_state) return terms_->Result(load.id, load.dtype, load.index);
    if (!known_.contains(load.id)) return id;
    const auto made = at_hand.find(load.id);
    is_at_hand = is_at_hand && made != at_hand.end() && made->second.value &&
                 made->second.offset == load.index;
    return is_at_hand ? *made->second.value : id;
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
    const auto made = known_.find((*terms_)[result].id);
    // A recurrence's own state, or the custom stage's total.
    if (made == known_.end() || !made->second.member) continue;
    const SweepKey& source = members_[*made->second.member].sweep;
    if (made->second.is_total) {
      sweep.level = std::max(sweep.level, source.level + 1);
      continue;
    }
    // A prefix is at hand only during the step that makes it.
    if ((tied && tied != source) || std::ranges::binary_search(initial_results, result)) {
      return std::nullopt;
    }
    tied = source;
  }
  if (tied) {
    const bool turns = stage.IsOrdered() && tied->reverse != sweep.reverse;
    if (tied->level < sweep.level || tied->length != sweep.length || turns) return std::nullopt;
    sweep = *tied;
  }
  const bool is_tied = tied || stage.folded == AxisBit(kColumnSlot);
  return Member{std::move(stage), sweep, is_tied};
}

void Group::Record(Member member) {
  const Stage& stage = member.stage;
  const auto record = [&](const Store& store, std::optional<TermId> value, bool is_total) {
    const auto [entry, is_new] =
        known_.emplace(store.buffer, Known{members_.size(), store.offset, value, is_total});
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
    record(total, FoldsRows(stage) ? std::nullopt : std::optional(result(total)), true);
    if (FoldsRows(stage)) known_by_column_[total.buffer] = {{}, total.offset, result(total)};
  }
  members_.push_back(std::move(member));
}

void Group::RecordCustom(const Stage& seed) {
  custom_ = seed;
  is_settled_ = true;
  Rewriter to_rows(*terms_, Substitution::Of(frame_.seed_binding().point));
  for (const Store& total : seed.Writes()) {
    const Index offset = to_rows(total.offset);
    const TermId value = terms_->Result(total.buffer, plan_->ElementType(total.buffer), offset);
    known_[total.buffer] = {std::nullopt, offset, value, true};
  }
}

void Group::NoteRead(BufferId buffer) {
  const auto made = known_.find(buffer);
  if (made != known_.end() && made->second.is_total) is_settled_ = true;
}

FusedKernel Group::Build(const std::function<bool(BufferId)>& needed) const {
  FusedKernel kernel{.row_shape = frame_.row_shape(), .custom = custom_};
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
  }
  for (Stage stage : column_stages_) {
    for (Store& store : stage.stores) store.needed = needed(store.buffer);
    if (std::ranges::any_of(stage.stores, &Store::needed)) kernel.column_stages.push_back(stage);
  }
  // Stores wait for the last sweep that will do, so that an output can overwrite an input.
  for (size_t i = 0; i < members_.size(); ++i) {
    const bool is_needed =
        FoldsRows(stages[i]) || std::ranges::any_of(stages[i].stores, &Store::needed);
    if (members_[i].is_tied || !is_needed) continue;
    SweepKey key = members_[i].sweep;
    if (key.length == 1 && !FoldsRows(stages[i])) {
      kernel.row_stages.push_back(stages[i]);
      continue;
    }
    for (const auto& [other, indices] : sweeps) {
      if (other.length == key.length && other.level >= key.level) key = other;
    }
    sweeps[key].push_back(i);
  }
  for (const auto& [key, indices] : sweeps) {
    Sweep& sweep = kernel.sweeps.emplace_back(key.length, key.reverse);
    sweep.level = key.level;
    for (const size_t i : indices) sweep.stages.push_back(stages[i]);
  }
  return kernel;
}

}  // namespace kiln
