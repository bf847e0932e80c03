// What a host schedule asks of a processor.

#include <numeric>

#include "kiln/codegen/choose/host_weights.h"
#include "kiln/codegen/choose/models.h"
#include "kiln/codegen/generate/host/loops.h"
#include "kiln/codegen/generate/host/turning.h"

namespace kiln {
namespace {

#define KILN_NAME(name, ...) name,
enum : uint8_t { KILN_HOST_COUNTS(KILN_NAME) };
#undef KILN_NAME

// One core's nominal rates.
constexpr double kCyclesPerMicrosecond = 3000;
constexpr double kMemoryBytesPerCycle = 8;
constexpr double kOuterBytesPerCycle = 16;
constexpr double kInnerBytesPerCycle = 32;
constexpr int kFewestCores = 2;

// Collects the work of all tasks.
class Launch {
 public:
  Launch(const Cpu& cpu, const Workload& load, int lanes)
      : cpu_(cpu),
        load_(load),
        lanes_(lanes),
        footprint_(load.footprint()),
        registers_(std::max(1.0, 1.0 * lanes * load.widest_value / cpu.vector_bytes)) {}

  double& operator[](int count) { return counts_[count]; }
  double registers() const { return registers_; }

  // Unrolling turns the arithmetic of positions into constants.
  void Compute(const Work& work, double steps, bool is_unrolled = false) {
    const Instructions each = work.ForEachLane(lanes_);
    const Instructions once = work.Once(lanes_);
    counts_[kArithmetic] += steps * registers_ * (each.arithmetic + 1);
    counts_[kFunctions] += steps * registers_ * each.functions;
    // Only a constant divides a whole vector at once.
    counts_[kDivisions] +=
        steps * each.divisions * (each.divisions < 30 ? 2 * registers_ : lanes_ / 2.0);
    counts_[kScalars] += is_unrolled ? steps / 2 : steps * (once.total() + 2);
    // A function is one long chain, and a core sees only so many instructions at once.
    if (!cpu_.has_masks) counts_[kChains] += steps * each.functions;
    const double wanted = registers_ * (4 + std::sqrt(each.total()) * 1.5);
    counts_[kSpills] += steps * std::max(wanted - cpu_.vector_registers, 0.0);
    counts_[kCode] += registers_ * each.total();
  }

  // `interleaved` streams take turns in memory.
  void Access(const Stream& stream, const Walk& walk, double steps, double masked,
              double interleaved, bool is_mask_known) {
    const double stride = std::abs(walk.stride);
    const double vectors = std::max(1.0 * lanes_ * stream.bytes / cpu_.vector_bytes, 1.0);
    const bool is_unbroken = walk.unbroken >= lanes_;
    const bool is_shuffled = stream.is_store ? walk.stride == interleaved
                                             : stride <= std::max(std::min(interleaved, 16.0), 8.0);
    if (walk.unguarded < lanes_) counts_[kGuarded] += 4 * steps * vectors;
    if (lanes_ == 1 || (is_unbroken && stride == 0)) {
      counts_[kScalars] += steps;
      return;
    }
    if (is_unbroken && (walk.stride == 1 || (stride == 1 && !stream.is_store))) {
      counts_[kVectors] += steps * vectors;
    } else if (is_unbroken && is_shuffled) {
      counts_[kVectors] += steps * vectors * stride / std::min(interleaved, stride);
      counts_[stream.is_store ? kInterleaves : kShuffles] += steps * vectors * vectors * stride;
    } else {
      counts_[stream.is_store ? kScattered : kGathered] += steps * lanes_;
      return;
    }
    const bool is_cheap = cpu_.masks_every_access() ||
                          (stream.is_store ? is_mask_known : cpu_.MasksAccesses(stream.bytes));
    counts_[vectors > 1 ? kWideMasked : kMasked] += masked * (is_cheap ? 1 : 6);
  }

  // Each of so many vectors of rows has `length` columns, which go through the scratch.
  void Turn(const Stream& stream, double vectors, double length, bool is_in_scratch) {
    const int side = SideOfSquares(cpu_, lanes_, stream.bytes);
    const double rows = vectors * lanes_;
    counts_[kVectors] += rows * length / side;
    if (is_in_scratch) return;
    counts_[kTurns] += rows * std::ceil(length / side) * (std::log2(side) + 2);
    if (std::fmod(length, side) != 0) counts_[kMasked] += rows;
    counts_[kLoops] += rows;
    counts_[kCode] += side * 8;
  }

  // A thread goes through `pieces` of the stream's tensor one after another, `times` over in all.
  void Move(const Stream& stream, const SweepLoad& sweep, const Pieces& pieces, double times) {
    const double useful = load_.BytesOf(stream, sweep);
    if (useful <= static_cast<double>(cpu_.l1_bytes) / 2) return;
    const double count = pieces.count * times;
    const double touched = std::max(count * (pieces.bytes + kLineBytes / 2.0), useful);
    const double from_memory = Misses(footprint_, cpu_.l3_bytes);
    counts_[kInnerBytes] += touched;
    counts_[kOuterBytes] += (useful > static_cast<double>(cpu_.l2_bytes) ? touched : useful) *
                            Misses(footprint_, cpu_.l2_bytes);
    counts_[stream.is_store ? kWritten : kRead] += useful * from_memory;
    // Prefetching starts afresh at each piece.
    if (useful > static_cast<double>(cpu_.l2_bytes)) {
      counts_[stream.is_store ? kWrittenPieces : kReadPieces] +=
          count * kLineBytes * std::max(from_memory, 0.3);
    }
  }

  // A store that cannot stream whole lines first reads each of them.
  void Allocate(const Stream& stream, const SweepLoad& sweep, double share) {
    if (!stream.is_store || !stream.is_first) return;
    counts_[kAllocated] += share * load_.BytesOf(stream, sweep) * Misses(footprint_, cpu_.l3_bytes);
  }

  // No processor foresees where an index will point.
  void Pick(const Stream& stream, const SweepLoad& sweep, double pieces) {
    if (stream.is_picked)
      counts_[kPicks] += 30 * pieces * Misses(load_.BytesOf(stream, sweep), cpu_.l2_bytes);
  }

  // Reads again what the thread read `distance` bytes ago.
  void Reread(double bytes, double distance) {
    counts_[kInnerBytes] += bytes * Misses(distance, cpu_.l1_bytes);
    counts_[kOuterBytes] += bytes * Misses(distance, cpu_.l2_bytes);
    counts_[kReread] += bytes * Misses(distance * kFewestCores, cpu_.l3_bytes);
  }

  Counts Finish(double tasks) {
    // As the runtime decides it.
    constexpr double kBytesForAThread = 48 << 10;
    const double useful = std::max(std::min(tasks, std::floor(footprint_ / kBytesForAThread)), 1.0);
    const auto share = [&](double cores) {
      return std::ceil(std::max(tasks, 1.0) / std::min(cores, useful)) / std::max(tasks, 1.0);
    };
    // One artifact serves small machines and large ones.
    constexpr double kWeightOfLarge = 0.15;
    const double few = share(kFewestCores);
    const double busiest =
        few * std::pow(share(cpu_.cores) * cpu_.cores / (few * kFewestCores), kWeightOfLarge);
    const auto scale = [&](int first, int last, double per_cycle) {
      for (int count = first; count <= last; ++count)
        counts_[count] *= busiest / per_cycle / kCyclesPerMicrosecond;
    };
    scale(kRead, kWrittenPieces, kMemoryBytesPerCycle);
    scale(kOuterBytes, kStridedLines, kOuterBytesPerCycle);
    scale(kInnerBytes, kInnerBytes, kInnerBytesPerCycle);
    scale(kArithmetic, kRowChains, 1);
    counts_[kLaunches] = 1;
    counts_[kWakings] = useful > 1 ? 1 : 0;
    counts_[kCode] /= 100;
    return counts_;
  }

 private:
  const Cpu& cpu_;
  const Workload& load_;
  const int lanes_;
  const double footprint_;
  const double registers_;  // That a vector takes.
  Counts counts_{};
};

double LoadedBytes(const Workload& load, const SweepLoad& sweep) {
  double bytes = 0;
  for (const Stream& stream : sweep.streams)
    bytes += stream.is_first ? load.BytesOf(stream, sweep) : 0;
  return bytes;
}

Counts CountRows(const Cpu& cpu, const Workload& load, const KernelSchedule& schedule,
                 const Pass& pass) {
  const auto [lanes, least_rows, shift] = std::get<HostRowSweep>(schedule.loops);
  Launch launch(cpu, load, lanes);
  const double parts = pass.part == 0 ? 1 : std::ceil(pass.sweeps[0].length / pass.part);
  const double lines = load.rows * parts;
  const double levels = std::log2(lanes);
  for (const SweepLoad& sweep : pass.sweeps) {
    const double steps =
        load.rows * (shift == 0 ? std::ceil(sweep.length / lanes) : sweep.length / lanes + 1);
    const double masked = shift != 0                                       ? 2 * load.rows
                          : sweep.length.extent.KnownFactor() % lanes == 0 ? 0
                                                                           : load.rows.value;
    launch.Compute(sweep.along, steps * std::max(sweep.fresh, 0.3));
    for (const Stream& stream : sweep.streams) {
      if (stream.is_store && pass.only_totals) continue;
      launch.Access(stream, stream.column,
                    stream.column.moves() || stream.column.unguarded < lanes ? steps : lines,
                    masked, stream.peers, shift == 0 && sweep.length.extent.IsConstant());
      if (stream.column.stride == 1 && AreCrowded(stream.peers, lanes * stream.bytes)) {
        launch.Allocate(stream, sweep, 1);
      } else if (stream.column.aligned * stream.bytes < kLineBytes) {
        // Mixing both kinds of store in neighbouring lines is slower than either.
        launch.Allocate(stream, sweep,
                        shift == 0 ? 1 : 16 * kLineBytes / (sweep.length * stream.bytes));
      }
      // Only rows are fetched ahead.
      if (stream.column.run != 0)
        launch.Pick(stream, sweep, load.rows * sweep.length / stream.column.run);
      if (!stream.is_first) continue;
      // Pieces of the outermost axis that lie whole pages apart compete for the same cache sets.
      if (schedule.unrolled_axis == 1 && stream.is_main && stream.column.stride == 1 &&
          stream.elements.extent.KnownFactor() % (schedule.copies * kPageBytes / stream.bytes) ==
              0) {
        launch[kConflicts] += load.BytesOf(stream, sweep);
      }
      if (stream.is_repeated && pass.part == 0) {
        launch.Reread(load.BytesOf(stream, sweep), LoadedBytes(load, sweep) / std::max(lines, 1.0));
        continue;
      }
      // Rows that follow each other in memory are one piece, if lanes too go through it in order.
      Pieces pieces = PiecesOf(stream, 1, sweep.length, kLineBytes);
      const bool goes_on = pieces.count == 1 &&
                           std::abs(stream.row.stride) * stream.bytes < pieces.bytes + kLineBytes;
      if (goes_on) pieces = PiecesOf(stream, load.rows, sweep.length, kLineBytes);
      // Segments fill each other's gaps.
      if (schedule.segments != 0)
        pieces = {goes_on ? 1 : 1 / load.rows, load.BytesOf(stream, sweep)};
      launch.Move(stream, sweep, pieces, goes_on ? 1 : load.rows.value);
    }
    const double registers = launch.registers();
    const States& scans = sweep.scans;
    launch[kArithmetic] += steps * registers * (sweep.folds.step + sweep.column_folds.step);
    launch[kScans] +=
        steps * registers * (scans.combine + scans.words) * (pass.only_totals ? 1 : levels);
    launch[kStates] += (steps * registers * 2 + masked * 10) * sweep.column_folds.words;
    if (sweep.folds.count + scans.count > 0) launch[kChains] += steps * 4;
    if (scans.words > scans.count) launch[kScanChains] += steps * levels * 8;
    if (load.folds_rows)
      launch[kPartialBytes] +=
          4 * sweep.column_folds.words * sweep.length * PartialRows(cpu, load, schedule);
    launch[kLaneFolds] += lines * levels * (sweep.folds.combine + sweep.folds.words) / 2;
    if (sweep.folds.count > 0 && pass.sweeps.size() > 1)
      launch[kRowChains] += lines * (levels * 7 + load.row_cost);
    launch[kLoops] += lines;
  }
  launch[kRowWork] += lines * (load.row_cost + 8 * shift + (pass.part == 0 ? 0 : 20));
  return launch.Finish(load.folds_rows ? PartialRows(cpu, load, schedule) : lines);
}

Counts CountColumns(const Cpu& cpu, const Workload& load, const KernelSchedule& schedule,
                    const Pass& pass) {
  constexpr double kRanges = 8 * kFewestCores;  // Into which the runtime cuts the tasks.
  constexpr double kFollowedStreams = 16;
  constexpr double kWays = 8;
  const auto& s = std::get<HostColumnSweep>(schedule.loops);
  const int ways = schedule.interleave;
  Launch launch(cpu, load, s.lanes);
  const double run = std::max((s.gather != 0 ? load.rows : load.run) * ways, 1.0);
  const double runs = load.rows * ways / run;
  const double parts = pass.part == 0 ? 1 : std::ceil(pass.sweeps[0].length / ways / pass.part);
  const double tasks = runs * parts * std::ceil(run / HostColumnSweep::kStrip);
  const double in_range = std::ceil(tasks / kRanges) * HostColumnSweep::kStrip;
  const double width = std::min({s.visit == 0 ? HUGE_VAL : s.tile, run, in_range});
  const double vectors = runs * std::ceil(run / s.lanes);
  const double registers = launch.registers();
  double earlier_words = 0;
  for (const SweepLoad& sweep : pass.sweeps) {
    const double length = sweep.length / ways;
    const double steps = vectors * length;
    const double masked = std::fmod(run, s.lanes) == 0 ? 0 : runs * length;
    const double at_once = s.visit == 0 ? length / parts : std::min<double>(s.visit, length);
    const auto main_streams =
        static_cast<double>(std::ranges::count(sweep.streams, true, &Stream::is_main));
    launch.Compute(sweep.across, steps * (s.unroll != 0 ? sweep.fresh : 1), s.unroll != 0);
    if (s.unroll != 0) launch[kCode] += length * sweep.cost();
    for (Stream stream : sweep.streams) {
      if ((stream.is_store && pass.only_totals) || (stream.is_repeated && s.unroll != 0)) continue;
      const double bytes = load.BytesOf(stream, sweep);
      if (s.turn != 0 && stream.CanTurn()) {
        launch.Turn(stream, vectors, length, stream.is_repeated && length <= s.turn);
        if (!stream.is_first) continue;
        // A block of each stream is in the scratch, and another is on its way.
        launch.Reread(4 * bytes,
                      2 * LoadedBytes(load, sweep) / vectors * std::min(s.turn / length, 1.0));
        launch.Allocate(stream, sweep, 1);
        const double blocks = std::ceil(length / s.turn);
        if (stream.is_repeated) {
          launch.Reread(blocks > 1 ? bytes : 0, LoadedBytes(load, sweep) / vectors);
        } else {
          launch.Move(stream, sweep, PiecesOf(stream, s.lanes, length / blocks, kLineBytes),
                      vectors * blocks);
        }
        continue;
      }
      const bool is_contiguous = ways == 1 || Interleave(stream, load, ways);
      Walk walk = stream.row;
      if (s.gather == 0 && is_contiguous) walk.unbroken = ir::kMostLanes;
      if (stream.column.run.extent.KnownFactor() % ways != 0) walk.unbroken = 1;
      const double interleaved =
          s.unroll != 0 && std::abs(stream.column.stride) == 1 ? length : stream.peers;
      launch.Access(stream, walk, stream.column.moves() ? steps : vectors, masked, interleaved,
                    load.run.extent.IsConstant());
      if (!stream.is_first) continue;
      const bool is_apart =
          std::abs(stream.column.stride) * stream.bytes > kLineBytes && stream.row.moves();
      if (is_apart && at_once > kFollowedStreams && run > s.lanes) {
        const bool leaves_page = std::abs(stream.column.stride) * stream.bytes * 2 >= kPageBytes;
        launch[leaves_page ? kStridedPages : kStridedLines] +=
            steps * std::max(kLineBytes, s.lanes * stream.bytes);
      }
      // Lines a whole number of pages apart compete for one set of the innermost cache.
      const int64_t period =
          std::gcd<int64_t>(stream.column.stride.extent.KnownFactor(), kPageBytes / stream.bytes);
      const double rivals = std::min(at_once, kWays) * main_streams *
                            static_cast<double>(period * stream.bytes) / kPageBytes;
      if (is_apart && stream.is_main && s.unroll == 0)
        launch[kConflicts] += bytes * std::clamp(rivals / kWays - 1, 0.0, 1.0);
      const Size& whole_run = s.gather != 0 ? load.rows : load.run;
      const bool is_crooked = std::fmod(whole_run * stream.bytes, kLineBytes) != 0;
      const bool splits_lines = is_apart && s.visit != 1 && s.lanes * stream.bytes < kLineBytes;
      if (is_crooked || splits_lines) launch.Allocate(stream, sweep, 1);
      launch.Pick(stream, sweep, runs * length);
      if (stream.is_repeated && pass.part == 0) {
        launch.Reread(bytes, LoadedBytes(load, sweep) / (load.rows * ways) *
                                 (s.visit == 0 ? std::max(s.lanes, 16) : width));
      } else {
        const double tiles = runs * std::ceil(run / width);
        launch.Move(stream, sweep, PiecesOf(stream, width, length / parts, kLineBytes),
                    tiles * parts);
      }
    }
    const double words = sweep.folds.words + sweep.scans.words;
    const double visits =
        vectors * parts * (s.visit == 0 ? 1 : std::ceil(length / parts / s.visit));
    launch[kArithmetic] += steps * registers * (sweep.folds.step + sweep.scans.step);
    if (s.visit != 0) launch[kStates] += visits * registers * (2 * words + earlier_words);
    if (s.visit != 0) launch.Reread(visits * s.lanes * 4 * words, width * 4 * words * 2);
    if (at_once > kFollowedStreams && words > 0) launch[kChains] += steps * 4;
    // A core overlaps the chains of neighbouring vectors only while each is short.
    if (load.has_recurrence)
      launch[kRecurrences] +=
          steps * 2 * sweep.cost() * std::min(at_once * sweep.cost() / 400, 1.0);
    if (s.unroll == 0) launch[kVisits] += visits * 4 + steps;
    launch[kArithmetic] += (s.visit == 0 ? vectors * parts : visits) * registers * load.row_cost /
                           static_cast<double>(pass.sweeps.size());
    earlier_words += words;
  }
  launch[kLoops] += runs * parts * std::ceil(run / std::min<double>(width, s.tile)) * 4;
  return launch.Finish(tasks);
}

}  // namespace

Counts Count(const Cpu& cpu, const Workload& load, const KernelSchedule& schedule,
             const Pass& pass) {
  return (schedule.is_across_rows() ? CountColumns : CountRows)(cpu, load, schedule, pass);
}

Counts Count(const Cpu& cpu, const Workload& load, const PermutationLoad& permutation,
             const KernelSchedule& schedule) {
  const auto& s = std::get<HostTiles>(schedule.loops);
  const SweepLoad& sweep = load.sweeps[0];
  Launch launch(cpu, load, s.lanes);
  const double read = std::max<double>(permutation.read_length, 1);
  const double write = std::max<double>(permutation.write_length, 1);
  const double batches = load.rows * sweep.length / read / write;
  const double tasks = batches * std::ceil(read / s.side) * std::ceil(write / s.side);
  const double squares = batches * std::ceil(read / s.lanes) * std::ceil(write / s.lanes);
  const double steps = batches * read * std::ceil(write / s.lanes);
  Work work;
  work.by_lanes[0] = sweep.along.ForEachLane(ir::kMostLanes);
  work.by_lanes[0].divisions = 0;
  launch.Compute(work, steps);
  for (const Stream& stream : sweep.streams) {
    const bool crosses =
        !stream.is_store && std::ranges::count(permutation.crossing, stream.buffer) > 0;
    const double along = crosses ? read : write;
    const double across = crosses ? write : read;
    const double masked = std::fmod(along, s.lanes) == 0 ? 0 : batches * across;
    launch.Access(stream, {.stride = Extent(1)}, crosses ? squares * s.lanes : steps, masked, 1,
                  permutation.write_length.extent.IsConstant());
    Pieces pieces{std::min<double>(across, s.side), std::min<double>(along, s.side) * stream.bytes};
    const bool goes_on = along <= s.side && (crosses ? permutation.has_adjacent_reads
                                                     : permutation.has_adjacent_writes);
    if (goes_on) pieces = {1, pieces.count * pieces.bytes};
    if (stream.is_first) launch.Move(stream, sweep, pieces, tasks);
    if (std::fmod(write * stream.bytes, kLineBytes) != 0) launch.Allocate(stream, sweep, 1);
    if (!crosses) continue;
    launch[kTurns] += squares * s.lanes * (std::log2(s.lanes) + 2);
    const double tile_bytes =
        std::min<double>(read, s.side) * std::min<double>(write, s.side) * stream.bytes;
    launch.Reread(2 * load.BytesOf(stream, sweep), 2 * tile_bytes);
  }
  launch[kLoops] += batches * read * std::ceil(write / s.side) + tasks * 8;
  return launch.Finish(tasks);
}

Counts Count(const Cpu& cpu, const Chore& chore) {
  const double share = chore.bytes < 96 << 10 ? 1 : 1.0 / kFewestCores;
  const double time = chore.bytes * share / kCyclesPerMicrosecond;
  Counts counts{};
  counts[kLaunches] = 1;
  counts[kWakings] = share < 1 ? 1 : 0;
  counts[kRead] = time / kMemoryBytesPerCycle * Misses(chore.footprint, cpu.l3_bytes);
  counts[kOuterBytes] = time / kOuterBytesPerCycle * Misses(chore.footprint, cpu.l2_bytes);
  counts[kInnerBytes] = time / kInnerBytesPerCycle;
  counts[kVectors] = time / cpu.vector_bytes * 2;
  return counts;
}

double PartialRows(const Cpu& cpu, const Workload& load, const KernelSchedule& schedule) {
  return std::clamp(std::floor(load.rows / std::get<HostRowSweep>(schedule.loops).rows), 1.0,
                    1.0 * cpu.cores);
}

}  // namespace kiln
