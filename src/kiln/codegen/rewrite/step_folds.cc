#include "kiln/codegen/rewrite/step_folds.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "kiln/codegen/choose/rewrites.h"
#include "kiln/codegen/rewrite/passes.h"
#include "kiln/codegen/steps/loop_builder.h"

namespace kiln {
namespace {

using enum Stage::Kind;
using steps::LoopBuilder;

// Replaces a family by loops. A member that needs another's totals from memory waits for a later
// *wave*, whose loop runs the recurrences again.
class Waves {
 public:
  Waves(Terms& terms, PlanBuilder& plan, std::span<const Stage> stages, const StepMatcher& matcher,
        StepFamily family)
      : terms_(terms), plan_(plan), matcher_(matcher), family_(std::move(family)) {
    auto member = family_.members.begin();
    for (size_t i = 0; i < stages.size(); ++i) {
      if (member == family_.members.end() || member->index != i) Add(i, stages[i], nullptr);
      for (; member != family_.members.end() && member->index == i; ++member) {
        Add(i, member->bound, &*member);
      }
    }
  }

  // `wanted` has the buffers that are read after these stages.
  std::optional<std::vector<Stage>> Fuse(std::set<BufferId> wanted, bool is_cycle) {
    wanted_ = std::move(wanted);
    DropUnused();
    const auto is_wanted = [&](BufferId state) { return wanted_.contains(state); };
    const auto folds_a_step = [](const Item& item) {
      return item.member != nullptr && item.stage->kind == kFold && item.stage->folded > AxisBit(0);
    };
    if (!is_cycle && std::ranges::any_of(states_, is_wanted)) return std::nullopt;
    if (std::ranges::none_of(items_, folds_a_step) || !Order(is_cycle ? 1 : kMostWaves)) {
      return std::nullopt;
    }

    std::vector<Stage> stages;
    std::vector<std::pair<steps::Loop, steps::Tiling>> loops;
    for (int wave = 0; wave <= kMostWaves; ++wave) {
      for (const Item& item : items_) {
        if (item.member == nullptr && item.wave == wave) stages.push_back(*item.stage);
      }
      std::vector<const StepMember*> members;
      std::set<BufferId> written;
      Gather(wave, members, written);
      if (written.empty()) continue;
      std::optional<LoopBuilder> builder =
          LoopBuilder::Make(terms_, plan_, family_.shape, members, written);
      if (!builder) return std::nullopt;
      std::vector<Stage> cycle;
      for (const StepMember* member : members) {
        if (is_cycle && member->own.kind != kMap) cycle.push_back(member->own);
      }
      if (!is_cycle) AddFollowers(wave, *builder);
      loops.emplace_back(builder->loop(), builder->tiling());
      const ValueId origin = members.back()->own.origin;
      std::ranges::move(std::move(*builder).Finish(origin, std::move(cycle)),
                        std::back_inserter(stages));
    }
    if (!is_cycle && !AreWorthRunning(terms_, plan_, loops)) return std::nullopt;
    return stages;
  }

 private:
  static constexpr int kMostWaves = 4;

  struct Item {
    size_t index;
    const Stage* stage;
    const StepMember* member;
    std::vector<BufferId> loads;
    std::vector<BufferId> results;  // What a member reads of the family, at its own point.
    std::vector<BufferId> writes;
    int wave = 0;  // A stage that is no member runs before this wave's loop.
  };

  void Add(size_t index, const Stage& stage, const StepMember* member) {
    Item& item = items_.emplace_back(index, &stage, member, Reads(terms_, stage));
    for (const Store& store : stage.Writes()) item.writes.push_back(store.buffer);
    if (member == nullptr) return;
    for (const TermId result : terms_.Find(stage.values, TermKind::kResult)) {
      item.results.push_back(terms_[result].id);
    }
    for (const Store& store : stage.stores) {
      if (stage.kind == kRecurrence) states_.insert(store.buffer);
    }
  }

  // Members work out the maps that they read, which leaves most of those unused.
  void DropUnused() {
    std::set<BufferId> results;
    const auto is_used = [&](const Item& item) {
      return std::ranges::any_of(item.writes, [&](BufferId buffer) {
        return wanted_.contains(buffer) || results.contains(buffer);
      });
    };
    for (size_t known = 0; std::exchange(known, wanted_.size() + results.size()) !=
                           wanted_.size() + results.size();) {
      for (const Item& item : items_ | std::views::reverse) {
        if (!is_used(item)) continue;
        wanted_.insert(item.loads.begin(), item.loads.end());
        results.insert(item.results.begin(), item.results.end());
      }
    }
    std::erase_if(items_, std::not_fn(is_used));
  }

  // False if there would be more waves, as there are without end if a member waits for itself.
  bool Order(int most_waves) {
    std::map<BufferId, int> runs;  // The first wave that can run a recurrence or a shared fold.
    for (bool has_moved = true; std::exchange(has_moved, false);) {
      for (Item& item : items_) {
        const bool is_member = item.member != nullptr;
        for (const BufferId load : item.loads) item.wave = std::max(item.wave, ready_[load]);
        for (const BufferId name : item.results) item.wave = std::max(item.wave, runs[name]);
        // Those that write one buffer keep their order.
        for (const BufferId buffer : item.writes) {
          if (!is_member) item.wave = std::max(item.wave, ready_[buffer]);
        }
        const int ready = item.wave + (is_member ? 1 : 0);
        if (ready > most_waves) return false;
        for (const BufferId buffer : item.writes) {
          has_moved |= std::exchange(ready_[buffer], ready) != ready;
          runs[buffer] = item.wave;
        }
      }
    }
    return true;
  }

  // A wave's members and what they write, with the recurrences of earlier waves.
  void Gather(int wave, std::vector<const StepMember*>& members,
              std::set<BufferId>& written) const {
    for (const Item& item : items_) {
      if (item.member == nullptr) continue;
      const bool runs_again = item.stage->kind == kRecurrence || item.member->is_shared;
      if (item.wave == wave || (runs_again && item.wave < wave)) members.push_back(item.member);
      for (const BufferId buffer : item.writes) {
        if (item.wave == wave && wanted_.contains(buffer)) written.insert(buffer);
      }
    }
  }

  // Takes in the stages that wait for nothing but the loop's own totals.
  void AddFollowers(int wave, LoopBuilder& builder) {
    const auto is_ready = [&](BufferId buffer) {
      return wanted_.contains(buffer) && ready_[buffer] <= wave;
    };
    std::erase_if(items_, [&](const Item& item) {
      if (item.member != nullptr || item.wave != wave + 1) return false;
      return std::ranges::any_of(steps::kSides, [&](int side) {
        const auto follower =
            matcher_.Follower(item.index, family_.shape, builder.WholeTotals(side));
        return follower && std::ranges::all_of(Reads(terms_, follower->bound), is_ready) &&
               builder.TryFollower(*follower, side);
      });
    });
  }

  Terms& terms_;
  PlanBuilder& plan_;
  const StepMatcher& matcher_;
  const StepFamily family_;
  std::vector<Item> items_;
  std::set<BufferId> states_;
  std::set<BufferId> wanted_;
  std::map<BufferId, int> ready_;  // The first wave that can load it.
};

std::set<BufferId> ReadAfter(const LoweredProgram& program, const Section& section) {
  std::set<BufferId> read;
  for (const Section& other : program.sections) {
    for (const Stage& stage : other.stages) {
      for (const Store& store : stage.Writes()) {
        if (program.plan.IsOutput(store.buffer)) read.insert(store.buffer);
      }
      if (&other <= &section) continue;
      for (const BufferId buffer : Reads(program.terms, stage)) read.insert(buffer);
    }
    if (other.limit) read.insert(*other.limit);
  }
  return read;
}

bool FuseOneFamily(LoweredProgram& program, Section& section, const std::vector<bool>& contracts,
                   std::set<BufferId>& tried) {
  const StepMatcher matcher(program.terms, section.stages, contracts);
  for (const BufferId seed : matcher.Seeds()) {
    if (!tried.insert(seed).second) continue;
    std::optional<StepFamily> family = matcher.FamilyOf(seed);
    if (!family) continue;
    bool has_fold = false;
    for (const StepMember& member : family->members) {
      has_fold |= member.own.kind == kFold;
      if (member.own.kind == kRecurrence) tried.insert(member.own.stores[0].buffer);
    }
    if (!has_fold) continue;
    auto stages = Waves(program.terms, program.plan, section.stages, matcher, *std::move(family))
                      .Fuse(ReadAfter(program, section), /*is_cycle=*/false);
    if (!stages) continue;
    section.stages = *std::move(stages);
    return true;
  }
  return false;
}

}  // namespace

void FoldWithinSteps(LoweredProgram& program, const std::vector<bool>& contracts) {
  for (Section& section : program.sections) {
    std::set<BufferId> tried;
    while (!section.repeats && FuseOneFamily(program, section, contracts, tried)) {
    }
  }
}

std::optional<std::vector<Stage>> CloseCycle(Terms& terms, PlanBuilder& plan,
                                             std::span<const Stage> stages,
                                             const std::vector<bool>& contracts) {
  const StepMatcher matcher(terms, stages, contracts, /*is_cycle=*/true);
  std::optional<StepFamily> family = matcher.FamilyOf(stages.back().stores[0].buffer);
  if (!family || family->members.empty()) return std::nullopt;
  std::erase_if(family->members, [](const StepMember& member) { return member.own.kind == kMap; });
  std::set<BufferId> written;
  for (const Stage& stage : stages) {
    for (const Store& store : stage.Writes()) written.insert(store.buffer);
  }
  return Waves(terms, plan, stages, matcher, *std::move(family)).Fuse(written, /*is_cycle=*/true);
}

}  // namespace kiln
