#include "kiln/codegen/match/step_family.h"

#include <algorithm>
#include <set>
#include <utility>

#include "kiln/codegen/choose/storing.h"
#include "kiln/codegen/product/algorithms.h"
#include "kiln/codegen/steps/step_loop.h"

namespace kiln {
namespace {

using enum Stage::Kind;

std::span<const Stage> CycleOf(const Stage& stage) {
  const auto* loop = dynamic_cast<const steps::LoopAlgorithm*>(stage.algorithm.get());
  return loop == nullptr ? std::span<const Stage>() : loop->cycle;
}

// The point of `shape` at which `theirs` is `ours`, if each of its axes runs through some of ours,
// either way.
std::optional<Point> Align(Terms& terms, const Index& theirs, const Shape& shape,
                           const Index& ours) {
  Point point(shape.size());
  AxisSet left = AxesIn(shape);
  for (const auto& [their_atom, stride] : theirs.addends) {
    const Term& axis = terms[their_atom];
    if (axis.kind != TermKind::kAxis) return std::nullopt;
    Extent covered = 1;
    for (const auto& [atom, weight] : ours.addends) {
      const Term& digit = terms[atom];
      const std::optional<Extent> ratio = DivideExactly(weight, stride);
      if (digit.kind != TermKind::kAxis || !ratio) continue;
      const bool rises = ratio->IsNonNegative();
      const Extent step = rises ? *ratio : -*ratio;
      if (!DivideExactly(axis.extent, step * digit.extent)) continue;
      const Index position = Index::Atom(atom);
      point[axis.id] =
          point[axis.id] + (rises ? position : Index(digit.extent - 1) - position) * step;
      covered *= digit.extent;
    }
    const std::optional<Range> range = terms.RangeOf(point[axis.id]);
    if (covered != axis.extent || !range || range->highest != axis.extent - 1) return std::nullopt;
    left &= ~AxisBit(axis.id);
  }
  const bool is_exact = left == 0 && Rewriter(terms, Substitution::Of(point))(theirs) == ours;
  return is_exact ? std::optional(point) : std::nullopt;
}

std::optional<Point> AlignByLoads(Terms& terms, const Stage& stage,
                                  const std::map<BufferId, Index>& places) {
  for (const TermId load : terms.Find(stage.values, TermKind::kLoad)) {
    const auto place = places.find(terms[load].id);
    if (place != places.end()) return Align(terms, terms[load].index, stage.shape, place->second);
  }
  return std::nullopt;
}

// The term with the operands of each sum and product in one order. A gradient's copy of a step may
// have them the other way round.
TermId Sorted(Terms& terms, TermId id, std::map<TermId, TermId>& done) {
  if (const auto found = done.find(id); found != done.end()) return found->second;
  Term term = terms[id];
  for (TermId& operand : term.operands) operand = Sorted(terms, operand, done);
  const bool commutes =
      term.kind == TermKind::kMulAdd ||
      (term.kind == TermKind::kApply && (term.op == Op::kAdd || term.op == Op::kMul));
  if (commutes && term.operands[0] > term.operands[1])
    std::swap(term.operands[0], term.operands[1]);
  return done[id] = terms.Make(std::move(term));
}

bool IsCandidate(const Stage& stage) {
  if (stage.kind == kFold) return stage.monoid <= Monoid::kXor && stage.initial.empty();
  return stage.kind == kMap || (stage.kind == kRecurrence && stage.folded == AxisBit(0)) ||
         ProductAlgorithm::IsPlain(stage);
}

}  // namespace

StepMatcher::StepMatcher(Terms& terms, std::span<const Stage> stages,
                         const std::vector<bool>& contracts, bool is_cycle)
    : terms_(terms), stages_(stages) {
  std::set<BufferId> stateful;  // States, and the maps of them.
  for (const Stage& stage : stages) {
    for (const Store& store : stage.Writes()) ++writers_[store.buffer];
    const Stage& last = CycleOf(stage).empty() ? stage : CycleOf(stage).back();
    for (const Store& store : last.stores) {
      if (last.kind == kRecurrence) stateful.insert(store.buffer);
    }
  }
  if (stateful.empty()) return;
  const auto is_stateful = [&](BufferId buffer) { return stateful.contains(buffer); };
  for (size_t i = 0; i < stages.size(); ++i) {
    const Stage& stage = stages[i];
    for (const Stage& part : CycleOf(stage)) {
      candidates_.push_back({i, Opened(part).value_or(part), {}, {}, part.kind == kFold});
    }
    if (!IsCandidate(stage) || !WritesAlone(stage)) continue;
    const bool reads_states = std::ranges::any_of(Reads(terms, stage), is_stateful);
    if (!reads_states && stage.kind != kMap && stage.kind != kRecurrence) continue;
    std::optional<Stage> opened = Opened(stage);
    if (!opened && stage.kind == kRecurrence) opened = stage;
    if (!opened) continue;
    for (size_t value = 0; stage.kind == kMap && value < stage.values.size(); ++value) {
      const Store& store = stage.stores[value];
      if (store.offset != DenseOffset(terms, stage.shape)) continue;
      maps_[store.buffer] = {stage.shape, opened->values[value]};
      if (reads_states) stateful.insert(store.buffer);
    }
    if (reads_states || stage.kind == kRecurrence) {
      candidates_.push_back({i, *opened, {}, {}, is_cycle && opened->kind == kFold});
    }
  }
  for (StepMember& each : candidates_) each.contracts = contracts[each.own.origin];
}

bool StepMatcher::WritesAlone(const Stage& stage) const {
  const std::vector<Store> writes = stage.Writes();
  return std::ranges::all_of(writes, [&](const Store& store) {
    return writers_.at(store.buffer) == std::ranges::count(writes, store.buffer, &Store::buffer);
  });
}

// Nothing if that would be too large.
std::optional<Stage> StepMatcher::Opened(const Stage& stage) const {
  Stage opened = stage;
  if (stage.kind == kCustom) {
    opened.kind = kFold;
    opened.values = {terms_.Apply(Op::kMul, stage.values)};
    opened.algorithm = nullptr;
  }
  const auto value_of = [&](TermId id) {
    const Term& load = terms_[id];
    const auto map = maps_.find(load.id);
    if (map == maps_.end()) return id;
    Substitution element = Substitution::Of(terms_.Digits(load.index, map->second.first));
    element.guard = load.operands[0];
    return Rewriter(terms_, std::move(element))(map->second.second);
  };
  Rewriter rewrite(terms_, {.load = value_of});
  for (TermId& value : opened.values) value = rewrite(value);
  return IsTooLargeToInline(terms_, opened.values) ? std::nullopt : std::optional(opened);
}

std::vector<BufferId> StepMatcher::Seeds() const {
  std::vector<BufferId> seeds;
  for (const StepMember& each : candidates_) {
    if (each.own.kind == kRecurrence) seeds.push_back(each.own.stores[0].buffer);
  }
  return seeds;
}

void StepMatcher::Bind(StepMember& member, const Shape& shape,
                       const std::map<BufferId, Index>& places) const {
  Substitution substitution = Substitution::Of(member.point);
  substitution.load = [&](TermId id) {
    const Term& load = terms_[id];
    const auto place = places.find(load.id);
    const bool is_own = place != places.end() && place->second == load.index;
    return is_own ? terms_.Result(load.id, load.dtype, load.index) : id;
  };
  Rewriter rewrite(terms_, std::move(substitution));
  Stage& bound = member.bound = member.own;
  bound.Rewrite(rewrite);
  std::map<TermId, TermId> sorted;
  for (TermId& value : bound.values) value = Sorted(terms_, value, sorted);
  bound.shape = shape;
  bound.folded = 0;
  for (size_t slot = 0; slot < member.point.size(); ++slot) {
    if ((member.own.folded & AxisBit(slot)) != 0) bound.folded |= terms_.AxesOf(member.point[slot]);
  }
  bound.reverse = bound.kind == kRecurrence && member.point[0].addends[0].weight == -1;
}

std::optional<StepFamily> StepMatcher::FamilyOf(BufferId seed) const {
  StepFamily family;
  std::vector<StepMember> all = candidates_;
  std::vector<bool> has_joined(all.size());
  std::map<BufferId, Index> states;  // The offset of each, at the family's point.
  std::map<BufferId, Index> loaded;  // The same for what its members load.
  const auto point_of = [&](const Stage& stage) -> std::optional<Point> {
    if (stage.kind != kRecurrence) return AlignByLoads(terms_, stage, states);
    if (states.empty() && stage.stores[0].buffer == seed) {
      family.shape = stage.shape;
      return terms_.Axes(stage.shape);
    }
    std::optional<Point> point = AlignByLoads(terms_, stage, states);
    for (const Store& state : stage.stores) {
      const auto load = loaded.find(state.buffer);
      if (point || load == loaded.end()) continue;
      point = Align(terms_, state.offset, stage.shape, load->second);
      if (point && terms_.AxesOf(load->second) != AxesIn(family.shape)) point.reset();
    }
    return point && terms_.AxesOf((*point)[0]) == AxisBit(0) ? point : std::nullopt;
  };
  for (bool has_grown = true; std::exchange(has_grown, false);) {
    for (size_t i = 0; i < all.size(); ++i) {
      const Stage& stage = all[i].own;
      const std::optional<Point> point = has_joined[i] ? std::nullopt : point_of(stage);
      if (!point) continue;
      has_joined[i] = has_grown = true;
      all[i].point = *point;
      Rewriter rewrite(terms_, Substitution::Of(*point));
      for (const TermId load : terms_.Find(stage.values, TermKind::kLoad)) {
        loaded.try_emplace(terms_[load].id, rewrite(terms_[load].index));
      }
      for (const Store& store : stage.stores) {
        if (stage.kind == kRecurrence) states[store.buffer] = rewrite(store.offset);
      }
    }
  }

  std::map<BufferId, Index> places = states;
  for (size_t i = 0; i < all.size(); ++i) {
    if (!has_joined[i] || !all[i].is_shared) continue;
    const Store& total = all[i].own.totals[0];
    places[total.buffer] = Rewriter(terms_, Substitution::Of(all[i].point))(total.offset);
  }
  const auto is_state = [&](BufferId buffer) { return states.contains(buffer); };
  for (size_t i = 0; i < all.size(); ++i) {
    StepMember& member = all[i];
    // A cycle's parts join together or not at all.
    if (i > 0 && all[i - 1].index == member.index && has_joined[i - 1] != has_joined[i]) {
      return std::nullopt;
    }
    if (!has_joined[i]) continue;
    Bind(member, family.shape, places);
    if (std::ranges::none_of(Reads(terms_, member.bound), is_state)) {
      family.members.push_back(std::move(member));
    } else if (member.bound.kind == kRecurrence || member.is_shared) {
      return std::nullopt;
    }
  }

  // A shared fold runs as the recurrence after it does. Nothing that runs forwards may read either.
  std::set<BufferId> reversed;
  bool is_reversed = false;
  for (auto member = family.members.rbegin(); member != family.members.rend(); ++member) {
    if (member->bound.kind == kRecurrence) is_reversed = member->bound.reverse;
    if (member->is_shared) member->bound.reverse = is_reversed;
    for (const Store& store : member->bound.Writes()) {
      if (member->bound.reverse) reversed.insert(store.buffer);
    }
  }
  for (const StepMember& member : family.members) {
    if (member.bound.reverse || (member.bound.kind != kRecurrence && !member.is_shared)) continue;
    for (const TermId result : terms_.Find(member.bound.values, TermKind::kResult)) {
      if (reversed.contains(terms_[result].id)) return std::nullopt;
    }
  }
  return family;
}

std::optional<StepMember> StepMatcher::Follower(size_t index, const Shape& shape,
                                                const std::map<BufferId, Index>& places) const {
  const Stage& stage = stages_[index];
  if ((stage.kind != kMap && stage.kind != kFold) || !IsCandidate(stage) || !WritesAlone(stage)) {
    return std::nullopt;
  }
  std::optional<Stage> opened = Opened(stage);
  std::optional<Point> point = opened ? AlignByLoads(terms_, *opened, places) : std::nullopt;
  if (!point) return std::nullopt;
  StepMember member{index, *std::move(opened), *std::move(point)};
  Bind(member, shape, places);
  return member;
}

}  // namespace kiln
