// What a CUDA schedule asks of a GPU.

#include <numeric>

#include "kiln/base/rounding.h"
#include "kiln/codegen/choose/cuda_weights.h"
#include "kiln/codegen/choose/models.h"
#include "kiln/codegen/generate/split.h"

namespace kiln {
namespace {

#define KILN_NAME(name, resource, value) name,
enum : uint8_t { KILN_CUDA_COUNTS(KILN_NAME) };
#undef KILN_NAME

constexpr int kGpuLineBytes = 128;
constexpr int kBanks = 32;
// Each of a multiprocessor's schedulers has its own warps and registers.
constexpr int kSchedulers = 4;
constexpr int kRegistersPerLane = kRegistersPerMultiprocessor / kSchedulers / kWarpSize;
constexpr int kStaysInFirstLevel = 16 << 10;
constexpr double kTripMicroseconds = 0.7;

// What one instruction of a warp touches.
struct Touch {
  double lines = 0;
  double sectors = 0;
  double bank_turns = 0;  // If it goes to shared memory.
  double bytes = 0;
};

// `offset_of` gives each thread's element, or nothing if the thread is idle.
Touch TouchOf(int element_bytes, int access_bytes, const auto& offset_of) {
  Touch touch;
  std::array<int, kBanks> turns{};
  int64_t last = INT64_MIN / 2;
  for (int thread = 0; thread < kWarpSize; ++thread) {
    const std::optional<int64_t> offset = offset_of(thread);
    if (!offset) continue;
    const int64_t at = *offset * element_bytes;
    touch.lines += static_cast<double>(at >> 7 != last >> 7);
    touch.sectors += static_cast<double>(at >> 5 != last >> 5);
    touch.bytes += at != last ? access_bytes : 0;
    if (at >> 2 != last >> 2) ++turns[(at >> 2) & (kBanks - 1) & -std::max(access_bytes / 4, 1)];
    last = at;
  }
  touch.lines = std::max(touch.lines, touch.bytes / kGpuLineBytes);
  touch.bank_turns = std::ranges::max(turns);
  return touch;
}

// Collects one thread's share of the instructions and waits, and the whole grid's of the traffic.
class Launch {
 public:
  Launch(const Gpu& gpu, double blocks, int threads, double footprint)
      : gpu_(gpu),
        blocks_(std::max(blocks, 1.0)),
        threads_(threads),
        misses_(Misses(footprint, gpu.l2_bytes)) {}

  double& operator[](int count) { return counts_[count]; }

  void Compute(const Instructions& instructions, double times) {
    counts_[kArithmetic] += instructions.arithmetic * times;
    counts_[kFunctions] += instructions.functions * times;
    counts_[kDivisions] += instructions.divisions * times;
  }

  void Access(const Touch& touch, double times, bool is_store, bool is_shared) {
    counts_[kAccesses] += times;
    if (is_shared) {
      counts_[kBankTurns] += times * touch.bank_turns;
      return;
    }
    counts_[kSectors] += times * touch.sectors / 4;
    counts_[kLines] += times * touch.lines;
    if (!is_store) return;
    // Stores pass straight through the first level, so a sector that several fill goes each time.
    const double requests = times * blocks_ * threads_ / kWarpSize;
    counts_[kStored] += requests * touch.bytes;
    counts_[kPartlyStored] += requests * std::max(touch.sectors * kSectorBytes - touch.bytes, 0.0);
  }

  // Each block covers `pieces` of a tensor, `times` over, and the grid covers `bytes` of it.
  void Move(double bytes, const Pieces& pieces, double times, bool is_store, bool is_aligned) {
    if (bytes <= kStaysInFirstLevel) return;
    const double count = pieces.count * times * blocks_;
    const double each = is_aligned ? std::ceil(pieces.bytes / kSectorBytes) * kSectorBytes
                                   : pieces.bytes + kSectorBytes;
    if (!is_store) counts_[kLoaded] += std::max(count * each, bytes);
    counts_[is_store ? kWritten : kRead] += bytes * misses_;
    // Memory is read in bursts of two sectors, from pages that take time to open.
    const double share = std::min(bytes / (count * pieces.bytes), 1.0);
    counts_[is_store ? kWrittenPieces : kReadPieces] += count * share * 2 * kSectorBytes * misses_;
    if (is_store && !is_aligned) counts_[kRaggedWrites] += count * share * kSectorBytes * misses_;
  }

  // Of those, it covers `pieces` in one round.
  void Burst(const Stream& stream, double bytes, const Pieces& pieces) {
    if (bytes <= kStaysInFirstLevel) return;
    const bool is_aligned =
        std::fmod(pieces.bytes, kGpuLineBytes) == 0 &&
        std::max(stream.row.aligned, stream.column.aligned) * stream.bytes >= kSectorBytes;
    const int count = stream.is_picked ? kPicks : stream.is_store ? kWriteBursts : kReadBursts;
    counts_[count] +=
        bytes / pieces.bytes * 2 * kSectorBytes * (count == kReadBursts ? 1 : misses_);
    if (stream.is_picked || is_aligned) return;
    // The rest of a line that a round has begun must stay in the cache until it is wanted.
    open_lines_ += pieces.count;
    open_bytes_ += bytes / pieces.bytes * kGpuLineBytes * misses_;
  }

  void Wait(double trips) {
    counts_[kTrips] += trips * misses_;
    counts_[kNearTrips] += trips * (1 - misses_);
  }

  // How many blocks a multiprocessor holds.
  double Residents() const {
    const double registers = std::ceil(std::min(this->registers, RegisterLimit()) / 8) * 8;
    const double by_registers =
        std::floor(kRegistersPerLane / registers) * kSchedulers * kWarpSize / threads_;
    const double by_shared = (gpu_.shared_bytes_per_block + 1024) / (shared_bytes + 1024);
    return std::max(
        std::floor(std::min({by_registers, by_shared, 1.0 * gpu_.blocks_per_multiprocessor,
                             1.0 * gpu_.threads_per_multiprocessor / threads_})),
        1.0);
  }

  double RunningBlocks() const { return std::min(blocks_, Residents() * gpu_.multiprocessors); }

  Counts Finish() {
    const double cycle = 1e-3 / gpu_.gigahertz;
    const double busiest = std::ceil(blocks_ / gpu_.multiprocessors);
    const double warps = busiest * threads_ / kWarpSize;
    const double waves = std::max(busiest / Residents(), 1.0);
    counts_[kSetUp] += 30;
    // The assembler saves the first few registers by reordering.
    const double trips = std::max(counts_[kTrips] + counts_[kNearTrips], 1.0);
    const double excess = std::max(registers - RegisterLimit(), 0.0);
    counts_[kSqueezes] = std::min(excess, RegisterLimit() / 4) * trips;
    counts_[kSpills] = excess * trips - counts_[kSqueezes];
    counts_[kRefetched] =
        open_bytes_ * Misses(2 * kGpuLineBytes * open_lines_ * RunningBlocks(), gpu_.l2_bytes);
    const bool has_phases = counts_[kBarriers] > 0;
    const auto scale = [&](int first, int last, double factor) {
      for (int count = first; count <= last; ++count) counts_[count] *= factor;
    };
    counts_[kSerial] += 2 * std::accumulate(&counts_[kArithmetic], &counts_[kSetUp] + 1, 0.0) +
                        20 * counts_[kShuffles];
    scale(kRead, kWrittenPieces, 1e-3 / gpu_.memory_gigabytes_per_second);
    scale(kLoaded, kPartlyStored, busiest / blocks_ / (2 * kSectorBytes) * cycle);
    scale(kSectors, kSpills, warps * cycle);
    scale(kArithmetic, kSetUp, warps / kSchedulers * cycle);
    scale(kTrips, kNearTrips, kTripMicroseconds);
    counts_[kBarriers] *= 20 * std::log2(threads_ / 8) * cycle;
    scale(kClusterWaits, kLookBacks, kTripMicroseconds);
    counts_[kSerial] *= cycle;
    if (waves > 1)
      counts_[kLastWave] = std::accumulate(&counts_[kTrips], &counts_[kSerial] + 1, 0.0);
    scale(kTrips, kSerial, waves);
    // Memory idles while the last long blocks end, and while a lone block computes.
    const double memory = counts_[kRead] + counts_[kWritten];
    counts_[kTail] = memory / waves * (1 - 1 / trips);
    if (has_phases) {
      counts_[kPhases] = std::accumulate(&counts_[kArithmetic], &counts_[kSetUp] + 1, 0.0) /
                         (Residents() * Residents());
    }
    counts_[kBlocks] = busiest * 100 * cycle;
    counts_[kCode] /= 1000;
    counts_[kLaunches] += 1;
    return counts_;
  }

  double registers = 16;
  double shared_bytes = 0;
  int promised_residents = 0;

 private:
  double RegisterLimit() const {
    const int warps = CeilDiv(threads_ * std::max(promised_residents, 1), kSchedulers * kWarpSize);
    return std::min(255, kRegistersPerLane / warps / 8 * 8);
  }

  const Gpu& gpu_;
  const double blocks_;
  const int threads_;
  const double misses_;
  Counts counts_{};
  double open_lines_ = 0;  // Of one block.
  double open_bytes_ = 0;
};

// How a thread gets one vector of a stream.
struct Vector {
  double instructions = 1;
  int bytes = 0;  // In each.
};

// Streams that fill each other's gaps move whole vectors, from where the first of them starts.
struct Interleaving {
  double streams;
  int aligned;
};

Interleaving WithPeers(const SweepLoad& sweep, const Stream& stream, const auto& aligned_of) {
  Interleaving all{1.0 * stream.peers, 1};
  for (const Stream& peer : sweep.streams) {
    if (peer.buffer == stream.buffer) all.aligned = std::max(all.aligned, aligned_of(peer));
  }
  return all;
}

Vector VectorOf(const Stream& stream, const Walk& walk, int lanes, int aligned,
                const Interleaving& interleaved) {
  const double stride = std::abs(walk.stride);
  if (lanes == 1 || (stride == 0 && walk.unbroken >= lanes)) return {1, stream.bytes};
  const bool is_run =
      walk.unbroken >= lanes && (stream.is_store ? walk.stride > 0 : stride > 0) &&
      (stride == 1 || (stride <= interleaved.streams && stride <= (stream.is_store ? 16 : 8)));
  if (!is_run) return {1.0 * lanes, stream.bytes};
  const int bytes =
      std::min(std::min(stride == 1 ? aligned : interleaved.aligned, lanes) * stream.bytes,
               kWidestGpuAccess);
  const int usable = bytes < 4 ? stream.bytes : bytes;
  return {1.0 * lanes * stream.bytes / usable, usable};
}

double WordsOf(const Vector& vector) { return vector.instructions * std::max(vector.bytes / 4, 1); }

// As NVRTC's assembler allots them, roughly. It keeps only some of a round's loads in flight, and
// holds wide what a later sweep uses.
double RegistersFor(std::span<const SweepLoad> sweeps, double loaded_words, double held_elements,
                    int lanes) {
  int held = 0;
  for (const SweepLoad& sweep : sweeps) {
    const auto is_held = [](const Stream& x) { return x.is_main && x.is_repeated && x.is_first; };
    held = std::max<int>(held, std::ranges::count_if(sweep.streams, is_held));
  }
  return std::max(0.6 * loaded_words + lanes, 1.1 * held_elements * std::clamp(held, 1, 2));
}

bool Picks(const SweepLoad& sweep) {
  return std::ranges::any_of(sweep.streams, &Stream::is_picked);
}

class RowCounter {
 public:
  RowCounter(const Gpu& gpu, const Workload& load, const KernelSchedule& schedule, const Pass& pass)
      : load_(load),
        s_(std::get<RowSweep>(schedule.loops)),
        pass_(pass),
        teams_(s_.block / s_.team),
        parts_(pass.part == 0 ? 1 : std::ceil(pass.sweeps[0].length / pass.part)),
        is_chained_(pass.part != 0 && pass.sweeps[0].scans.count > 0 &&
                    ScansInOnePass(schedule, pass.sweeps[0].has_chained_scans)),
        group_rows_(s_.slab != 0 ? static_cast<double>(s_.slab * load.slabs->rows) : teams_),
        groups_(std::max(std::ceil(load.rows * parts_ / group_rows_), 1.0)),
        clusters_(load.folds_rows ? std::min(groups_, 1.0 * ResidentClusters(gpu, s_)) : groups_),
        visits_(std::ceil(groups_ / clusters_)),
        turns_(visits_ * std::ceil(group_rows_ / teams_)),
        launch_(gpu, clusters_ * s_.cluster, s_.block, load.footprint()),
        l2_bytes_(gpu.l2_bytes) {}

  Counts Run() {
    launch_.promised_residents = s_.residents;
    if (s_.slab != 0) CountSlabs();
    for (const SweepLoad& sweep : pass_.sweeps) CountSweep(sweep);
    launch_.registers += RegistersFor(pass_.sweeps, streamed_words_, held_elements_, s_.lanes);
    launch_[kSetUp] +=
        turns_ * (load_.row_cost + 4.0 * static_cast<double>(pass_.sweeps.size()) + 10 * s_.shift);
    if (is_chained_) {
      launch_[kLookBacks] += 1;
      launch_[kLaunches] += 0.5;
    }
    const double in_use =
        launch_.RunningBlocks() / s_.cluster * teams_ * reread_bytes_ / (load_.rows * parts_);
    launch_[kReread] += reread_bytes_ * Misses(2 * in_use, l2_bytes_);
    return launch_.Finish();
  }

 private:
  bool IsInSlab(const Stream& stream) const {
    return s_.slab != 0 && load_.slabs->tensors.contains(stream.buffer);
  }

  void CountSlabs() {
    for (const auto& [buffer, tensor] : load_.slabs->tensors) {
      const auto bytes = static_cast<double>(tensor.elements * tensor.bytes * s_.slab);
      const double moves = std::ceil(bytes / kWidestGpuAccess / s_.block);
      const double used = bytes / kWidestGpuAccess / s_.block * visits_;
      const Touch whole{4, 16, 4, kWarpSize * kWidestGpuAccess};
      launch_.Access(whole, used, tensor.is_written, /*is_shared=*/false);
      launch_.Access(whole, used, tensor.is_written, /*is_shared=*/true);
      launch_.Move(bytes * groups_, {1, bytes}, visits_, tensor.is_written, /*is_aligned=*/false);
      launch_[kSetUp] += visits_ * (15 + 3 * moves);
      launch_.shared_bytes += bytes;
      if (!tensor.is_written) streamed_words_ += 4 * moves;
    }
    launch_.Wait(visits_);
    launch_[kBarriers] += 2 * visits_;
  }

  void CountSweep(const SweepLoad& sweep) {
    const double length = std::max<double>(pass_.part == 0 ? sweep.length : pass_.part, 1);
    const double members = 1.0 * s_.team * s_.cluster;
    const double vectors =
        std::ceil((length + (pass_.part == 0 ? s_.shift * (s_.lanes - 1) : 0)) / s_.lanes);
    const bool is_known = pass_.part != 0 || sweep.length.extent.IsConstant();
    const bool is_held = is_known ? vectors <= members * s_.batch : s_.holds != 0;
    const double rounds = is_held ? 1 : std::ceil(vectors / (members * s_.batch));
    const double batch = is_held && is_known ? std::ceil(vectors / members) : s_.batch;
    const double steps = rounds * batch * turns_;
    // A warp whose threads are all past the end makes no requests.
    const double busy =
        std::min(sweep.length / parts_ / s_.lanes / (rounds * batch * members) * 1.1, 1.0);
    const double requests = s_.team > kWarpSize || !is_known ? steps * busy : steps;

    const double share = is_held ? sweep.fresh : 1;
    launch_.Compute(sweep.along.ForEachLane(s_.lanes), steps * s_.lanes * share);
    launch_.Compute(sweep.along.Once(s_.lanes), steps * share);
    launch_[kCode] +=
        batch * s_.lanes * (sweep.cost() + 3.0 * static_cast<double>(sweep.streams.size()));
    const bool is_ragged = s_.shift != 0 || sweep.length.extent.KnownFactor() % s_.lanes != 0;
    const double ragged = !is_ragged || s_.lanes == 1 ? 0
                          : is_held && is_known && pass_.part == 0
                              ? std::min(1.0 + s_.shift, batch) * turns_
                              : steps;
    double words = 0;
    bool loads = false;
    for (const Stream& stream : sweep.streams) {
      if (stream.is_store && pass_.only_totals) continue;
      if (stream.is_repeated && is_held && pass_.part == 0) continue;
      const bool is_stashed = s_.stash != 0 && stream.is_main &&
                              (stream.is_repeated || is_chained_) && !stream.is_store;
      const bool is_shared = IsInSlab(stream) || (is_stashed && !is_chained_);
      const auto aligned = [&](const Stream& x) {
        return s_.shift != 0 ? x.aligned_if_shifted : x.column.aligned;
      };
      const Vector vector = VectorOf(stream, stream.column, s_.lanes, aligned(stream),
                                     WithPeers(sweep, stream, aligned));
      const double times = stream.column.moves() ? requests : turns_;
      const Touch touch =
          TouchOf(stream.bytes, vector.bytes, [&](int thread) -> std::optional<int64_t> {
            const int64_t column = int64_t{thread % s_.team} * s_.lanes;
            if (static_cast<double>(column) >= length) return std::nullopt;
            const int64_t row =
                stream.row.At((thread + 3 * kWarpSize) / std::min(s_.team, kWarpSize));
            return (s_.shift != 0 || pass_.part != 0 ? row & -s_.lanes : row) +
                   stream.column.At(column);
          });
      launch_.Access(touch, times * vector.instructions, stream.is_store, is_shared);
      if (stream.column.moves()) {
        launch_[kMasks] +=
            (ragged + (stream.column.unguarded < std::max(s_.lanes, 2) ? steps : 0)) * s_.lanes;
        // A partial vector at a row's end moves one lane at a time.
        const double rows = std::max(kWarpSize / s_.team, 1);
        const double edges =
            is_ragged && vector.bytes > stream.bytes && pass_.part == 0 ? 1 + s_.shift : 0;
        const double warps = std::max(members / kWarpSize, 1.0);
        launch_.Access({rows, rows / 2, rows, rows * stream.bytes / 2},
                       turns_ * edges * s_.lanes / warps, stream.is_store, is_shared);
      }
      if (stream.column.unbroken < s_.lanes) launch_[kAccesses] += 2 * times * s_.lanes;
      if (is_stashed && (sweep.level <= 1 || is_chained_)) {
        launch_.shared_bytes += rounds * batch * s_.block * s_.lanes * stream.bytes;
        launch_.Access(touch, steps * (is_chained_ ? 2 : 1), /*is_store=*/true, /*is_shared=*/true);
      }
      if (!stream.is_store && stream.column.moves()) words += batch * WordsOf(vector);
      if (is_shared) continue;
      loads = loads || (!stream.is_store && stream.is_main);
      if (!stream.is_first) continue;
      const double bytes = load_.BytesOf(stream, sweep);
      const bool is_again = stream.is_repeated && pass_.part == 0;
      if (is_again) reread_bytes_ += bytes;
      const double block_rows = pass_.part == 0 ? group_rows_ : 1;
      const Pieces pieces =
          PiecesOf(stream, block_rows, sweep.length / parts_ / s_.cluster, kSectorBytes);
      if (is_again) {
        launch_[kLoaded] += bytes;
      } else {
        launch_.Move(bytes, pieces, visits_, stream.is_store,
                     stream.column.aligned * stream.bytes >= kSectorBytes);
        const double columns = std::min(length, batch * members * s_.lanes);
        launch_.Burst(stream, bytes, PiecesOf(stream, block_rows, columns, kSectorBytes));
      }
    }
    if (is_held && (pass_.sweeps.size() > 1 || is_chained_)) {
      held_elements_ = std::max(held_elements_, batch * s_.lanes);
    }
    streamed_words_ = std::max(streamed_words_, words);
    if (loads) launch_.Wait(turns_ * rounds * (Picks(sweep) ? 2 : 1) + ragged / 2);
    CountStates(sweep, steps, batch, ragged);
  }

  void CountStates(const SweepLoad& sweep, double steps, double batch, double ragged) {
    const double levels = std::log2(std::min(s_.team, kWarpSize)) + (s_.team > kWarpSize ? 3 : 0);
    const auto between_threads = [&](const States& states, double times) {
      if (states.count == 0) return;
      launch_[kShuffles] += times * levels * states.words;
      launch_[kCombines] += times * levels * (states.combine + states.words);
      if (s_.team > kWarpSize) launch_[kBarriers] += times * (turns_ > 1 || times > 1 ? 2 : 1);
    };
    const double each =
        sweep.folds.step + sweep.column_folds.step + sweep.scans.step * (is_chained_ ? 3 : 2);
    launch_[kCombines] += steps * s_.lanes * each;
    if (sweep.folds.count > 0 && sweep.folds.combine > 2 * sweep.folds.count)
      launch_[kCombines] += steps * sweep.folds.combine;
    launch_[kMasks] += ragged * s_.lanes * (sweep.folds.words + sweep.scans.words);
    between_threads(sweep.folds, turns_);
    between_threads(sweep.scans, pass_.only_totals ? turns_ : steps * 1.3);
    if (s_.cluster > 1 && sweep.folds.count > 0) launch_[kClusterWaits] += turns_;
    launch_.registers += sweep.column_folds.words * batch * s_.lanes + sweep.folds.words +
                         2 * sweep.scans.words * s_.lanes;
  }

  const Workload& load_;
  const RowSweep& s_;
  const Pass& pass_;
  const int teams_;
  const double parts_;
  const bool is_chained_;
  const double group_rows_;  // That a block takes together.
  const double groups_;
  const double clusters_;
  const double visits_;  // Groups for each block.
  const double turns_;   // Rows for each team.
  Launch launch_;
  const int64_t l2_bytes_;
  double held_elements_ = 0;
  double streamed_words_ = 0;
  double reread_bytes_ = 0;
};

Counts CountColumns(const Gpu& gpu, const Workload& load, const KernelSchedule& schedule,
                    const Pass& pass) {
  const auto& s = std::get<ColumnSweep>(schedule.loops);
  const int ways = schedule.interleave;
  const double parts = pass.part == 0 ? 1 : std::ceil(pass.sweeps[0].length / ways / pass.part);
  const double rows = load.rows * ways;
  const double tile = std::min(1.0 * s.width * s.lanes, std::max(rows, 1.0));
  Launch launch(gpu, std::ceil(rows / tile) * parts, s.width * s.depth, load.footprint());
  double held_elements = 0;
  double streamed_words = 0;
  double reread_bytes = 0;
  for (const SweepLoad& sweep : pass.sweeps) {
    const double length = std::max<double>(pass.part == 0 ? sweep.length : pass.part, 1);
    const bool is_known = pass.part != 0 || sweep.length.extent.IsConstant();
    const bool is_held = s.unroll != 0 || (pass.part == 0 &&
                                           (is_known ? length <= s.depth * s.batch : s.holds != 0));
    const double batch = s.unroll != 0 ? length : s.batch;
    const double rounds = std::ceil(length / (s.depth * batch));
    const double steps = rounds * batch;
    const bool is_ragged = load.rows.extent.KnownFactor() * ways % s.lanes != 0;
    const double share = is_held ? sweep.fresh : 1;
    launch.Compute(sweep.across.ForEachLane(s.lanes), steps * s.lanes * share);
    launch.Compute(sweep.across.Once(s.lanes), steps * share);
    launch[kCode] +=
        batch * s.lanes * (sweep.cost() + 3.0 * static_cast<double>(sweep.streams.size()));
    double words = 0;
    for (Stream stream : sweep.streams) {
      if ((stream.is_store && pass.only_totals) || (stream.is_repeated && is_held)) continue;
      const double bytes = load.BytesOf(stream, sweep);
      if (ways > 1) Interleave(stream, load, ways);
      const Interleaving interleaved =
          s.unroll != 0 && std::abs(stream.column.stride) == 1
              ? Interleaving{length, s.lanes}
              : WithPeers(sweep, stream, [](const Stream& x) { return x.row.aligned; });
      const Vector vector = VectorOf(stream, stream.row, s.lanes, stream.row.aligned, interleaved);
      const int pitch = sweep.scans.count > 0 ? s.batch : 1;
      const Touch touch =
          TouchOf(stream.bytes, vector.bytes, [&](int thread) -> std::optional<int64_t> {
            const int64_t row = int64_t{thread % s.width} * s.lanes;
            if (static_cast<double>(row) >= rows) return std::nullopt;
            return stream.row.At(row) + stream.column.At(1 + int64_t{thread / s.width} * pitch);
          });
      const double times = stream.column.moves() ? std::min(steps, std::ceil(length / s.depth)) : 1;
      launch.Access(touch, times * vector.instructions, stream.is_store, /*is_shared=*/false);
      if (is_ragged || stream.row.unguarded < s.lanes) launch[kMasks] += times * s.lanes;
      if (!stream.is_store && stream.column.moves()) words += batch * WordsOf(vector);
      if (!stream.is_first) continue;
      if (stream.is_repeated && pass.part == 0) {
        reread_bytes += bytes;
        launch[kLoaded] += bytes;
      } else {
        launch.Move(bytes, PiecesOf(stream, tile, sweep.length / ways / parts, kSectorBytes), 1,
                    stream.is_store, stream.row.aligned * stream.bytes >= kSectorBytes);
        launch.Burst(stream, bytes,
                     PiecesOf(stream, tile, std::min(length, s.depth * batch), kSectorBytes));
      }
    }
    if ((is_held && pass.sweeps.size() > 1) || sweep.scans.count > 0)
      held_elements = std::max(held_elements, batch * s.lanes);
    // A scan's stores come between its loads, so those all go first.
    streamed_words = std::max(streamed_words, sweep.scans.count > 0 ? 1.6 * words : words);
    if (!is_held || &sweep == pass.sweeps.data()) launch.Wait(rounds * (Picks(sweep) ? 2 : 1));
    if (std::fmod(length, s.depth * batch) != 0 || !is_known)
      launch[kMasks] += steps * (1 + s.lanes * sweep.folds.words);
    const bool shares = s.depth > 1 && !pass.only_totals;
    launch[kCombines] += steps * s.lanes * (sweep.folds.step + sweep.scans.step * (shares ? 2 : 1));
    launch[kSerial] += 4 * steps * sweep.scans.count;
    if (sweep.folds.combine > 2 * sweep.folds.count)
      launch[kCombines] += rounds * s.lanes * sweep.folds.combine;
    // Each thread of a team reads the others' totals.
    const auto between_threads = [&](const States& states, double times, double members) {
      if (states.count == 0 || s.depth == 1) return;
      const double in_warp = std::log2(std::max(kWarpSize / s.width, 1));
      launch[kShuffles] += times * in_warp * states.words * s.lanes;
      launch[kBankTurns] += times * members * states.words * s.lanes;
      launch[kCombines] += times * (members + in_warp) * states.combine * s.lanes;
      launch[kBarriers] += times * 2;
      launch.shared_bytes += 4.0 * states.words * s.lanes * std::max(s.width * members, 1.0);
    };
    between_threads(sweep.folds, 1, s.depth * std::min(s.width, kWarpSize) / 32.0);
    between_threads(sweep.scans, shares ? rounds : 1, s.depth);
    launch.registers += 1.0 * s.lanes * (sweep.folds.words + 2 * sweep.scans.words);
  }
  if (launch.shared_bytes + 1024 > gpu.shared_bytes_per_block) launch[kLaunches] = HUGE_VAL;
  launch.registers += RegistersFor(pass.sweeps, streamed_words, held_elements, s.lanes);
  launch[kSetUp] += load.row_cost * s.lanes;
  launch[kReread] +=
      reread_bytes *
      Misses(2 * reread_bytes * launch.RunningBlocks() * tile / std::max(rows, 1.0), gpu.l2_bytes);
  return launch.Finish();
}

}  // namespace

Counts Count(const Gpu& gpu, const Workload& load, const KernelSchedule& schedule,
             const Pass& pass) {
  if (schedule.is_across_rows()) return CountColumns(gpu, load, schedule, pass);
  return RowCounter(gpu, load, schedule, pass).Run();
}

int AlignedLanes(const PermutationLoad& permutation, const TileLayout& layout, bool is_read,
                 int most) {
  const TileLayout::Phase& phase = is_read ? layout.read : layout.write;
  int64_t lanes =
      std::gcd(std::gcd<int64_t>(most, phase.run), is_read ? permutation.read_start : 0);
  const Shape dense = DenseStrides(permutation.shape);
  for (int axis = 0; axis < std::ssize(dense); ++axis) {
    if (std::ranges::count(phase.run_axes, axis) > 0) continue;
    lanes = std::gcd(lanes,
                     (is_read ? permutation.read_strides[axis].extent : dense[axis]).KnownFactor());
  }
  return static_cast<int>(lanes);
}

Counts Count(const Gpu& gpu, const Workload& load, const PermutationLoad& permutation,
             const KernelSchedule& schedule) {
  const auto& s = std::get<Tiles>(schedule.loops);
  const TileLayout layout(permutation.shape, permutation.read_order, s);
  const SweepLoad& sweep = load.sweeps[0];
  double blocks = 1;
  std::vector<double> dense(layout.box.size(), 1);
  for (size_t axis = layout.box.size(); axis-- > 0;) {
    blocks *= std::ceil(permutation.extents[axis] / static_cast<double>(layout.box[axis]));
    if (axis > 0) dense[axis - 1] = dense[axis] * permutation.extents[axis];
  }
  Launch launch(gpu, blocks, s.block, load.footprint());
  const double filled = load.rows * sweep.length /
                        (blocks * static_cast<double>(layout.read.run * layout.read.lines));
  for (const bool is_read : {true, false}) {
    const TileLayout::Phase& phase = is_read ? layout.read : layout.write;
    const auto visits = static_cast<double>(CeilDiv(phase.lines, phase.height) *
                                            CeilDiv(phase.run / phase.lanes, phase.width));
    const double requests =
        std::max(static_cast<double>(phase.run * phase.lines) / phase.lanes / s.block,
                 visits * phase.width * phase.height / s.block * 0.9);
    const auto touch = [&](int bytes, int lanes, const auto& stride_of) {
      return TouchOf(bytes, bytes * lanes, [&](int thread) -> std::optional<int64_t> {
        double offset = 0;
        const auto add = [&](int64_t position, const std::vector<int>& axes) {
          for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
            offset += static_cast<double>(position % layout.box[*axis]) * stride_of(*axis);
            position /= layout.box[*axis];
          }
        };
        add(int64_t{thread % phase.width} * phase.lanes, phase.run_axes);
        add(1 + thread / phase.width, phase.line_axes);
        return static_cast<int64_t>(std::fmod(offset, 0x1p40));
      });
    };
    const int aligned = AlignedLanes(permutation, layout, is_read, phase.lanes);
    const auto digits = [](const std::vector<int>& axes) {
      return std::max<double>(std::ssize(axes) - 1, 0);
    };
    const double runs = phase.run / phase.lanes > phase.width ? visits : 1;
    launch[kDivisions] +=
        4 * (digits(phase.run_axes) * phase.lanes * runs + digits(phase.line_axes) * visits +
             static_cast<double>(layout.box.size()));
    if (filled < 1) launch[kMasks] += visits * 2;
    for (const Stream& stream : sweep.streams) {
      const bool crosses =
          !stream.is_store && std::ranges::count(permutation.crossing, stream.buffer) > 0;
      if (crosses) {
        const auto in_tile = [&](int axis) { return static_cast<double>(layout.strides[axis]); };
        launch.Access(touch(stream.bytes, 1, in_tile), requests * phase.lanes, is_read,
                      /*is_shared=*/true);
        if (is_read)
          launch.shared_bytes += static_cast<double>(layout.padded_elements * stream.bytes);
      }
      if (crosses != is_read) continue;
      const auto in_tensor = [&](int axis) {
        return is_read ? permutation.read_strides[axis].value : dense[axis];
      };
      launch.Access(touch(stream.bytes, aligned, in_tensor),
                    requests * filled * phase.lanes / aligned, stream.is_store,
                    /*is_shared=*/false);
      if (!stream.is_store)
        launch.registers +=
            visits * std::max(phase.lanes * stream.bytes / 4, phase.lanes / aligned);
      const Pieces pieces{static_cast<double>(phase.lines),
                          static_cast<double>(phase.run * stream.bytes) * filled};
      if (stream.is_first)
        launch.Move(load.BytesOf(stream, sweep), pieces, 1, stream.is_store,
                    AlignedLanes(permutation, layout, is_read, kSectorBytes) * stream.bytes >=
                        kSectorBytes);
    }
    if (is_read) continue;
    Instructions each = sweep.along.ForEachLane(ir::kMostLanes);
    each.divisions = 0;
    launch.Compute(each, visits * phase.lanes);
    launch[kCode] += visits * phase.lanes * load.cost();
  }
  launch.Wait(1);
  launch[kBarriers] += 1;
  return launch.Finish();
}

Counts Count(const Gpu& gpu, const Chore& chore) {
  constexpr int kThreads = 256;
  constexpr double kBatch = 8;
  // Each line gets as many threads as there are to spare, up to a block.
  const double spare = 1024.0 * gpu.multiprocessors / std::max(chore.lines, 1.0);
  const double team = std::clamp(std::min(spare, chore.length / kBatch), 1.0, 1.0 * kThreads);
  Launch launch(gpu, std::ceil(chore.lines * team / kThreads / (chore.length > 1 ? 1 : kBatch)),
                kThreads, chore.footprint);
  launch[kRead] = chore.bytes * Misses(chore.footprint, gpu.l2_bytes);
  launch[kLoaded] = chore.bytes;
  launch.Wait(std::ceil(chore.length / team / kBatch));
  return launch.Finish();
}

double PartialRows(const Gpu& gpu, const Workload& load, const KernelSchedule& schedule) {
  const auto& s = std::get<RowSweep>(schedule.loops);
  const double clusters =
      std::min(std::ceil(load.rows * s.team / s.block), 1.0 * ResidentClusters(gpu, s));
  return clusters * s.block / std::max(s.team, kWarpSize);
}

}  // namespace kiln
