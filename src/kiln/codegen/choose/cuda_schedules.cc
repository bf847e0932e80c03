// The CUDA schedules that are right for a workload, short of those that are plainly hopeless.

#include <numeric>
#include <set>

#include "kiln/base/rounding.h"
#include "kiln/codegen/choose/models.h"
#include "kiln/codegen/generate/cuda/look_back.h"
#include "kiln/codegen/generate/cuda/tile_layout.h"

namespace kiln {
namespace {

// NVRTC's time grows with the source, so unrolling stops at about this many instructions.
constexpr double kLargestUnrolledCost = 2400;
constexpr int kMostHeldElements = 64;
constexpr int kSharedBytesForFolds = 8 << 10;
constexpr int64_t kLongestPart = 1 << 24;

// A power of two within a warp, and whole warps beyond.
int TeamOf(double threads) {
  if (threads <= kWarpSize) return CeilPow2(threads);
  return RoundUp(static_cast<int>(std::min(std::ceil(threads), 0x1p20)), kWarpSize);
}

class Lister {
 public:
  Lister(const Gpu& gpu, const Workload& load, const Request& request)
      : gpu_(gpu),
        load_(load),
        request_(request),
        length_(load.longest()),
        cost_(load.cost()),
        widest_(std::min(load.LanesFor(kWidestGpuAccess), cost_ > 100 ? 4 : 16)) {
    if (load.has_constant_lengths) {
      held_ = length_;
    } else if (request.longest) {
      held_ = static_cast<double>(*request.longest);
    }
    for (const SweepLoad& sweep : load.sweeps) {
      if (held_ && sweep.length.extent.IsConstant()) held_ = std::max<double>(*held_, sweep.length);
      for (const Stream& stream : sweep.streams) {
        if (stream.is_main && stream.is_repeated && sweep.level <= 1) repeated_ += stream.bytes;
      }
    }
  }

  std::vector<KernelSchedule> List() {
    const bool lies_along = load_.StepsWithin(/*rows=*/false, 8);
    const bool lies_across = load_.rows.extent != 1 && load_.StepsWithin(/*rows=*/true, 16);
    if (!load_.has_recurrence &&
        (lies_along || !lies_across || load_.folds_rows || request_.is_of_maps)) {
      ListRows();
    }
    if (load_.slabs) ListSlabs();
    if (!request_.is_of_maps && !load_.folds_rows &&
        (lies_across || load_.has_recurrence || (!lies_along && load_.rows.extent != 1))) {
      ListColumns();
    }
    return {found_.begin(), found_.end()};
  }

 private:
  void Add(const auto& loops, int64_t part = 0, int interleave = 1) {
    KernelSchedule schedule = request_.view;
    schedule.loops = loops;
    schedule.part = static_cast<int>(part);
    schedule.interleave = interleave;
    found_.insert(schedule);
  }

  bool Unrolls(int lanes, int batch, int most = kMostHeldElements) const {
    return lanes * batch == 1 ||
           (lanes * batch <= most && lanes * batch * cost_ <= kLargestUnrolledCost);
  }

  bool CanSplit(int64_t part) const {
    return request_.may_split && !load_.has_recurrence && !load_.folds_rows &&
           part <= kLongestPart &&
           (!load_.has_constant_lengths || static_cast<double>(part) < length_);
  }

  bool FitsShared(double bytes) const {
    return bytes + kSharedBytesForFolds <= gpu_.shared_bytes_per_block;
  }

  void ListRows() {
    const int widest = std::min(widest_, CeilPow2(held_.value_or(widest_)));
    const int aligned = load_.AlignedLanes(/*rows=*/false, widest);
    std::set<int> all_lanes = {aligned, std::max(aligned / 2, 1), widest};
    // A thread scans its own lanes for far less than threads scan between them.
    if (load_.has_scans && !request_.is_of_maps) all_lanes.insert(2 * widest);
    if (request_.is_of_maps) all_lanes.insert({1, std::min(widest, 2)});
    for (const int lanes : all_lanes) {
      const bool shifts = load_.can_shift && lanes > aligned && length_ >= 2 * lanes &&
                          load_.AlignedLanes(/*rows=*/false, lanes, /*is_shifted=*/true) > aligned;
      for (int shift = 0; shift <= static_cast<int>(shifts); ++shift) {
        for (const int batch : {1, 2, 3, 4, 6, 8, 12, 16}) {
          if (!Unrolls(lanes, batch)) break;
          const RowSweep sweep{.lanes = lanes, .batch = batch, .shift = shift};
          if (held_) ListHeld(sweep);
          if (!load_.folds_rows && batch <= 8 && std::has_single_bit<unsigned>(batch))
            ListRounds(sweep);
        }
      }
    }
  }

  // Teams that are smaller than a block share one.
  void AddInBlocks(RowSweep sweep) {
    for (const int threads : {128, 256}) {
      sweep.block = sweep.team * std::max(sweep.cluster > 1 ? 1 : threads / sweep.team, 1);
      if (!load_.folds_rows) Add(sweep);
      for (const int all : {512, 1024, 1536}) {
        sweep.residents = std::max(std::min(all, gpu_.threads_per_multiprocessor) / sweep.block, 1);
        if (load_.folds_rows) Add(sweep);
      }
      sweep.residents = 0;
    }
  }

  bool CanCluster() const {
    return gpu_.has_clusters && !load_.has_scans && load_.are_sweeps_alike && !request_.is_of_maps;
  }

  void ListHeld(RowSweep sweep) {
    const double vectors = std::ceil((*held_ + sweep.shift * (sweep.lanes - 1)) / sweep.lanes);
    sweep.holds = static_cast<int>(!load_.has_constant_lengths);
    for (; sweep.cluster <= (CanCluster() ? kLargestCluster : 1); sweep.cluster *= 2) {
      sweep.team = TeamOf(vectors / (sweep.batch * sweep.cluster));
      if (sweep.cluster > 1 && sweep.team < 4 * kWarpSize) return;
      const bool is_snug = std::ceil(vectors / (sweep.team * sweep.cluster)) == sweep.batch;
      if (sweep.team <= kMostBlockThreads && is_snug) AddInBlocks(sweep);
    }
  }

  void ListRounds(RowSweep sweep) {
    for (const int team : {8, 32, 128, 256, 512, 1024}) {
      sweep.team = team;
      sweep.block = std::max(team, 128);
      sweep.cluster = 1;
      sweep.stash = 0;
      if (team >= 128 && team <= 512) ListParts(sweep);
      for (; sweep.cluster <= (CanCluster() && team >= 256 ? kLargestCluster : 1);
           sweep.cluster *= 2) {
        const double rounds = std::ceil((length_ + sweep.shift * (sweep.lanes - 1)) /
                                        static_cast<double>(sweep.round_length()));
        if (rounds < 2 && (load_.has_constant_lengths || sweep.cluster > 1)) break;
        sweep.stash = sweep.residents = 0;
        Add(sweep);
        if (team < 128 || repeated_ == 0 || !load_.has_constant_lengths || !load_.are_sweeps_alike)
          continue;
        const double bytes = rounds * sweep.lanes * team * sweep.batch * RepeatedBytes();
        if (!FitsShared(bytes)) continue;
        sweep.stash = 1;
        Add(sweep);
        // Capping registers leaves shared memory as the only limit.
        sweep.residents = std::min(std::min(gpu_.threads_per_multiprocessor, 1536) / team,
                                   static_cast<int>(gpu_.shared_bytes_per_block / (bytes + 1024)));
        if (sweep.residents > 1) Add(sweep);
      }
      sweep.residents = 0;
    }
  }

  // Of one column, in the loads that more than one sweep makes.
  double RepeatedBytes() const {
    std::map<BufferId, int> bytes;
    for (const SweepLoad& sweep : load_.sweeps) {
      for (const Stream& stream : sweep.streams) {
        if (stream.is_main && stream.is_repeated) {
          bytes[stream.buffer] = std::max(bytes[stream.buffer], stream.bytes * stream.peers);
        }
      }
    }
    return std::accumulate(bytes.begin(), bytes.end(), 0,
                           [](int sum, const auto& entry) { return sum + entry.second; });
  }

  void ListParts(RowSweep sweep) {
    const int64_t round = sweep.round_length();
    if (request_.is_of_maps) {
      if (sweep.team <= 256 && (!held_ || *held_ > static_cast<double>(round))) Add(sweep, round);
      return;
    }
    if (load_.has_scans && sweep.team < LookBack::kFewestThreads) return;
    int loaded = 0;
    for (const SweepLoad& each : load_.sweeps) {
      for (const Stream& stream : each.streams) loaded += stream.is_store ? 0 : stream.bytes;
    }
    for (const int rounds : {1, 2, 4, 8, 32}) {
      if (!CanSplit(round * rounds)) return;
      // A scan's part waits in shared memory while it looks back.
      sweep.stash = static_cast<int>(load_.has_scans && !load_.has_chained_scans && rounds > 1);
      if (sweep.stash != 0 && !FitsShared(static_cast<double>(round * rounds * loaded))) return;
      Add(sweep, round * rounds);
    }
  }

  void ListSlabs() {
    int64_t bytes = 0;
    int64_t widest = 0;
    for (const auto& [buffer, tensor] : load_.slabs->tensors) {
      bytes += tensor.elements * tensor.bytes;
      widest = std::max(widest, tensor.elements * tensor.bytes);
    }
    constexpr int kLargestCopy = 64 << 10;
    if (bytes == 0 || bytes > kLargestCopy || !FitsShared(static_cast<double>(bytes))) return;
    const int64_t rows = load_.slabs->rows;
    const int aligned = load_.has_recurrence ? 1 : load_.AlignedLanes(/*rows=*/false, widest_);
    for (const int lanes : std::set{1, aligned}) {
      const double vectors = std::ceil(length_ / lanes);
      for (int team = 1; team <= (load_.has_recurrence ? 1 : std::min(CeilPow2(vectors / 2), 256));
           team *= 2) {
        const int all = static_cast<int>(std::ceil(vectors / team));
        const bool holds = all <= kMostHeldElements / 2 && Unrolls(lanes, all);
        if (!holds && (load_.folds_rows || (team < kWarpSize / 4 && !load_.has_scans))) continue;
        RowSweep sweep{.lanes = lanes,
                       .team = team,
                       .batch = holds               ? all
                                : Unrolls(lanes, 8) ? 8
                                                    : 1};
        for (const int block : {128, 256}) {
          if (team > block) continue;
          sweep.block = block;
          for (const int64_t each : {32, 64, 128, 256}) {  // Bytes for a thread to copy.
            // Whole turns of the block's teams, where that many rows fit.
            const int64_t teams = block / team;
            const int64_t fitting = each * block / bytes * rows;
            sweep.slab =
                std::max<int64_t>((fitting < teams ? fitting : fitting / teams * teams) / rows, 1);
            if (!FitsShared(static_cast<double>(sweep.slab * bytes))) continue;
            if (sweep.slab * rows * 2 <= teams || sweep.slab * widest > 256 * block) continue;
            for (const int threads : {512, 1024}) {
              sweep.residents = load_.folds_rows ? threads / block : 0;
              Add(sweep);
            }
          }
        }
      }
    }
  }

  void ListColumns() {
    const int widest = std::min(widest_, CeilPow2(load_.rows));
    if (load_.has_constant_lengths && length_ <= 16) {
      for (int lanes = widest; lanes >= 1; lanes /= 2) {
        // Overlapping windows load far fewer elements than they use.
        if (lanes > 1 && !Unrolls(lanes, static_cast<int>(length_), 2 * kMostHeldElements))
          continue;
        if (length_ * cost_ > kLargestUnrolledCost) break;
        Add(ColumnSweep{.lanes = lanes, .width = 128, .unroll = 1});
      }
    }
    ListColumns(1, load_.AlignedLanes(/*rows=*/true, widest));
    // Interleaving pays only where each column's rows lie right after the last one's.
    if (!load_.has_scans && load_.run.extent.IsConstant() && load_.run >= 1 &&
        load_.StepsWithin(/*rows=*/false, load_.run)) {
      const auto run = static_cast<int>(std::min<double>(load_.run, 1 << 20));
      const int ways = std::max(widest_ / std::gcd(run, widest_), CeilPow2(32.0 * widest_ / run));
      if (ways > 1 && CanSplit(int64_t{ways} * 16)) ListColumns(ways, widest_);
    }
  }

  void ListColumns(int ways, int aligned) {
    const double length = ways == 1 && held_ ? *held_ : std::floor(length_ / ways);
    for (const int lanes : std::set{aligned, std::max(aligned / 2, 1), std::max(aligned / 4, 1)}) {
      const double vectors = std::ceil(load_.rows * ways / lanes);
      const int deepest = load_.has_recurrence || load_.has_chained_scans ? 1
                          : load_.has_scans                               ? 16
                                                                          : 128;
      for (int depth = 1; depth <= deepest && (depth == 1 || depth * 2 <= length); depth *= 2) {
        for (const int block : {64, 128, 256, 512}) {
          if (block == 64 && !(load_.has_scans && depth == 1)) continue;
          ColumnSweep sweep{.lanes = lanes, .width = block / depth, .depth = depth};
          if (load_.rows.extent.IsConstant())
            sweep.width = std::min(sweep.width, CeilPow2(vectors));
          sweep.width = std::max(sweep.width, kWarpSize / depth);
          const bool fills_sectors =
              sweep.width * lanes * (kWidestGpuAccess / widest_) >= kSectorBytes;
          if ((!fills_sectors && sweep.width < vectors) || (block == 512 && depth < 8)) continue;
          ListBatches(sweep, ways, length, std::ceil(vectors / sweep.width));
        }
      }
    }
  }

  void ListBatches(ColumnSweep sweep, int ways, double length, double tiles) {
    const double each = std::ceil(length / sweep.depth);
    if (ways == 1 && held_ && each <= 32 && Unrolls(sweep.lanes, static_cast<int>(each))) {
      ColumnSweep held = sweep;
      held.batch = std::max(static_cast<int>(each), 1);
      held.holds = static_cast<int>(!load_.has_constant_lengths);
      Add(held);
    }
    for (const int batch : {1, 4, 8, 16, 32, 64}) {
      const bool is_needed = batch > 1 || !Unrolls(sweep.lanes, 4);
      if (!is_needed || !Unrolls(sweep.lanes, batch) || (batch > 16 && !load_.has_scans)) continue;
      if (batch >= each && batch > 4 && load_.has_constant_lengths) return;
      sweep.batch = batch;
      if (ways == 1) Add(sweep);
      const int64_t round = int64_t{sweep.depth} * batch;
      for (const int threads : {1024, 2048, 8192}) {  // For each multiprocessor.
        const double parts =
            std::floor(1.0 * threads * gpu_.multiprocessors / (tiles * sweep.width * sweep.depth));
        if (parts < 2 && ways == 1) continue;
        const double part = std::ceil(length / std::max(parts, 2.0) / static_cast<double>(round));
        const int64_t rounded = static_cast<int64_t>(std::clamp(part, 1.0, 0x1p24)) * round;
        if (rounded >= 16 && CanSplit(rounded * ways)) Add(sweep, rounded, ways);
      }
    }
  }

  const Gpu& gpu_;
  const Workload& load_;
  const Request& request_;
  const double length_;
  const double cost_;
  const int widest_;
  std::optional<double> held_;  // A length that no sweep passes.
  int repeated_ = 0;
  std::set<KernelSchedule> found_;
};

}  // namespace

std::vector<KernelSchedule> SchedulesFor(const Gpu& gpu, const Workload& load,
                                         const Request& request) {
  return Lister(gpu, load, request).List();
}

std::vector<KernelSchedule> SchedulesFor(const Gpu& gpu, const Workload& load,
                                         const PermutationLoad& permutation) {
  int bytes = 0;
  for (const Stream& stream : load.sweeps[0].streams) {
    if (std::ranges::count(permutation.crossing, stream.buffer) > 0) bytes += stream.bytes;
  }
  const int widest = std::min(load.LanesFor(kWidestGpuAccess), 8);
  std::vector<KernelSchedule> schedules;
  std::set<std::vector<int64_t>> boxes;
  for (int read = 16; read <= 4096; read *= 2) {
    for (int write = 16; write <= 4096; write *= 2) {
      const TileLayout layout(permutation.shape, permutation.read_order,
                              {read, write, widest, widest, 1});
      const int64_t elements = layout.read.run * layout.read.lines;
      const bool is_whole = ElementCount(permutation.shape) == elements;
      if ((elements < 512 && !is_whole) || elements > 8192 || !boxes.insert(layout.box).second ||
          layout.padded_elements * bytes + kSharedBytesForFolds > gpu.shared_bytes_per_block) {
        continue;
      }
      const int reading = AlignedLanes(permutation, layout, /*is_read=*/true, widest);
      const int writing = AlignedLanes(permutation, layout, /*is_read=*/false, widest);
      for (const int block : {128, 256}) {
        const double each = static_cast<double>(elements) / block;
        if (each > 32 || each * load.cost() > kLargestUnrolledCost) continue;
        for (const int most : {8, 4, 2}) {
          const KernelSchedule schedule{
              Tiles{read, write, std::min(reading, most), std::min(writing, most), block}};
          if (std::ranges::count(schedules, schedule) == 0) schedules.push_back(schedule);
        }
      }
    }
  }
  return schedules;
}

}  // namespace kiln
