#pragma once

#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kiln/codegen/tensor/stage.h"

namespace kiln {

// A stage, lined up with the steps and the states of a recurrence.
struct StepMember {
  size_t index = 0;  // Of the section's stage that it is, or is a part of.
  Stage own;         // In its own axes, working out the maps that it read.
  Point point;       // Those axes in the recurrence's.
  // In the recurrence's axes. What it reads of the family at its own point is a kResult.
  Stage bound;
  bool is_shared = false;  // A fold whose total feeds the states that it folds.
  bool contracts = false;  // A sum may take its products as multiply-adds.
};

// Recurrences of one shape, and the folds and maps that read their states point by point. Time is
// the first axis, and a recurrence that runs the other way is `reverse`.
struct StepFamily {
  Shape shape;
  std::vector<StepMember> members;  // In the section's order.
};

// Finds families, whatever layout ops and stored maps lie between their members.
class StepMatcher {
 public:
  // With `is_cycle`, the stages end in a recurrence, and the folds before it feed its states.
  StepMatcher(Terms& terms, std::span<const Stage> stages, const std::vector<bool>& contracts,
              bool is_cycle = false);

  // The first state of each recurrence.
  std::vector<BufferId> Seeds() const;
  // Nothing if one of its recurrences reads states from other points, or from steps yet to come.
  std::optional<StepFamily> FamilyOf(BufferId seed) const;

  // A map or a fold that reads one of these buffers at its own point, and so has the same points.
  std::optional<StepMember> Follower(size_t index, const Shape& shape,
                                     const std::map<BufferId, Index>& places) const;

 private:
  std::optional<Stage> Opened(const Stage& stage) const;
  bool WritesAlone(const Stage& stage) const;
  void Bind(StepMember& member, const Shape& shape, const std::map<BufferId, Index>& places) const;

  Terms& terms_;
  std::span<const Stage> stages_;
  std::map<BufferId, int> writers_;
  std::map<BufferId, std::pair<Shape, TermId>> maps_;
  std::vector<StepMember> candidates_;
};

}  // namespace kiln
