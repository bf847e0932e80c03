#include <algorithm>
#include <bit>

#include "kiln/base/format.h"
#include "kiln/codegen/event/stages.h"

namespace kiln::event {
namespace {

using ir::Value;

constexpr int kLeastThreads = 128;
constexpr int kTotalThreads = 512;
constexpr int kSpareRegisters = 30;  // For addresses, and the insides of divisions and functions.
constexpr int kSumsAtOnce = 16;
constexpr int kPartialsInFlight = 12;
constexpr int64_t kMostTotalsInShared = 4096;
constexpr size_t kMostInputsLoadedAhead = 4;
constexpr int64_t kMostWorkspaceBytes = int64_t{512} << 20;

// The registers that a pass's values take at its busiest point.
int64_t PeakRegisters(const ExprGraph& graph, const Pass& pass) {
  std::map<NodeId, NodeId> last_uses;
  for (const NodeId id : pass.nodes) {
    const Node& node = graph[id];
    if (node.IsEffect() || node.IsArray()) continue;  // These take their operands at once.
    for (NodeId operand : node.operands) {
      if (graph[operand].op == NodeOp::kNeg) operand = graph[operand].operands[0];
      if (graph[operand].stage == Stage::kEvent) last_uses[operand] = id;
    }
  }
  std::map<NodeId, int64_t> changes;
  for (const auto& [id, last_use] : last_uses) {
    changes[id] += SizeOf(graph[id].dtype) / 4;
    changes[last_use] -= SizeOf(graph[id].dtype) / 4;
  }
  int64_t live = 0;
  int64_t peak = 0;
  for (const auto& [id, change] : changes) peak = std::max(peak, live += change);
  return peak + 2 * std::ssize(pass.sums);
}

// As many threads as fit in a multiprocessor's registers. Large blocks leave fewer partial sums.
ir::BlockShape ChooseBlock(const EventProgram& program, const Gpu& limits) {
  int64_t registers = 0;
  for (const Pass& pass : program.passes()) {
    registers = std::max(registers, PeakRegisters(program.graph(), pass));
  }
  registers -= registers / 8;  // The assembler finds a tighter order.
  const int most = std::min(8, limits.threads_per_multiprocessor / kLeastThreads);
  const int64_t fit = kRegistersPerMultiprocessor / kLeastThreads / (registers + kSpareRegisters);
  const int small_blocks = std::clamp<int64_t>(fit, 2, most);
  if (small_blocks == 3) return {kLeastThreads, small_blocks};
  return {2 * kLeastThreads, small_blocks / 2};
}

Value SumOfThreads(KernelBuilder& kernel, Value value, int threads) {
  for (int distance = 1; distance < threads; distance *= 2) {
    value = value + ir::WarpShuffle(value, kernel.LaneOfWarp() ^ distance);
  }
  return value;
}

class CudaSchedule {
 public:
  explicit CudaSchedule(const PlanParts& parts)
      : parts_(parts),
        plan_(parts.plan),
        program_(parts.program),
        events_(program_.kernel().EventCount()),
        block_(ChooseBlock(program_, plan_.target().gpu())),
        workspace_size_(WorkspaceSize(program_) * block_.threads),
        most_blocks_(block_.blocks_per_multiprocessor * plan_.target().gpu().multiprocessors) {
    if (workspace_size_ > 0) {
      const int64_t bytes = workspace_size_ * SizeOf(program_.kernel().precision);
      most_blocks_ = std::clamp<int64_t>(kMostWorkspaceBytes / bytes, 1, most_blocks_);
    }
    blocks_ = plan_.Min(plan_.CeilDiv(events_, block_.threads), most_blocks_);
    partials_ = plan_.AddTemporary(kF64, program_.sum_count() * most_blocks_);
  }

  void AddEventKernel() {
    KernelBuilder kernel(plan_);
    const InvariantReader invariants =
        parts_.invariants.OpenForBlock(kernel, program_.event_nodes());
    Workspace workspace;
    if (workspace_size_ > 0) {
      // Local memory would be reserved for every thread that the GPU can hold, and for good.
      const BufferId buffer =
          plan_.AddTemporary(program_.kernel().precision, blocks_ * workspace_size_);
      workspace = {kernel.Bind(buffer), ThreadOffset(kernel, workspace_size_), block_.threads};
    }
    const int64_t staged_sums = std::min<int64_t>(program_.sum_count(), kSumsAtOnce);
    if (staged_sums > 0) staged_ = kernel.Shared(kF64, staged_sums * block_.threads);
    for (const Pass& pass : program_.passes()) {
      const PassEmitter emitter(kernel, parts_, pass, 1);
      EmitLoop(pass, emitter, invariants, workspace);
      StorePartials(kernel, emitter.Finish(), pass.first_sum);
    }
    const std::string schedule =
        Format("events, one a thread, {} threads a multiprocessor, {} passes, {} sums",
               block_.threads * block_.blocks_per_multiprocessor, program_.passes().size(),
               program_.sum_count());
    plan_.AddLaunch(kernel, {schedule, blocks_, 0, block_});
  }

  // One block, in which a team of threads takes one sum at a time.
  void AddTotalKernel() {
    KernelBuilder kernel(plan_);
    const int64_t count = std::max<int64_t>(program_.sum_count(), 1);
    const ir::MemoryId totals = count <= kMostTotalsInShared
                                    ? kernel.Shared(kF64, count)
                                    : kernel.Bind(plan_.AddTemporary(kF64, count));
    const int team = std::clamp<int>(kTotalThreads / std::bit_ceil<uint64_t>(count), 8, kWarpSize);
    const int threads =
        std::min<int64_t>((count * team + kWarpSize - 1) & -kWarpSize, kTotalThreads);
    const Value thread = kernel.Thread();
    const Value member = thread & (team - 1);
    const Value blocks = kernel.Int(blocks_, kI32);
    kernel.For(0, program_.sum_count(), threads / team, [&](Value first_sum) {
      const Value number = first_sum + thread / team;
      const Value row = ir::Convert(ir::Min(number, count - 1), kI64) * most_blocks_;
      const ir::Variable sum = kernel.Var(kernel.Constant(kF64, 0.0));
      kernel.For(member, blocks, team * kPartialsInFlight, [&](Value first) {
        for (int i = 0; i < kPartialsInFlight; ++i) {
          sum.Set(sum.Get() + kernel.Load(kernel.Bind(partials_),
                                          row + ir::Convert(first, kI64) + i * team, 1,
                                          {first + i * team < blocks}));
        }
      });
      kernel.Store(totals, number, SumOfThreads(kernel, sum.Get(), team),
                   {ir::Eq(member, 0) & (number < count)});
    });
    kernel.Barrier();
    kernel.If(ir::Eq(thread, 0), [&] { EmitTotals(kernel, parts_, totals); });
    plan_.AddLaunch(kernel, {"event totals", 1, 0, {threads}});
  }

 private:
  static Value ThreadOffset(KernelBuilder& kernel, int64_t block_stride) {
    return ir::Convert(kernel.Block(), kI64) * block_stride + ir::Convert(kernel.Thread(), kI64);
  }

  // A thread has few others to hide behind, so it asks for its next event's inputs early.
  std::vector<NodeId> InputsToLoadAhead(const Pass& pass) const {
    std::vector<NodeId> inputs;
    for (const NodeId id : pass.nodes) {
      if (program_.graph()[id].op == NodeOp::kInput) inputs.push_back(id);
    }
    if (inputs.size() > kMostInputsLoadedAhead) inputs.clear();
    return inputs;
  }

  void EmitLoop(const Pass& pass, const PassEmitter& emitter, const InvariantReader& invariants,
                const Workspace& workspace) const {
    KernelBuilder& kernel = invariants.kernel();
    const Value first = ThreadOffset(kernel, block_.threads);
    const Value end = kernel.Int(events_);
    const Value step = kernel.Int(blocks_ * block_.threads);
    // Shuffles need whole warps, even past the last event.
    const bool whole_warps = SubgroupWidth(program_) > 1;

    std::map<NodeId, std::pair<ir::Variable, ir::Variable>> ahead;
    for (const NodeId id : InputsToLoadAhead(pass)) {
      const auto [re, im] = emitter.LoadInput({kernel, first, 1, end}, id);
      ahead[id] = {kernel.Var(re), kernel.Var(im ? im : re)};
    }
    kernel.For(
        first, whole_warps ? (end + (kWarpSize - 1)) & -kWarpSize : end, step, [&](Value event) {
          std::map<NodeId, ir::ComplexValue> loaded;
          for (const auto& [id, held] : ahead) {
            loaded[id] = {held.first.Get(), held.second.Get()};
            const auto [re, im] = emitter.LoadInput({kernel, event + step, 1, end}, id);
            held.first.Set(re);
            held.second.Set(im ? im : re);
          }
          const EventWindow events(kernel, event, 1, whole_warps ? end : Value());
          emitter.EmitEvents(events, events.mask(), invariants.Anchored(event), workspace, loaded);
        });
  }

  // Transposed through shared memory: far less code than a tree of shuffles for each sum.
  void StorePartials(KernelBuilder& kernel, const std::vector<Value>& sums,
                     int64_t first_sum) const {
    const int team = block_.threads / kSumsAtOnce;
    const Value thread = kernel.Thread();
    const Value own_sum = thread / team;
    for (int first = 0; first < std::ssize(sums); first += kSumsAtOnce) {
      const int count = std::min<int64_t>(kSumsAtOnce, std::ssize(sums) - first);
      kernel.Barrier();
      for (int i = 0; i < count; ++i)
        kernel.Store(staged_, thread + i * block_.threads, sums[first + i]);
      kernel.Barrier();
      const Value row = ir::Min(own_sum, count - 1) * block_.threads;
      const ir::Variable sum = kernel.Var(kernel.Constant(kF64, 0.0));
      // Each team starts at its own column, which keeps teams off each other's banks.
      const auto add = [&](Value column) {
        sum.Set(sum.Get() + kernel.Load(staged_, row + ((thread + column) & (block_.threads - 1))));
      };
      kernel.For(0, block_.threads, team, add, 4);
      const Value number = ir::Convert(own_sum, kI64) + (first_sum + first);
      kernel.Store(
          kernel.Bind(partials_), number * most_blocks_ + ir::Convert(kernel.Block(), kI64),
          SumOfThreads(kernel, sum.Get(), team), {ir::Eq(thread % team, 0) & (own_sum < count)});
    }
  }

  const PlanParts& parts_;
  PlanBuilder& plan_;
  const EventProgram& program_;
  Extent events_;
  ir::BlockShape block_;
  int64_t workspace_size_;  // Of a block, in reals.
  int64_t most_blocks_;
  Extent blocks_;
  BufferId partials_ = 0;  // By sum, then by block.
  ir::MemoryId staged_;
};

}  // namespace

void ScheduleForCuda(const PlanParts& parts) {
  CudaSchedule schedule(parts);
  if (!parts.program.passes().empty()) schedule.AddEventKernel();
  if (!parts.program.total_nodes().empty()) schedule.AddTotalKernel();
}

}  // namespace kiln::event
