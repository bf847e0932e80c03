#include "kiln/codegen/schedule/cuda/team.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "kiln/base/format.h"

namespace kiln {
namespace {

using ir::Value;

Value LaneOfWarp(ir::Builder& b) { return b.Thread() & (kWarpSize - 1); }

Tuple FromLane(const Tuple& values, Value lane) {
  return Map(values, [&](Value value) { return WarpShuffle(value, lane); });
}

// One tuple for each of `slots`, in shared memory.
class SharedTuples {
 public:
  SharedTuples(const Tuple& like, int slots) : lanes_(like[0].lanes()) {
    for (const Value value : like)
      memories_.push_back(value.builder().Shared(value.dtype(), slots * lanes_));
  }

  void Put(Value slot, const Tuple& values) const {
    for (size_t i = 0; i < values.size(); ++i) {
      slot.builder().Store(memories_[i], slot * lanes_, values[i], AccessTo(slot.builder(), i));
    }
  }

  Tuple Get(Value slot) const {
    Tuple values;
    for (size_t i = 0; i < memories_.size(); ++i) {
      values.push_back(
          slot.builder().Load(memories_[i], slot * lanes_, lanes_, AccessTo(slot.builder(), i)));
    }
    return values;
  }

  // Writes scalars to a slot of another block of the cluster.
  void PutRemote(Value block, Value slot, const Tuple& values) const {
    ir::Builder& b = slot.builder();
    for (size_t i = 0; i < values.size(); ++i) {
      const int bits = BitsOf(values[i].dtype());
      const Value word =
          bits < 32 ? Convert(values[i], kU32) : Bitcast(values[i], bits == 32 ? kU32 : kU64);
      b.Assembly(Format("{{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; "
                        "st.shared::cluster.b{} [remote], %2; }}",
                        bits),
                 {}, std::array{b.Address(memories_[i], slot), block, word});
    }
  }

 private:
  ir::Access AccessTo(const ir::Builder& b, size_t i) const {
    return {.alignment = std::min(16, lanes_ * SizeOf(b.ElementType(memories_[i])))};
  }

  int lanes_;
  std::vector<ir::MemoryId> memories_;
};

// Folds `count` slots that are `stride` apart, in the same order in every thread.
Tuple FoldSlots(Monoid monoid, const SharedTuples& shared, Value first, int count, int stride) {
  Tuple total = shared.Get(first);
  for (int i = 1; i < count; ++i) total = Combine(monoid, total, shared.Get(first + i * stride));
  return total;
}

}  // namespace

Tuple FoldInWarp(Monoid monoid, Tuple values, int first, int limit) {
  if (first >= limit) return values;
  const Value lane = LaneOfWarp(values[0].builder());
  for (int distance = limit / 2; distance >= first; distance /= 2) {
    values = Combine(monoid, values, FromLane(values, lane ^ distance));
  }
  // Either of two zeros may win a comparison, so not all lanes need agree on the sign.
  const bool may_differ =
      IsFloat(values[0].dtype()) && (monoid == Monoid::kMin || monoid == Monoid::kMax);
  return may_differ ? FromLane(values, lane & ~(limit - first)) : values;
}

Tuple ScanInWarp(Monoid monoid, Tuple values, int size) {
  const Value lane = LaneOfWarp(values[0].builder());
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
  if (cluster_ > 1) FoldBlocks(folds);
}

void Team::FoldWarps(std::span<SweepState::Total* const> totals) {
  constexpr int kMostReadInTurn = 8;
  // Each warp has one value for each team that it is part of.
  const int per_warp = std::min(stride_, kWarpSize);
  const int count = size_ * per_warp / kWarpSize;
  const Value thread = b_.Thread();
  const Value lane = LaneOfWarp(b_);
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
      values = FoldSlots(monoid, shared[i], first, count, stride_);
      continue;
    }
    const int width = std::bit_ceil(static_cast<unsigned>(count));
    const Value warp = lane & (width - 1);
    const Tuple own = shared[i].Get(first + Min(warp, count - 1));
    values = FoldInWarp(monoid, Select(warp < count, own, Identity(monoid, own)), 1, width);
  }
}

// Each block sends its total to all. No block then reads another's memory, so any may exit early.
void Team::FoldBlocks(std::span<SweepState::Total* const> totals) {
  if (!std::exchange(has_met_cluster_, true)) b_.Assembly("barrier.cluster.wait.aligned;");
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
        FoldSlots(totals[i]->stage->monoid, shared[i], b_.Constant(kI32, int64_t{0}), cluster_, 1);
  }
}

Prefixes Team::Scan(const Stage& stage, const Tuple& values, bool is_in_loop) {
  const Monoid monoid = stage.monoid;
  const Prefixes own = ScanLanes(stage, values);
  if (size_ == 1) return own;
  const int width = std::min(size_, kWarpSize);
  const Value lane = LaneOfWarp(b_);
  const Tuple identity = Identity(monoid, own.total);
  const Tuple inclusive = ScanInWarp(monoid, own.total, width);
  Tuple before =
      Select((lane & (width - 1)) > 0, FromLane(inclusive, (lane - 1) & (kWarpSize - 1)), identity);
  if (size_ <= kWarpSize) {
    return {Combine(monoid, before, own.each), FromLane(inclusive, lane | (width - 1))};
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
  return {Combine(monoid, before, own.each),
          FromLane(of_warps, b_.Constant(kI32, int64_t{warps - 1}))};
}

}  // namespace kiln
