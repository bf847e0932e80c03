#include <algorithm>
#include <bit>

#include "kiln/base/format.h"
#include "kiln/base/rounding.h"
#include "kiln/codegen/event/stages.h"

namespace kiln::event {
namespace {

using ir::Value;

constexpr int64_t kMostTasks = 512;
// Instructions times events: enough that a task's start and its sums across lanes do not show.
constexpr int64_t kLeastTaskCost = int64_t{1} << 17;
constexpr int kSumsAtOnce = 8;

Value SumOfLanes(Value value) {
  while (value.lanes() > 1) {
    const int half = value.lanes() / 2;
    value = ir::Lanes(value, 0, half) + ir::Lanes(value, half, half);
  }
  return value;
}

// An event's instructions are one long chain, so the narrow cores idle unless several registers of
// events go side by side. That multiplies the code, which only a short program repays.
int LanesFor(const Cpu& cpu, const EventProgram& program, int64_t cost) {
  constexpr int64_t kLargestCost = 600;
  const int registers =
      cpu.has_masks ? 1 : std::bit_floor<unsigned>(std::clamp<int64_t>(kLargestCost / cost, 1, 4));
  return std::max(registers * cpu.vector_bytes / SizeOf(program.kernel().precision),
                  SubgroupWidth(program));
}

class HostSchedule {
 public:
  explicit HostSchedule(const PlanParts& parts)
      : parts_(parts),
        plan_(parts.plan),
        program_(parts.program),
        events_(program_.kernel().EventCount()),
        cost_(std::max<int64_t>(1, program_.Cost(program_.event_nodes()))),
        lanes_(LanesFor(plan_.target().cpu(), program_, cost_)),
        padded_sums_(RoundUp(program_.sum_count(), kSumsAtOnce)) {
    // The events that fill no whole vector get a task of their own, so that in any task the same
    // lanes count at every turn.
    const Extent whole_vectors = plan_.FloorDiv(events_, lanes_);
    whole_events_ = whole_vectors * lanes_;
    const int64_t least_vectors = std::bit_floor<uint64_t>(kLeastTaskCost / cost_ / lanes_ | 1);
    events_per_task_ = plan_.Max(plan_.CeilDiv(whole_vectors, kMostTasks), least_vectors) * lanes_;
    tasks_ = plan_.CeilDiv(whole_events_, events_per_task_) +
             plan_.LessEqual(whole_events_ + 1, events_);
    partials_ = plan_.AddTemporary(kF64, tasks_ * padded_sums_);
  }

  void AddEventKernel() {
    KernelBuilder kernel(plan_);
    const InvariantReader invariants = parts_.invariants.Open(kernel, program_.event_nodes());
    Workspace workspace{{}, kernel.Constant(kI64, int64_t{0}), lanes_, lanes_};
    if (const int64_t size = WorkspaceSize(program_); size > 0) {
      workspace.memory = kernel.ThreadScratch(program_.kernel().precision, size * lanes_);
    }
    kernel.For(kernel.FirstTask(), kernel.LastTask(), 1, [&](Value task) {
      const Value whole = kernel.Int(whole_events_);
      const Value begin = ir::Min(task * kernel.Int(events_per_task_), whole);
      const Value end = ir::Select(
          begin < whole, ir::Min(begin + kernel.Int(events_per_task_), whole), kernel.Int(events_));
      const EventWindow first(kernel, begin, lanes_, whole_events_ == events_ ? Value() : end);
      for (const Pass& pass : program_.passes()) {
        const PassEmitter emitter(kernel, parts_, pass, lanes_);
        kernel.For(begin, end, lanes_, [&](Value event) {
          emitter.EmitEvents(first.MovedTo(event), {}, invariants.Anchored(event), workspace);
        });
        StorePartials(kernel, emitter.Finish(first.mask()), first.mask(),
                      task * padded_sums_ + pass.first_sum);
      }
    });
    const std::string schedule = Format("events, {} lanes, {} passes, {} sums", lanes_,
                                        program_.passes().size(), program_.sum_count());
    // Eight instructions on one event take about as long as moving four bytes.
    plan_.AddLaunch(kernel, {schedule, tasks_, events_ * (8 + cost_ / 2)});
  }

  void AddTotalKernel() {
    KernelBuilder kernel(plan_);
    const ir::MemoryId totals = kernel.ThreadScratch(kF64, padded_sums_);
    kernel.For(0, kernel.Int(padded_sums_), kSumsAtOnce, [&](Value first) {
      const ir::Variable sum = kernel.Var(kernel.Constant({kF64, kSumsAtOnce}, 0.0));
      const Value exists = kernel.LaneIndex({kI64, kSumsAtOnce}) + first < program_.sum_count();
      kernel.For(0, kernel.Int(tasks_), 1, [&](Value task) {
        sum.Set(sum.Get() + kernel.Load(kernel.Bind(partials_), task * padded_sums_ + first,
                                        kSumsAtOnce, {exists}));
      });
      kernel.Store(totals, first, sum.Get());
    });
    EmitTotals(kernel, parts_, totals);
    plan_.AddLaunch(kernel, {"event totals", 1, 0});
  }

 private:
  // Through memory, so that the code that sums across lanes is there only once.
  void StorePartials(KernelBuilder& kernel, const std::vector<Value>& sums, Value counted,
                     Value offset) const {
    if (sums.empty()) return;
    const int64_t count = std::ssize(sums);
    const ir::MemoryId staged = kernel.ThreadScratch(kF64, count * lanes_);
    for (int64_t i = 0; i < count; ++i) kernel.Store(staged, i * lanes_, sums[i]);
    kernel.For(0, kernel.Int(count), 1, [&](Value i) {
      const Value sum = kernel.Load(staged, i * lanes_, lanes_);
      kernel.Store(kernel.Bind(partials_), offset + i,
                   SumOfLanes(counted ? ir::Select(counted, sum, 0.0) : sum));
    });
  }

  const PlanParts& parts_;
  PlanBuilder& plan_;
  const EventProgram& program_;
  Extent events_;
  int64_t cost_;
  int lanes_;
  int64_t padded_sums_;
  Extent whole_events_;
  Extent events_per_task_;
  Extent tasks_;
  BufferId partials_ = 0;  // By task, then by sum.
};

}  // namespace

void ScheduleForHost(const PlanParts& parts) {
  HostSchedule schedule(parts);
  if (!parts.program.passes().empty()) schedule.AddEventKernel();
  if (!parts.program.total_nodes().empty()) schedule.AddTotalKernel();
}

}  // namespace kiln::event
