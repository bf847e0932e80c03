#include "kiln/codegen/fusion/fuse.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "kiln/codegen/choose/fusion_profit.h"
#include "kiln/codegen/fusion/group.h"

namespace kiln {
namespace {

// Groups run in the order in which they were opened, so a stage may join any group that is not
// before the last one it depends on.
class SectionFuser {
 public:
  SectionFuser(Terms& terms, PlanBuilder& plan, std::set<BufferId>& needed, int most_folds)
      : terms_(terms), plan_(plan), needed_(needed), most_folds_(most_folds) {}

  std::vector<Group> Run(const std::vector<Stage>& stages) {
    for (size_t i = 0; i < stages.size(); ++i) {
      for (const BufferId buffer : Reads(terms_, stages[i])) last_read_at_[buffer] = i;
    }
    for (; position_ < stages.size(); ++position_) {
      const Stage& stage = stages[position_];
      if (stage.overwrites) earliest_ = groups_.size();
      Add(SplitDividedAxes(terms_, stage));
    }
    return std::move(groups_);
  }

 private:
  // The groups worth trying: the stage's last producer, and those that touch what it reads.
  std::vector<size_t> Candidates(const Stage& stage, const std::vector<BufferId>& reads) const {
    size_t earliest = earliest_;
    std::set<size_t> related;
    for (const BufferId buffer : reads) {
      if (const auto writer = last_writer_.find(buffer); writer != last_writer_.end()) {
        earliest = std::max(earliest, writer->second);
        related.insert(writer->second);
      }
      // Sharing a scalar saves nothing, and like stages that stay apart can share their code.
      const bool is_scalar = plan_.ElementsOf(buffer) == 1 && ElementCount(stage.shape) != 1;
      if (const auto reader = last_reader_.find(buffer);
          reader != last_reader_.end() && !is_scalar) {
        related.insert(reader->second);
      }
    }
    for (const Store& store : stage.Writes()) {
      if (const auto writer = last_writer_.find(store.buffer); writer != last_writer_.end()) {
        earliest = std::max(earliest, writer->second);
      }
    }
    // Folds to one value have only their launches to share.
    if (!groups_.empty() && stage.kind == Stage::Kind::kFold && groups_.back().rows() == 1) {
      related.insert(groups_.size() - 1);
    }
    constexpr size_t kMostCandidates = 4;
    std::vector<size_t> candidates(related.lower_bound(earliest), related.end());
    candidates.resize(std::min(candidates.size(), kMostCandidates));
    return candidates;
  }

  // What a later stage reads is taken to be stored, since that stage may not join.
  bool IsWorth(const Group& joined, const Group& before, const Stage& stage) const {
    const auto needed_from = [&](size_t position) {
      return [this, position](BufferId buffer) {
        const auto last = last_read_at_.find(buffer);
        return plan_.IsOutput(buffer) || needed_.contains(buffer) ||
               (last != last_read_at_.end() && last->second >= position);
      };
    };
    const auto needed_later = needed_from(position_ + 1);
    const std::array apart = {before.Build(needed_from(position_)),
                              Group(terms_, plan_, stage).Build(needed_later)};
    return IsWorthJoining(terms_, plan_, joined.Build(needed_later), apart);
  }

  size_t Join(const Stage& stage, const std::vector<BufferId>& reads) {
    for (const size_t candidate : Candidates(stage, reads)) {
      if (stage.kind != Stage::Kind::kMap && folds_[candidate] >= most_folds_) continue;
      Group& group = groups_[candidate];
      const auto adopt = [&](std::optional<Group> joined) {
        if (!joined || (joined->TakeDoubt() && !IsWorth(*joined, group, stage))) return false;
        group = *std::move(joined);
        return true;
      };
      Group grown = group;
      if ((grown.TryAdd(stage) && adopt(std::move(grown))) ||
          adopt(group.TryRegroupAround(stage))) {
        return candidate;
      }
    }
    groups_.emplace_back(terms_, plan_, stage);
    return groups_.size() - 1;
  }

  void Add(const Stage& stage) {
    const std::vector<BufferId> reads = Reads(terms_, stage);
    const size_t group = Join(stage, reads);
    if (stage.kind != Stage::Kind::kMap) ++folds_[group];
    for (const Store& store : stage.Writes()) last_writer_[store.buffer] = group;
    for (const BufferId buffer : reads) {
      last_reader_[buffer] = std::max(last_reader_[buffer], group);
      const auto writer = last_writer_.find(buffer);
      if (writer != last_writer_.end() && writer->second == group) continue;
      needed_.insert(buffer);
      if (writer != last_writer_.end()) groups_[writer->second].NoteRead(buffer);
    }
  }

  Terms& terms_;
  PlanBuilder& plan_;
  std::set<BufferId>& needed_;
  int most_folds_;
  std::vector<Group> groups_;
  std::map<size_t, int> folds_;  // By group.
  size_t earliest_ = 0;
  size_t position_ = 0;  // Of the stage being added.
  std::map<BufferId, size_t> last_read_at_;
  std::map<BufferId, size_t> last_writer_;
  std::map<BufferId, size_t> last_reader_;
};

}  // namespace

std::vector<FusedSection> Fuse(Terms& terms, PlanBuilder& plan,
                               const std::vector<Section>& sections, int most_folds) {
  std::set<BufferId> read_elsewhere;
  std::vector<std::vector<Group>> groups;
  groups.reserve(sections.size());
  for (const Section& section : sections) {
    groups.push_back(SectionFuser(terms, plan, read_elsewhere, most_folds).Run(section.stages));
  }
  const auto is_needed = [&](BufferId buffer) {
    return plan.IsOutput(buffer) || read_elsewhere.contains(buffer);
  };
  std::vector<FusedSection> fused;
  for (size_t i = 0; i < sections.size(); ++i) {
    FusedSection& section = fused.emplace_back();
    section.repeats = sections[i].repeats;
    for (const Group& group : groups[i]) section.kernels.push_back(group.Build(is_needed));
  }
  return fused;
}

}  // namespace kiln
