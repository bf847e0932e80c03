#include "tests/simulator/machine/grid.h"

#include <algorithm>
#include <ranges>
#include <vector>

#include "kiln/base/rounding.h"
#include "tests/simulator/machine/simulator.h"
#include "tests/simulator/machine/tensor_cores.h"

namespace kiln::simulator {
namespace {

using enum Warp::State;

// A loop that polls so often while nothing is written waits for a block that has not started.
constexpr int kMostIdleRounds = 1000;

// The instruction's line in the printed kernel, which leaves out constants.
std::string TextOf(const ir::Kernel& kernel, ir::Id id) {
  const auto is_printed = [](const auto& other) { return other.opcode != ir::Opcode::kConstant; };
  std::string text = ir::ToString(kernel);
  for (auto later = std::ranges::count_if(kernel.code | std::views::drop(id), is_printed);
       later > 0; --later) {
    text.erase(text.rfind('\n'));
  }
  return text.substr(text.find_first_not_of(' ', text.rfind('\n') + 1));
}

class Grid {
 public:
  explicit Grid(const GridLaunch& launch)
      : launch_(launch),
        shape_(launch.kernel.block),
        block_warps_(CeilDiv(shape_.threads, kWarpSize)),
        memories_(launch.kernel, launch.arguments, launch.buffers),
        warps_(static_cast<size_t>(block_warps_) * shape_.cluster),
        registers_(warps_.size() * launch.code.register_bytes),
        passages_(warps_.size()) {
    for (int i = 0; i < std::ssize(warps_); ++i) {
      const int first_thread = i % block_warps_ * kWarpSize;
      const Mask threads = ~Mask{0} >> std::max(first_thread + kWarpSize - shape_.threads, 0);
      warps_[i] = {.registers = registers_.data() + i * launch.code.register_bytes,
                   .memories = &memories_,
                   .arguments = launch.arguments,
                   .tensors = launch.tensors,
                   .index = i,
                   .rank = i / block_warps_,
                   .first_thread = first_thread,
                   .threads = threads,
                   .active = threads};
      for (const Action& action : launch.code.prologue) action(warps_[i]);
    }
  }

  void RunCluster(int first_block) {
    memories_.StartCluster();
    for (Warp& warp : warps_) {
      warp.block = first_block + warp.rank;
      warp.state = kRunning;
      warp.next_step = 0;
      warp.has_met_cluster = false;
      warp.copy_groups.assign(1, {});
      warp.product_groups.assign(1, {});
      warp.store_groups.assign(1, {});
      warp.product_steps.clear();
      passages_[warp.index] = {};
    }
    for (int idle_rounds = 0; !std::ranges::all_of(warps_, IsIn(kDone));) {
      const int64_t writes = memories_.write_count();
      // Every other cluster runs its warps backwards, so that neither order can be relied on.
      const bool is_backwards = first_block / shape_.cluster % 2 != 0;
      for (size_t i = 0; i < warps_.size(); ++i) {
        Run(warps_[is_backwards ? warps_.size() - 1 - i : i]);
      }
      if (ReleaseBarriers() || memories_.write_count() != writes) {
        idle_rounds = 0;
      } else if (++idle_rounds == kMostIdleRounds) {
        ReportDeadlock();
      }
    }
    CheckRemoteWrites();
    CheckWarpGroups();
  }

 private:
  // A warp's history at the cluster's barrier.
  struct Passage {
    std::vector<uint32_t> arrivals;  // What each released.
    size_t waits = 0;
  };

  static std::function<bool(const Warp&)> IsIn(Warp::State state) {
    return [=](const Warp& warp) { return warp.state == state; };
  }

  std::span<Warp> WarpsOf(int rank) {
    return std::span(warps_).subspan(static_cast<size_t>(rank) * block_warps_, block_warps_);
  }

  [[noreturn]] void Report(const Warp& warp, size_t step, const Offence& offence) const {
    const ir::Id id = launch_.code.steps[step].instruction;
    throw Violation(Format("{}, instruction {} `{}`, block {}, thread {}: {}", launch_.name, id,
                           TextOf(launch_.kernel, id), warp.block,
                           warp.first_thread + offence.thread, offence.what));
  }

  void Run(Warp& warp) {
    if (warp.state == kSpin) warp.state = kRunning;
    RaceDetector& races = memories_.races();
    while (warp.state == kRunning) {
      TakeSteps(warp);
      if (warp.state == kWarpSync) {
        races.Meet(warp.index, 1);
      } else if (warp.state == kClusterArrive || warp.state == kClusterArriveRelaxed) {
        Passage& passage = passages_[warp.index];
        if (passage.arrivals.size() != passage.waits) {
          Report(warp, warp.next_step - 1, {0, "arrives again before it has waited"});
        }
        passage.arrivals.push_back(warp.state == kClusterArrive ? races.Release() : 0);
      } else {
        return;
      }
      warp.state = kRunning;
    }
  }

  void TakeSteps(Warp& warp) const {
    const std::span<const Code::Step> steps = launch_.code.steps;
    try {
      while (warp.state == kRunning && warp.next_step < steps.size()) {
        steps[warp.next_step++].action(warp);
        if (warp.active == 0) warp.next_step = warp.regions.back().end_of_part;
      }
    } catch (const Offence& offence) {
      Report(warp, warp.next_step - 1, offence);
    }
    if (warp.state == kRunning) warp.state = kDone;
  }

  // Whether any warp may go on.
  bool ReleaseBarriers() {
    for (int rank = 0; rank < shape_.cluster; ++rank) ReleaseBlock(rank);
    for (Warp& warp : warps_) {
      if (warp.state == kClusterWait) ReleaseFromCluster(warp);
    }
    return std::ranges::any_of(warps_, IsIn(kRunning));
  }

  void ReleaseBlock(int rank) {
    const std::span<Warp> block = WarpsOf(rank);
    const auto waiting = std::ranges::find_if(block, IsIn(kBarrier));
    if (waiting == block.end() || std::ranges::any_of(block, IsIn(kSpin))) return;
    for (const Warp& warp : block) {
      if (warp.state == kBarrier && warp.next_step == waiting->next_step) continue;
      Report(warp, waiting->next_step - 1, {0, "does not get here, though others of its block do"});
    }
    memories_.races().Meet(block.front().index, block_warps_);
    for (Warp& warp : block) warp.state = kRunning;
  }

  void ReleaseFromCluster(Warp& warp) {
    const size_t phase = passages_[warp.index].waits;
    const auto has_arrived = [&](const Passage& other) { return other.arrivals.size() > phase; };
    if (!std::ranges::all_of(passages_, has_arrived)) return;
    for (const Warp& other : warps_) {
      memories_.races().Acquire(warp.index, other.index, passages_[other.index].arrivals[phase]);
    }
    ++passages_[warp.index].waits;
    warp.has_met_cluster = true;
    warp.state = kRunning;
  }

  [[noreturn]] void ReportDeadlock() const {
    auto stuck = std::ranges::find_if(warps_, IsIn(kSpin));
    if (stuck != warps_.end()) {
      const int thread = std::countr_zero(stuck->active);
      const ir::Id next = launch_.code.steps[stuck->next_step].instruction;
      if (launch_.kernel.code[next].opcode == ir::Opcode::kAssembly) {
        Report(*stuck, stuck->next_step, {thread, "waits at a barrier that never opens"});
      }
      Report(*stuck, stuck->next_step - 1,
             {thread, "waits for a store that no earlier block has made"});
    }
    stuck = std::ranges::find_if(warps_, IsIn(kClusterWait));
    Report(*stuck, stuck->next_step - 1, {0, "waits for a warp of its cluster that never arrives"});
  }

  void CheckRemoteWrites() {
    for (const Memories::RemoteWrite& write : memories_.remote_writes()) {
      const auto has_seen = [&](const Warp& warp) {
        return memories_.races().HasSeen(warp.index, write.visit);
      };
      if (std::ranges::any_of(WarpsOf(write.rank), has_seen)) continue;
      Report(warps_[write.visit.warp], write.step,
             {write.visit.thread, "writes to a block that may have exited"});
    }
  }

  void CheckWarpGroups() const {
    for (const Warp& warp : warps_) {
      const Warp& first = warps_[warp.index - warp.first_thread / kWarpSize % kGroupWarps];
      const auto [own, other] = std::ranges::mismatch(warp.product_steps, first.product_steps);
      const bool has_more = own != warp.product_steps.end();
      if (!has_more && other == first.product_steps.end()) continue;
      Report(has_more ? first : warp, has_more ? *own : *other,
             {0, "does not get here, though others of its warp group do"});
    }
  }

  const GridLaunch& launch_;
  ir::BlockShape shape_;
  int block_warps_;
  Memories memories_;
  std::vector<Warp> warps_;  // Of one cluster.
  std::vector<std::byte> registers_;
  std::vector<Passage> passages_;
};

}  // namespace

void RunGrid(const GridLaunch& launch) {
  const int cluster = launch.kernel.block.cluster;
  if (launch.blocks > INT32_MAX || launch.blocks % cluster != 0) {
    throw Violation(Format("{} cannot be launched as {} blocks in clusters of {}", launch.name,
                           launch.blocks, cluster));
  }
  Grid grid(launch);
  for (int block = 0; block < launch.blocks; block += cluster) grid.RunCluster(block);
}

}  // namespace kiln::simulator
