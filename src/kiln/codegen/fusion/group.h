#pragma once

#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "kiln/codegen/fusion/binding.h"
#include "kiln/codegen/fusion/fused_kernel.h"
#include "kiln/codegen/plan_builder.h"

namespace kiln {

// The stages of one kernel, while more may still join. A stage joins only if each element that it
// reads of the group's own results is one that the same task has at hand.
class Group {
 public:
  Group(Terms& terms, PlanBuilder& plan, const Stage& seed);

  // Adds the stage if that is legal, in a smooth way if there is one. See FitsSmoothly.
  bool TryAdd(const Stage& stage);
  // The same stages around another seed, which comes last. This is how a fold takes in the maps
  // before it, and a row fold the column folds.
  std::optional<Group> TryRegroupAround(const Stage& seed) const;

  // Call when a later kernel reads the buffer: it must then stay complete at this kernel's end.
  void NoteRead(BufferId buffer);

  // Whether a stage has joined in a way that is not smooth, since the last call.
  bool TakeDoubt() { return std::exchange(has_doubt_, false); }

  const Extent& rows() const { return rows_; }
  // `needed` are the buffers that other kernels or the caller read.
  FusedKernel Build(const std::function<bool(BufferId)>& needed) const;

 private:
  // Sweeps with a higher level need the totals of lower ones.
  struct SweepKey {
    int level = 0;
    Extent length;
    bool reverse = false;
    auto operator<=>(const SweepKey&) const = default;
  };

  struct Member {
    Stage stage;
    SweepKey sweep;
    bool is_tied = false;  // If not, any later sweep of that length will do.
  };

  // What the group itself makes for a buffer.
  struct Known {
    std::optional<size_t> member;  // None for the custom stage.
    Index offset;
    std::optional<TermId> value;  // None if it is not at hand in this kernel.
    bool is_total = false;
  };

  bool TryBinding(const Stage& stage, const Binding& binding, bool only_smoothly);
  bool TryColumnStage(const Stage& stage);
  bool Forward(Stage& stage, const std::map<BufferId, Known>& at_hand) const;
  std::optional<Member> Place(Stage stage) const;
  void Record(Member member);
  void RecordCustom(const Stage& seed);

  Terms* terms_;
  PlanBuilder* plan_;
  Frame frame_;
  Extent rows_;
  std::optional<Extent> columns_;  // None while there are only maps, of one value a row.
  bool lies_across_rows_ = false;
  bool turns_rows_ = false;
  std::optional<Stage> custom_;
  std::vector<Stage> originals_;
  std::vector<Member> members_;
  std::vector<Stage> column_stages_;
  std::map<BufferId, Known> known_;
  std::map<BufferId, Known> known_by_column_;  // After the last row.
  bool is_settled_ = false;
  bool has_doubt_ = false;
};

}  // namespace kiln
