#pragma once

#include <vector>

#include "kiln/codegen/steps/step_loop.h"

namespace kiln::steps {

// A loop whose steps are left with only what differs from one element and step to the next. They
// read the rest as kResult terms.
struct StepWork {
  StepWork(Terms& terms, const Loop& whole);

  struct Operand {
    BufferId name;
    TermId term;
    AxisSet sides;  // Along which its values are laid out.
  };

  // Whether the term differs along both sides, as far as they have more than one element.
  bool IsFull(const Terms& terms, TermId term) const;

  Loop loop;
  std::vector<Operand> residents;  // The same at every step, so a tile holds them.
  std::vector<Operand> staged;     // Along one side, so a block works each out once.
  // What the forward carries' steps work out, and is too costly to work out again on the way back.
  std::vector<TermId> kept;
};

}  // namespace kiln::steps
