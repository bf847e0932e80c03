#include "kiln/codegen/event/schedule_events.h"

#include "kiln/codegen/event/stages.h"

namespace kiln {

ScheduledProgram Schedule(const EventKernel& kernel, const Target& target) {
  PlanBuilder plan(target, kernel.symbols.size());
  plan.AddDemands(kernel.demands);
  const event::EventProgram program(kernel);
  const event::PlanParts parts{plan, program, event::DeclareColumns(plan, kernel),
                               event::Invariants(plan, program)};
  if (target.is_cuda()) {
    event::ScheduleForCuda(parts);
  } else {
    event::ScheduleForHost(parts);
  }
  return plan.Finish();
}

}  // namespace kiln
