#include "kiln/codegen/generate/cuda/tiling_rules.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <set>

#include "kiln/base/rounding.h"
#include "kiln/codegen/generate/cuda/team.h"

namespace kiln {
namespace {

constexpr int kAccessBytes = 16;
// NVRTC's time grows with the source, so unrolling stops at about this many instructions.
constexpr double kLargestUnrolledCost = 2400;
constexpr int kStashBytesForABlock = 40 << 10;  // Of kBlockThreads.
constexpr int kSharedBytesForFolds = 8 << 10;

int CeilPow2(double x) {
  return std::bit_ceil(static_cast<uint64_t>(std::clamp(std::ceil(x), 1.0, 0x1p30)));
}
int FloorPow2(double x) {
  return std::bit_floor(static_cast<uint64_t>(std::clamp(x, 1.0, 0x1p30)));
}

double SizeOr(const Extent& extent, double guess) {
  return extent.IsConstant() ? Nominal(extent) : guess;
}

}  // namespace

TilingRules::TilingRules(Launcher& launcher, const FusedKernel& kernel)
    : terms_(launcher.terms),
      plan_(launcher.plan),
      kernel_(kernel),
      limits_(plan_.target().gpu()),
      slot_(kernel.layout.across_rows ? kRowSlot : kColumnSlot),
      cost_(std::max(1, terms_.Cost(kernel.Roots(), AxisBit(kColumnSlot)))),
      is_ordered_(std::ranges::any_of(kernel.Stages(), &Stage::IsOrdered)),
      folds_rows_(HasFoldOfRows(kernel)) {
  for (const Sweep& sweep : kernel.sweeps) {
    if (Nominal(sweep.length) >= Nominal(longest_)) longest_ = sweep.length;
  }
  length_ = kernel.layout.is_split ? kernel.layout.part_length : longest_;
  int widest = 1;
  bool picks = false;
  for (const Access& access : MainAccesses(terms_, plan_, kernel)) {
    const std::optional<Extent> stride = StrideAlong(terms_, access.offset, slot_);
    if (stride == 0) continue;
    widest = std::max(widest, access.bytes * (stride == 2 ? 2 : 1));
    if (!access.is_store) loaded_bytes_ += access.bytes;
    if (access.is_store && stride == 1) stored_bytes_ = std::max(stored_bytes_, access.bytes);
    picks = picks || !stride;
    if (stride == 1 || stride == -1) contiguous_.push_back(access);
  }
  loaded_bytes_ = std::max(loaded_bytes_, 1);
  // Combining tuples between threads is costly, so a thread takes more elements before it does.
  const bool scans_tuples =
      slot_ == kColumnSlot && std::ranges::any_of(kernel.Stages(), [](const Stage* stage) {
        return stage->IsOrdered() && stage->monoid == Monoid::kScaledSum;
      });
  widest_lanes_ = std::clamp(kAccessBytes * (scans_tuples ? 2 : 1) / widest, 1,
                             cost_ > 100  ? 4
                             : cost_ > 10 ? 8
                                          : 16);
  widest_lanes_ = std::min(
      widest_lanes_, CeilPow2(SizeOr(kernel.layout.across_rows ? kernel.rows() : longest_, 16)));
  // Neighbouring threads should share a short row that an index picks, so that one request has it.
  const Extent run = RunAlong(terms_, kernel, slot_, longest_);
  if (picks && slot_ == kColumnSlot && run != longest_ && IsBelow(run, 4 * widest_lanes_)) {
    widest_lanes_ = std::gcd(widest_lanes_, run.constant());
  }
}

bool TilingRules::IsAligned(int lanes, const Index& shift) const {
  const Extent extent = kernel_.layout.across_rows ? kernel_.rows() : longest_;
  Rewriter vectorize(terms_, {.axes = {{slot_, Chunked(terms_, plan_, extent, lanes) - shift}}});
  int balance = 0;
  for (const Access& access : contiguous_) {
    const std::optional<LaneWalk> walk = WalkOfLanes(terms_, vectorize(access.offset));
    const bool is_aligned =
        walk && (walk->start + (walk->stride < 0 ? 1 : 0)).KnownFactor() % lanes == 0;
    // The first-level cache hides part of the cost of a load in pieces, but not of a store.
    const int weight = access.bytes * (access.is_store ? 3 : 2);
    balance += is_aligned ? weight : -weight;
  }
  return balance >= 0;
}

int TilingRules::AlignedLanes() const {
  int lanes = widest_lanes_;
  while (lanes > 1 && !IsAligned(lanes, 0)) lanes /= 2;
  return lanes;
}

// The lanes along a row, and the shift that lets them be wide although rows start out of line.
RowTiling TilingRules::Vectors(bool is_split) const {
  RowTiling plain{.lanes = AlignedLanes()};
  if (plain.lanes == widest_lanes_ || IsBelow(longest_, 4 * widest_lanes_)) return plain;
  const std::optional<Index> shift =
      ShiftToAlign(terms_, kernel_, contiguous_.back().offset, widest_lanes_, is_split);
  return shift && IsAligned(widest_lanes_, *shift)
             ? RowTiling{.lanes = widest_lanes_, .shift = *shift}
             : plain;
}

RowTiling TilingRules::ForMap() const {
  RowTiling tiling = Vectors(/*is_split=*/true);
  tiling.team = tiling.block_threads = kBlockThreads;
  // Each thread wants 32 bytes in flight, unless that leaves multiprocessors idle.
  const double vectors = SizeOr(kernel_.rows() * longest_, 0x1p40) / tiling.lanes;
  tiling.batch =
      std::min(Batch(tiling.lanes, 32), FloorPow2(vectors / (1024 * limits_.multiprocessors)));
  return tiling;
}

RowTiling TilingRules::ForRows(int team) const {
  RowTiling tiling = Vectors(kernel_.layout.is_split);
  const int lanes = tiling.lanes;
  tiling.team = team;
  tiling.block_threads = std::max(team, kBlockThreads / 2);
  tiling.batch = Batch(lanes, team > kWarpSize ? 64 : 32);
  if (!length_.IsConstant()) return tiling;

  const int slack = tiling.shift == 0 || kernel_.layout.is_split ? 0 : lanes - 1;
  const int64_t vectors =
      std::max<int64_t>(1, CeilDiv(std::min<int64_t>(length_.constant() + slack, 1 << 30), lanes));
  const double rows = SizeOr(kernel_.rows() * kernel_.layout.parts, 0x1p30);
  const bool is_streamed = kernel_.sweeps.size() == 1 && !folds_rows_;
  if (is_streamed && vectors > kBlockThreads * tiling.batch && rows >= limits_.multiprocessors)
    return tiling;

  // With little work, latency is all that counts, and that is least with the most threads.
  const double spare = rows * static_cast<double>(vectors) / (1024.0 * limits_.multiprocessors);
  const int most_batch = std::clamp(32 / lanes, 1, 8);
  int batch = std::min({tiling.batch, FloorPow2(spare), most_batch});
  while (batch < most_batch && vectors > int64_t{512} * batch) batch *= 2;
  int threads = CeilDiv(vectors, batch);
  // A store should fill whole sectors, unless its row is no longer than one.
  if (vectors * lanes * stored_bytes_ > kSectorBytes) {
    threads = std::max(threads, kSectorBytes / (lanes * stored_bytes_));
  }
  if ((threads > 512 || batch > 2 * MostBatch(lanes)) && !folds_rows_)
    return InRounds(tiling, vectors);
  tiling.team =
      threads <= kWarpSize ? CeilPow2(threads) : std::min(RoundUp(threads, kWarpSize), 1024);
  tiling.batch = CeilDiv(vectors, tiling.team);
  tiling.block_threads = tiling.team * std::max(1, kBlockThreads / 2 / tiling.team);
  if (folds_rows_ && tiling.block_threads <= 512) tiling.blocks_per_multiprocessor = 2;
  return tiling;
}

RowTiling TilingRules::ForChainedScan() const {
  RowTiling tiling = Vectors(/*is_split=*/true);
  tiling.batch = Batch(tiling.lanes, 64);
  return InRounds(tiling, length_.constant() / tiling.lanes);
}

// A row that is too long for a block's registers. Several small blocks to a multiprocessor let one
// load while another folds or stores.
RowTiling TilingRules::InRounds(RowTiling tiling, int64_t vectors) const {
  const double stash_share = limits_.shared_bytes_per_block / 4.0;
  int repeated_bytes = 0;
  for (const TermId load : RepeatedLoads(terms_, plan_, kernel_))
    repeated_bytes += SizeOf(terms_[load].dtype);
  const double row_bytes = static_cast<double>(vectors) * tiling.lanes * repeated_bytes;
  const double idle = limits_.multiprocessors /
                      std::max(SizeOr(kernel_.rows() * kernel_.layout.parts, 0x1p30), 1.0);
  if (limits_.has_clusters && !is_ordered_ && !kernel_.layout.is_split && AreSweepsAlike(kernel_)) {
    tiling.cluster = std::min(CeilPow2(std::max(row_bytes / stash_share, idle)), kLargestCluster);
  }
  const double wanted = kBlockThreads * std::max(row_bytes / tiling.cluster / kStashBytesForABlock,
                                                 idle / tiling.cluster);
  const int most_threads = std::clamp(CeilPow2(wanted), kBlockThreads, cost_ > 100 ? 512 : 1024);
  const int64_t each_block = CeilDiv(vectors, tiling.cluster);

  const int64_t rounds = CeilDiv(each_block, most_threads * tiling.batch);
  tiling.batch = CeilDiv(each_block, rounds * most_threads);
  tiling.team = tiling.block_threads =
      RoundUp(CeilDiv(each_block, rounds * tiling.batch), kWarpSize);
  const int64_t stash_bytes = rounds * tiling.round_length() / tiling.cluster * repeated_bytes;
  tiling.stashes = rounds > 1 && AreSweepsAlike(kernel_) &&
                   stash_bytes + kSharedBytesForFolds <= limits_.shared_bytes_per_block;
  // Simple kernels fit in 40 registers, which leaves shared memory as the only limit.
  if (tiling.stashes && cost_ <= 64 && tiling.team <= kBlockThreads && loaded_bytes_ <= 4) {
    tiling.blocks_per_multiprocessor =
        std::min<int64_t>(std::min(limits_.threads_per_multiprocessor, 1536) / kBlockThreads,
                          limits_.shared_bytes_per_block / (stash_bytes + 1024));
  }
  return tiling;
}

ColumnTiling TilingRules::ForColumns() const {
  ColumnTiling tiling{.lanes = AlignedLanes()};
  if (is_ordered_) return ForChains(tiling);
  const double length = Nominal(length_);
  // Several sweeps read memory once if the columns fit in a block's registers.
  constexpr int kMostHeld = 48;
  const bool holds = kernel_.sweeps.size() > 1 && !kernel_.layout.is_split &&
                     AreSweepsAlike(kernel_) && IsBelow(length_, 513);
  // Each lane has its own running values, and a variance has four.
  const bool folds_moments =
      std::ranges::count(kernel_.Stages(), Monoid::kMoments, &Stage::monoid) > 0;
  if (holds && length > 8) tiling.lanes = std::min(tiling.lanes, 4);
  if (folds_moments) tiling.lanes = std::min(tiling.lanes, 2);
  const double rows = SizeOr(kernel_.rows(), 0x1p16);
  const double parts = SizeOr(kernel_.layout.parts, 32);
  // Few long columns, such as a fold's partial results, need every multiprocessor more than they
  // need wide loads.
  const auto is_starved = [&] {
    return length >= 64 && rows * parts / tiling.lanes < 16 * limits_.multiprocessors;
  };
  while (tiling.lanes > 1 && is_starved()) tiling.lanes /= 2;
  const double vectors = std::ceil(rows / tiling.lanes);
  const int most_held = std::min({kMostHeld / tiling.lanes, 24, MostBatch(tiling.lanes)});
  tiling.depth = std::min(
      {CeilPow2(768.0 * limits_.multiprocessors / (vectors * parts)), FloorPow2(length / 4), 32});
  if (holds) {
    const int fitting = CeilPow2(length / std::min(kMostHeld / 2 / tiling.lanes, most_held));
    // While a warp still lies along the rows, holding fewer leaves room for more threads.
    const int roomy = std::min(CeilPow2(length / 12), kBlockThreads / kWarpSize);
    tiling.depth = std::clamp(std::max(fitting, roomy), tiling.depth, 32);
  }
  tiling.width = std::min(kBlockThreads / tiling.depth, CeilPow2(vectors));
  tiling.depth =
      std::max(tiling.depth, std::min(kBlockThreads / tiling.width, FloorPow2(length / 4)));
  tiling.width = std::max(tiling.width, kWarpSize / tiling.depth);
  if (is_starved() && !holds && length >= 16 * tiling.depth && cost_ < 40) tiling.depth *= 2;
  const int each = std::max<int>(1, std::ceil(std::min(length, 0x1p30) / tiling.depth));
  tiling.batch = holds && each <= most_held
                     ? each
                     : std::min(Batch(tiling.lanes, is_starved() ? 128 : 64), each);
  return tiling;
}

// Few chains need many loads in flight, and several threads each where their scans allow.
ColumnTiling TilingRules::ForChains(ColumnTiling tiling) const {
  const double rows = SizeOr(kernel_.rows(), 0x1p14);
  const double chains = rows * SizeOr(kernel_.layout.parts, 32);
  const double length = Nominal(length_);
  const double enough_threads = 512.0 * limits_.multiprocessors;
  while (tiling.lanes > 1 && chains / tiling.lanes < enough_threads) tiling.lanes /= 2;
  const int most_batch = std::min(
      {512 / std::max(loaded_bytes_ * tiling.lanes, 8), MostBatch(tiling.lanes), CeilPow2(length)});
  if (CanShareScans())
    tiling.depth = std::min({FloorPow2(enough_threads / chains), FloorPow2(length / 8), 16});
  tiling.width = tiling.depth > 1 ? kWarpSize
                                  : std::min(chains < 2 * enough_threads ? 64 : kBlockThreads,
                                             std::max(CeilPow2(rows), kWarpSize));
  const int wanted = tiling.depth > 1 ? std::min(16, CeilPow2(length / tiling.depth))
                                      : CeilPow2(0x1p23 / (chains * loaded_bytes_));
  tiling.batch = FloorPow2(std::min(wanted, most_batch));
  return tiling;
}

// As many vectors as put that many bytes in flight.
int TilingRules::Batch(int lanes, int bytes_in_flight) const {
  return std::min(
      {FloorPow2(1.0 * bytes_in_flight / (loaded_bytes_ * lanes)), 8, MostBatch(lanes)});
}

int TilingRules::MostBatch(int lanes) const {
  return FloorPow2(kLargestUnrolledCost / (cost_ * lanes));
}

// Threads can share a scan whose values they know before any prefix of its sweep.
bool TilingRules::CanShareScans() const {
  for (const Sweep& sweep : kernel_.sweeps) {
    std::set<BufferId> prefixes;
    for (const Stage& stage : sweep.stages) {
      if (!stage.IsOrdered()) continue;
      const bool needs_prefix =
          std::ranges::any_of(terms_.Find(stage.values, TermKind::kResult),
                              [&](TermId result) { return prefixes.contains(terms_[result].id); });
      if (needs_prefix || stage.kind == Stage::Kind::kRecurrence) return false;
      for (const Store& store : stage.stores) prefixes.insert(store.buffer);
    }
  }
  return true;
}

}  // namespace kiln
