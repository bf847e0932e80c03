#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "kiln/codegen/fusion/binding.h"
#include "kiln/codegen/fusion/fused_kernel.h"
#include "kiln/codegen/plan_builder.h"

namespace kiln {

// The stages of one kernel, while more may still join. A stage joins only if each element that it
// reads of the group's own results is one that the same task has at hand.
class Group {
 public:
  // `finishes` marks a fold of partial results, which is never cut into parts again.
  Group(Terms& terms, PlanBuilder& plan, const Stage& seed, bool finishes);

  bool TryAdd(const Stage& stage, bool finishes = false);
  // The same stages around another seed, which comes last. This is how a fold takes in the maps
  // before it, and a row fold the column folds.
  std::optional<Group> TryRegroupAround(const Stage& seed) const;

  // Whether the buffer is the total of a fold that only gives partial results here.
  bool IsPartial(BufferId buffer) const;
  // Sends that fold's partial results to a temporary, and gives the stage that combines them.
  Stage Finish(BufferId buffer);
  // Call when a later kernel reads the buffer: it must then stay complete at this kernel's end.
  void NoteRead(BufferId buffer);

  const Extent& rows() const { return rows_; }
  // `needed` are the buffers that other kernels or the caller read.
  FusedKernel Build(const std::function<bool(BufferId)>& needed) const;

 private:
  // Sweeps with a higher number need the totals of lower ones.
  struct SweepKey {
    int number = 0;
    Extent length;
    bool reverse = false;
    auto operator<=>(const SweepKey&) const = default;
  };

  struct Member {
    Stage stage;
    SweepKey sweep;
    bool is_tied = false;  // If not, any later sweep of that length will do.
  };

  struct Product {
    std::optional<size_t> member;  // None for the custom stage.
    Index offset;
    std::optional<TermId> value;  // None if it is not at hand in this kernel.
    bool is_total = false;
  };

  bool TryBinding(const Stage& stage, const Binding& binding, bool finishes);
  bool SuitsLayout(const Stage& original, const Stage& bound, bool finishes) const;
  bool ForwardProducts(Stage& stage) const;
  std::optional<Member> Place(Stage stage) const;
  void Record(Member member);
  void RecordCustom(const Stage& seed);
  bool GivesPartials(const Stage& stage) const;

  Terms* terms_;
  PlanBuilder* plan_;
  Frame frame_;
  Extent rows_;
  std::optional<Extent> columns_;  // None while there are only maps, of one value a row.
  Layout layout_;
  std::optional<Stage> custom_;
  std::vector<Stage> originals_;
  std::vector<Member> members_;
  std::map<BufferId, Product> products_;
  bool is_settled_ = false;
};

}  // namespace kiln
