#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "kiln/codegen/event/event_access.h"
#include "kiln/codegen/event/event_program.h"
#include "kiln/codegen/event/invariants.h"
#include "kiln/codegen/plan_builder.h"

// What the schedules of both targets are put together from.
namespace kiln::event {

struct PlanParts {
  PlanBuilder& plan;
  const EventProgram& program;
  Columns columns;
  Invariants invariants;
};

// The state of one pass in one task or thread: its sums and whether it has met a fault.
class PassEmitter {
 public:
  PassEmitter(KernelBuilder& kernel, const PlanParts& parts, const Pass& pass, int lanes);

  ir::ComplexValue LoadInput(const EventWindow& events, NodeId input) const;
  // The body of the loop over events. Only the `counted` lanes add to the sums or fault. `loaded`
  // holds inputs that are at hand already.
  void EmitEvents(const EventWindow& events, ir::Value counted, const InvariantReader& invariants,
                  const Workspace& workspace,
                  const std::map<NodeId, ir::ComplexValue>& loaded = {}) const;
  // After the loop: reports the faults of the `counted` lanes, and gives each lane's sums, in the
  // order of Pass::sums.
  std::vector<ir::Value> Finish(ir::Value counted = {}) const;

 private:
  class EventEvaluator;

  KernelBuilder& kernel_;
  const PlanParts& parts_;
  const Pass& pass_;
  std::map<NodeId, ir::Variable> sums_;
  std::map<uint64_t, ir::Variable> faults_;  // By message.
};

// Computes and stores the reduced outputs from the finished sums, on one thread.
void EmitTotals(KernelBuilder& kernel, const PlanParts& parts, ir::MemoryId sums);

// The most reals that one event's arrays take in any pass.
int64_t WorkspaceSize(const EventProgram& program);
// The widest subgroup, or 1.
int SubgroupWidth(const EventProgram& program);

// The two schedules. Each sums fixed shares of the events, and then the shares in a fixed order, so
// that results never depend on timing or on the number of threads.
void ScheduleForHost(const PlanParts& parts);
void ScheduleForCuda(const PlanParts& parts);

}  // namespace kiln::event
