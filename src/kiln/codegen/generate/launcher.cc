#include "kiln/codegen/generate/launcher.h"

#include <algorithm>
#include <span>
#include <tuple>
#include <utility>

namespace kiln {
namespace {

// Separate kernels compile side by side, and equal ones once, so a launch takes only so much.
constexpr size_t kMostJobs = 16;
constexpr int kLargestCost = 600;
constexpr size_t kMostBuffers = 128;
constexpr size_t kFewestAlike = 3;
// A job that runs sooner holds its temporaries for longer.
constexpr int64_t kLargestEarlyTemporary = 1 << 16;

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
template <typename Jobs>
void EmitForCuda(KernelBuilder& b, Jobs jobs, ir::Value block) {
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
    for (const Store& store : stage->Writes()) {
      writes.insert(store.buffer);
      // Other stages that share a buffer each write a part of it, in any order.
      if (stage->overwrites) reads.insert(store.buffer);
    }
  }
  Entry entry{std::move(job)};
  entry.cost = terms.Cost(kernel.Roots());
  entry.buffers = reads.size() + writes.size();
  for (const Stage* stage : kernel.Stages()) entry.nodes.push_back(stage->origin);
  if (!plan.target().is_cuda()) entry.work = WorkOf(terms, plan, kernel);
  for (const BufferId buffer : std::set(writes)) {
    writes.insert(plan.AliasesOf(buffer).begin(), plan.AliasesOf(buffer).end());
  }

  const size_t wave = PlaceOf(reads, writes);
  if (wave == waves_.size()) waves_.emplace_back();
  waves_[wave].push_back(std::move(entry));
  for (const BufferId buffer : reads) {
    writable_after_[buffer] = std::max(writable_after_[buffer], wave + 1);
  }
  for (const BufferId buffer : writes) {
    readable_after_[buffer] = std::max(readable_after_[buffer], wave + 1);
  }
}

// The host keeps to the graph's order, in which a job finds its inputs in the cache.
size_t Launcher::PlaceOf(const std::set<BufferId>& reads, const std::set<BufferId>& writes) const {
  const bool may_run_sooner =
      plan.target().is_cuda() && std::ranges::all_of(writes, [&](BufferId buffer) {
        return plan.IsInput(buffer) || plan.IsOutput(buffer) ||
               IsBelow(plan.ElementsOf(buffer), kLargestEarlyTemporary);
      });
  size_t wave = may_run_sooner || waves_.empty() ? 0 : waves_.size() - 1;
  const auto follow = [&](const std::set<BufferId>& buffers,
                          const std::map<BufferId, size_t>& after) {
    for (const BufferId buffer : buffers) {
      if (const auto found = after.find(buffer); found != after.end()) {
        wave = std::max(wave, found->second);
      }
    }
  };
  follow(reads, readable_after_);
  follow(writes, writable_after_);
  return wave;
}

void Launcher::Flush() {
  for (std::vector<Entry>& wave : std::exchange(waves_, {})) {
    if (plan.target().is_cuda()) {
      LaunchAlike(wave);
      std::ranges::stable_sort(wave, {}, &Job::block);
    }
    for (std::span<const Entry> rest = wave; !rest.empty();) {
      size_t count = 1;
      int cost = rest[0].cost;
      for (size_t buffers = rest[0].buffers; count < std::min(rest.size(), kMostJobs); ++count) {
        const Entry& next = rest[count];
        if (next.runs_alone || rest[0].runs_alone || next.block != rest[0].block ||
            next.block.cluster != 1 || cost + next.cost > kLargestCost || buffers >= kMostBuffers) {
          break;
        }
        cost += next.cost;
        buffers += next.buffers;
      }
      LaunchTogether(rest.first(count));
      rest = rest.subspan(count);
    }
  }
  readable_after_.clear();
  writable_after_.clear();
}

// Takes out the jobs that likely differ only in their buffers, as an optimizer's do. They need the
// code of one, however many they are.
void Launcher::LaunchAlike(std::vector<Entry>& wave) {
  const auto look = [](const Entry& x) {
    return std::tuple(x.schedule, x.tasks, x.cost, x.buffers);
  };
  std::map<decltype(look(wave[0])), size_t> counts;
  for (const Entry& entry : wave) ++counts[look(entry)];
  const auto alike = std::ranges::stable_partition(wave, [&](const Entry& x) {
    return counts[look(x)] < kFewestAlike || x.runs_alone || x.block.cluster != 1 ||
           !x.tasks.IsConstant();
  });
  plan.AddLaunches(alike.size(), [&](KernelBuilder& b, size_t i) {
    const Entry& job = alike[i];
    job.emit(b, b.Block(), {});
    return PlanBuilder::Launch{job.schedule, job.tasks, 0, job.block, job.nodes, job.microseconds};
  });
  wave.erase(alike.begin(), alike.end());
}

void Launcher::LaunchTogether(std::span<const Entry> jobs) {
  KernelBuilder b(plan);
  PlanBuilder::Launch launch{.block = jobs[0].block};
  for (const Entry& job : jobs) {
    launch.nodes.insert(launch.nodes.end(), job.nodes.begin(), job.nodes.end());
    launch.work = plan.CappedSum(launch.work, job.work);
    const Extent begin = launch.tasks;
    launch.tasks = plan.CappedSum(launch.tasks, job.tasks);
    launch.schedule += (launch.schedule.empty() ? "" : "; ") + job.schedule;
    launch.microseconds += job.microseconds;
    if (plan.target().is_cuda()) continue;
    if (jobs.size() > 1) {
      const ir::Value first = Max(b.FirstTask() - b.Int(begin), 0);
      const ir::Value last = Min(b.LastTask() - b.Int(begin), b.Int(job.tasks));
      b.If(first < last, [&] { job.emit(b, first, last); });
    } else {
      job.emit(b, b.FirstTask(), b.LastTask());
    }
  }
  if (plan.target().is_cuda()) EmitForCuda(b, jobs, b.Block());
  plan.AddLaunch(b, launch);
}

}  // namespace kiln
