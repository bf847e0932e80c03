#include "kiln/codegen/generate/cuda/team.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "kiln/codegen/generate/cuda/shared_tuples.h"

namespace kiln {
namespace {

using ir::Value;

Tuple FromLane(const Tuple& values, Value lane) {
  return Map(values, [&](Value value) { return WarpShuffle(value, lane); });
}

}  // namespace

Tuple FoldInWarp(Monoid monoid, Tuple values, int first, int limit) {
  if (first >= limit) return values;
  const Value lane = values[0].builder().LaneOfWarp();
  for (int distance = limit / 2; distance >= first; distance /= 2) {
    values = Combine(monoid, values, FromLane(values, lane ^ distance));
  }
  // Either of two zeros may win a comparison, and moments round by their order.
  const bool may_differ =
      CombinesInBulk(monoid) ||
      (IsFloat(values[0].dtype()) && (monoid == Monoid::kMin || monoid == Monoid::kMax));
  return may_differ ? FromLane(values, lane & ~(limit - first)) : values;
}

Tuple ScanInWarp(Monoid monoid, Tuple values, int size) {
  const Value lane = values[0].builder().LaneOfWarp();
  for (int distance = 1; distance < size; distance *= 2) {
    const Tuple earlier = FromLane(values, (lane - distance) & (kWarpSize - 1));
    values = Select((lane & (size - 1)) >= distance, Combine(monoid, earlier, values), values);
  }
  return values;
}

Team::Team(ir::Builder& builder, int size, int stride, int block_threads, int cluster)
    : b_(builder), size_(size), stride_(stride), block_threads_(block_threads), cluster_(cluster) {}

Team Team::OfNeighbours(ir::Builder& builder, int size, int block_threads, int cluster) {
  // A block's shared memory exists only once it runs. The first fold waits for this.
  if (cluster > 1) builder.Assembly("barrier.cluster.arrive.relaxed.aligned;");
  return {builder, size, 1, block_threads, cluster};
}

Team Team::OfEvery(ir::Builder& builder, int stride, int block_threads) {
  return {builder, block_threads / stride, stride, block_threads, 1};
}

void Team::Fold(std::span<SweepState::Total> totals, bool is_in_loop) {
  std::vector<SweepState::Total*> folds;
  for (SweepState::Total& total : totals) {
    if (total.stage->IsOrdered()) continue;
    total.values = FoldInWarp(total.stage->monoid, total.values, stride_,
                              std::min(size_ * stride_, kWarpSize));
    folds.push_back(&total);
  }
  if (folds.empty() || size_ == 1) return;
  if (size_ * stride_ > kWarpSize) {
    if (is_in_loop) b_.Barrier();
    FoldWarps(folds);
  }
  if (cluster_ > 1) FoldBlocks(folds, is_in_loop);
}

void Team::Leave() {
  if (cluster_ > 1) b_.Assembly("barrier.cluster.wait.aligned;");
}

void Team::FoldWarps(std::span<SweepState::Total* const> totals) {
  constexpr int kMostReadInTurn = 8;
  // Each warp has one value for each team that it is part of.
  const int per_warp = std::min(stride_, kWarpSize);
  const int count = size_ * per_warp / kWarpSize;
  const Value thread = b_.Thread();
  const Value lane = b_.LaneOfWarp();
  std::vector<SharedTuples> shared;
  for (const SweepState::Total* total : totals) {
    shared.emplace_back(total->values, block_threads_ / kWarpSize * per_warp);
  }
  b_.If(lane < per_warp, [&] {
    for (size_t i = 0; i < totals.size(); ++i)
      shared[i].Put((thread >> 5) * per_warp + lane, totals[i]->values);
  });
  b_.Barrier();
  const Value first = stride_ == 1 ? thread / size_ * count : thread & (stride_ - 1);
  for (size_t i = 0; i < totals.size(); ++i) {
    const Monoid monoid = totals[i]->stage->monoid;
    Tuple& values = totals[i]->values;
    if (stride_ > 1 || count <= kMostReadInTurn) {
      values = shared[i].Fold(monoid, first, count, stride_);
      continue;
    }
    const int width = std::bit_ceil(static_cast<unsigned>(count));
    const Value warp = lane & (width - 1);
    const Tuple own = shared[i].Get(first + Min(warp, count - 1));
    values = FoldInWarp(monoid, Select(warp < count, own, Identity(monoid, own)), 1, width);
  }
}

// Each block sends its total to all. No block then reads another's memory, so any may exit early.
void Team::FoldBlocks(std::span<SweepState::Total* const> totals, bool is_in_loop) {
  if (!std::exchange(has_met_cluster_, true) || is_in_loop)
    b_.Assembly("barrier.cluster.wait.aligned;");
  std::vector<SharedTuples> shared;
  for (const SweepState::Total* total : totals) shared.emplace_back(total->values, cluster_);
  b_.If(b_.Thread() < cluster_, [&] {
    for (size_t i = 0; i < totals.size(); ++i) {
      shared[i].PutRemote(b_.Thread(), b_.Block() % cluster_, totals[i]->values);
    }
  });
  b_.Assembly("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;");
  for (size_t i = 0; i < totals.size(); ++i) {
    totals[i]->values =
        shared[i].Fold(totals[i]->stage->monoid, b_.Constant(kI32, int64_t{0}), cluster_);
  }
  // The next fold may send its totals once every block has read these.
  if (is_in_loop) b_.Assembly("barrier.cluster.arrive.release;");
}

Prefixes Team::ScanMembers(Monoid monoid, const Tuple& values) {
  const SharedTuples shared(values, block_threads_);
  const Value thread = b_.Thread();
  b_.Barrier();
  shared.Put(thread, values);
  b_.Barrier();
  const Value first = thread & (stride_ - 1);
  Prefixes prefixes{Identity(monoid, values), shared.Get(first)};
  for (int member = 1; member < size_; ++member) {
    prefixes.each = Select(thread >= member * stride_, prefixes.total, prefixes.each);
    prefixes.total = Combine(monoid, prefixes.total, shared.Get(first + member * stride_));
  }
  return prefixes;
}

Prefixes Team::Scan(const Stage& stage, const Tuple& values, bool is_in_loop, const Tuple& carry) {
  const Monoid monoid = stage.monoid;
  const Prefixes own = ScanLanes(stage, values);
  const auto each_after = [&](const Tuple& before) {
    return Combine(monoid, carry.empty() ? before : Combine(monoid, carry, before), own.each);
  };
  if (size_ == 1) return {carry.empty() ? own.each : Combine(monoid, carry, own.each), own.total};
  const int width = std::min(size_, kWarpSize);
  const Value lane = b_.LaneOfWarp();
  const Tuple identity = Identity(monoid, own.total);
  const Tuple inclusive = ScanInWarp(monoid, own.total, width);
  Tuple before =
      Select((lane & (width - 1)) > 0, FromLane(inclusive, (lane - 1) & (kWarpSize - 1)), identity);
  if (size_ <= kWarpSize) {
    return {each_after(before), FromLane(inclusive, lane | (width - 1))};
  }

  const int warps = size_ / kWarpSize;
  const Value warp = b_.Thread() >> 5;
  const SharedTuples shared(inclusive, block_threads_ / kWarpSize);
  if (is_in_loop) b_.Barrier();
  b_.If(Eq(lane, kWarpSize - 1), [&] { shared.Put(warp, inclusive); });
  b_.Barrier();
  const Value rank = warp % warps;
  const Tuple of_warps = ScanInWarp(monoid, shared.Get(warp - rank + Min(lane, warps - 1)),
                                    std::bit_ceil(static_cast<unsigned>(warps)));
  before =
      Combine(monoid, Select(rank > 0, FromLane(of_warps, Max(rank - 1, 0)), identity), before);
  return {each_after(before), FromLane(of_warps, b_.Constant(kI32, int64_t{warps - 1}))};
}

}  // namespace kiln
