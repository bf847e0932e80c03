#include "kiln/codegen/product/cuda/task_queue.h"

#include <array>

namespace kiln::cuda {
namespace {

// A writer is at most one task ahead of the slowest reader's next.
constexpr int kStages = 2;
constexpr int kNumberBytes = 4;

}  // namespace

Extent TaskQueue::Blocks(PlanBuilder& plan, const Extent& tasks, int cluster) {
  return plan.Min(tasks, plan.target().gpu().multiprocessors / cluster) * cluster;
}

bool TaskQueue::IsWorthDrawing(double clocks) { return clocks >= 25 * kClocksPerLaunch; }

TaskQueue::TaskQueue(KernelBuilder& b, const SharedBytes& shared, const Roles& roles,
                     const Extent& tasks, bool draws)
    : b_(b), shared_(shared), roles_(roles), tasks_(tasks) {
  PlanBuilder& plan = b.plan();
  plan.Require(kLongestAxis - tasks, "a product has too many tiles");
  if (!draws) return;
  const int start = shared.size() - kSharedBytes;
  const Ring::Layout layout{start + kStages * Ring::kBarrierBytes, kNumberBytes, kStages, start};
  const int writers = roles.has_writing_group ? kGroupWarps : roles.writers;
  numbers_.emplace(b, shared, layout, roles.reading_warps + writers, roles.cluster);
  counter_ = plan.AddTemporary(kI32, 1);
  plan.AddZero(counter_);
}

// A smaller chip than the usual one runs fewer blocks at once. The others then take no tasks.
void TaskQueue::ForEachInRounds(const std::function<void(Value)>& body) const {
  const ir::Variable multiprocessors = b_.Var(Int32(b_, 0));
  b_.Assembly("mov.u32 %0, %%nsmid;", {&multiprocessors, 1});
  const Value blocks =
      Min(b_.Int(Blocks(b_.plan(), tasks_, roles_.cluster), kI32), multiprocessors.Get());
  const Value workers = Max(blocks / roles_.cluster, 1);
  const Value worker = b_.Block() / roles_.cluster;
  b_.For(worker, Select(worker < workers, b_.Int(tasks_, kI32), 0), workers, body);
}

void TaskQueue::AsDealer(const std::function<void()>& body) const {
  if (!roles_.has_writing_group) return body();
  b_.If(Eq(WarpOfBlock(b_), roles_.reading_warps), [&] { InOneThread(b_, body); });
}

// In a cluster, the first block's number goes to all.
void TaskQueue::Deal(Value number) const {
  const Ring::Claim claim = numbers_->ClaimNext();
  numbers_->Skip(Int32(b_, -1));  // The dealer also takes from this stage.
  if (roles_.cluster == 1) {
    shared_.Store(claim.start, number);
    return numbers_->Expect(claim, 0);
  }
  numbers_->Expect(claim, kNumberBytes);
  b_.If(Eq(b_.Block() % roles_.cluster, 0), [&] {
    for (int rank = 0; rank < roles_.cluster; ++rank) {
      b_.Assembly(
          "{.reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %3; "
          "mapa.shared::cluster.u32 barrier, %2, %3; "
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %1, [barrier];}",
          {}, std::array{shared_.Address(claim.start), number, claim.barrier, Int32(b_, rank)});
    }
  });
}

// In a warp, the lane that gives the stage up is the one that has read it.
Value TaskQueue::Take(bool is_whole_warp) const {
  const Value start = numbers_->AwaitNext();
  const Value number =
      shared_.Load(start, kI32, 1, is_whole_warp ? Eq(b_.LaneOfWarp(), 0) : Value());
  if (!is_whole_warp) {
    numbers_->ReleaseAlone();
    return number;
  }
  const Value shared = WarpShuffle(number, 0);
  numbers_->Release();
  return shared;
}

void TaskQueue::ForEach(Role role, const std::function<void(Value)>& body) const {
  if (!numbers_) return ForEachInRounds(body);
  const ir::Variable next = b_.Var(Int32(b_, 0));
  const auto deal = [&](const std::function<void()>& step) {
    if (role == Role::kFirstWriter) AsDealer(step);
  };
  const auto draw = [&] {
    b_.If(Eq(b_.Block() % roles_.cluster, 0),
          [&] { next.Set(b_.AtomicAdd(b_.Bind(counter_), 0, Int32(b_, 1))); });
  };
  const auto take = [&] {
    deal([&] { Deal(next.Get()); });
    return Take(role == Role::kReader || roles_.has_writing_group);
  };
  deal(draw);
  const ir::Variable number = b_.Var(take());
  // If the body's own loop came last, NVRTC would unroll it against orders, and the writer spill.
  b_.Loop([&] {
    b_.BreakIf(number.Get() >= b_.Int(tasks_, kI32));
    deal(draw);  // The answer comes while this task's copies start.
    body(number.Get());
    number.Set(take());
  });
}

}  // namespace kiln::cuda
