#include "kiln/codegen/generate/launcher.h"

#include <algorithm>
#include <span>
#include <utility>

namespace kiln {
namespace {

// Separate kernels compile side by side, and equal ones once, so a launch takes only so much.
constexpr size_t kMostJobs = 16;
constexpr int kLargestCost = 600;
constexpr size_t kMostBuffers = 128;

// Bytes moved, with an instruction an element counted as half a byte.
Extent WorkOf(const Terms& terms, PlanBuilder& plan, const FusedKernel& kernel) {
  Extent longest = 1;
  for (const Sweep& sweep : kernel.sweeps) longest = plan.Max(longest, sweep.length);
  const int each = 4 + terms.Cost(kernel.Roots()) / 2;
  // Only small amounts matter, and large ones must not overflow.
  constexpr int64_t kPlenty = 1 << 20;
  return plan.Min(kernel.rows(), kPlenty) * plan.Min(longest, kPlenty) * each;
}

// Each job has an arm of its own, which lets the emitter overlay their shared memory.
void EmitForCuda(KernelBuilder& b, std::span<const Job> jobs, ir::Value block) {
  const auto emit_first = [&] { jobs[0].emit(b, block, {}); };
  if (jobs.size() == 1) return emit_first();
  const ir::Value tasks = b.Int(jobs[0].tasks, kI32);
  b.If(block < tasks, emit_first, [&] { EmitForCuda(b, jobs.subspan(1), block - tasks); });
}

}  // namespace

void Launcher::NoteReads(const FusedKernel& kernel) {
  for (const TermId load : terms.Find(kernel.Roots(), TermKind::kLoad)) {
    read_buffers.insert(terms[load].id);
  }
}

void Launcher::Add(Job job, const FusedKernel& kernel) {
  if (job.tasks == 0) return;
  std::set<BufferId> reads;
  std::set<BufferId> writes;
  for (const Stage* stage : kernel.Stages()) {
    for (const BufferId buffer : Reads(terms, *stage)) reads.insert(buffer);
    for (const Store& store : stage->Writes()) writes.insert(store.buffer);
  }
  const auto meets = [](const std::set<BufferId>& a, const std::set<BufferId>& b) {
    return std::ranges::any_of(a, [&](BufferId buffer) { return b.contains(buffer); });
  };
  // An output may be the memory of an input that an earlier job still reads.
  const bool shares_input = meets(reads, reads_);
  const int cost = terms.Cost(kernel.Roots());
  const bool fits = !jobs_.empty() && !job.runs_alone && !jobs_[0].runs_alone &&
                    job.block == jobs_[0].block && job.block.cluster == 1 &&
                    jobs_.size() < kMostJobs && cost_ + cost <= kLargestCost &&
                    reads_.size() + writes_.size() < kMostBuffers;
  if (!fits || shares_input || meets(reads, writes_) || meets(writes, reads_)) Flush();

  jobs_.push_back(std::move(job));
  reads_.merge(reads);
  writes_.merge(writes);
  for (const Stage* stage : kernel.Stages()) nodes_.push_back(stage->origin);
  if (!plan.target().is_cuda()) work_ = plan.CappedSum(work_, WorkOf(terms, plan, kernel));
  cost_ += cost;
}

void Launcher::Flush() {
  if (jobs_.empty()) return;
  KernelBuilder b(plan);
  PlanBuilder::Launch launch{.work = work_, .block = jobs_[0].block, .nodes = std::move(nodes_)};
  for (const Job& job : jobs_) {
    const Extent begin = launch.tasks;
    launch.tasks = plan.CappedSum(launch.tasks, job.tasks);
    launch.schedule += (launch.schedule.empty() ? "" : "; ") + job.schedule;
    launch.microseconds += job.microseconds;
    if (plan.target().is_cuda()) continue;
    if (jobs_.size() > 1) {
      const ir::Value first = Max(b.FirstTask() - b.Int(begin), 0);
      const ir::Value last = Min(b.LastTask() - b.Int(begin), b.Int(job.tasks));
      b.If(first < last, [&] { job.emit(b, first, last); });
    } else {
      job.emit(b, b.FirstTask(), b.LastTask());
    }
  }
  if (plan.target().is_cuda()) EmitForCuda(b, jobs_, b.Block());
  plan.AddLaunch(b, launch);
  jobs_.clear();
  reads_.clear();
  writes_.clear();
  nodes_.clear();
  work_ = 0;
  cost_ = 0;
}

}  // namespace kiln
