#include "kiln/codegen/product/cuda/tiling.h"

#include <algorithm>
#include <array>
#include <vector>

#include "kiln/codegen/product/cuda/copy_engine.h"
#include "kiln/codegen/product/cuda/results.h"

namespace kiln::cuda {
namespace {

// The model counts the clocks of one multiprocessor.
constexpr double kMemoryBytesPerClock = 13;
constexpr double kShareLostToMemory = 0.8;  // Of the time that a faster tiling would save.
constexpr double kCacheBytesPerClock = 52;
constexpr double kSharedBytesPerClock = 128;
constexpr double kResultsPerClock = 10;
constexpr double kShareNotHidden = 0.05;
constexpr double kClocksPerStep = 30;
constexpr double kClocksPerTile = 500;
constexpr double kClocksOfLatency = 900;
constexpr double kClocksPerLaunch = 4000;
constexpr double kPartialsPerClock = 200;  // Over the whole chip.

// Rows and columns of a block, then of a warp.
constexpr auto kWarpTilings = std::to_array<std::array<int, 4>>({{128, 256, 64, 64},
                                                                 {128, 128, 64, 32},
                                                                 {128, 64, 32, 32},
                                                                 {64, 128, 32, 32},
                                                                 {64, 64, 32, 32},
                                                                 {32, 128, 32, 16},
                                                                 {32, 64, 16, 32},
                                                                 {64, 32, 16, 32},
                                                                 {32, 32, 16, 16},
                                                                 {16, 128, 16, 16},
                                                                 {16, 64, 16, 16},
                                                                 {64, 16, 16, 16}});

class Chooser {
 public:
  Chooser(const Gpu& limits, const TilingRequest& request)
      : limits_(limits),
        request_(request),
        depth_(kPanelBytes / SizeOf(request.left.dtype)),
        steps_(CeilDiv(request.depth, depth_)) {}

  Tiling Choose() const {
    std::vector<Tiling> tilings;
    for (Tiling tiling : Shapes()) {
      const int64_t idle = limits_.multiprocessors * Resident(tiling) / Tiles(tiling);
      for (const int64_t parts : {int64_t{1}, idle / 2, idle}) {
        tiling.parts = std::clamp<int64_t>(parts, 1, std::max<int64_t>(steps_ / 4, 1));
        if (Complete(tiling)) tilings.push_back(tiling);
      }
    }
    return std::ranges::min(tilings, {}, [&](const Tiling& tiling) { return Clocks(tiling); });
  }

 private:
  bool is_grouped() const { return request_.unit == Unit::kWarpGroup; }
  bool computes_for_tensor_cores() const {
    return request_.is_computed && request_.left.is_narrow();
  }

  std::vector<Tiling> Shapes() const {
    std::vector<Tiling> shapes;
    if (!is_grouped()) {
      for (const auto& [rows, columns, warp_rows, warp_columns] : kWarpTilings) {
        shapes.push_back({request_.unit, rows, columns, warp_rows, warp_columns});
      }
      return shapes;
    }
    for (const int rows : {128, 64}) {
      for (const int columns : {256, 192, 128, 96, 64, 32, 16, 8}) {
        if (request_.right.is_transposed && columns % 64 != 0) continue;
        // A short sum is all stores, which come more evenly from one warp group than from two.
        if (steps_ <= 2 && rows > 64 && request_.columns >= 256) continue;
        shapes.push_back({request_.unit, rows, columns, kStripRows, columns});
      }
    }
    return shapes;
  }

  int64_t Tiles(const Tiling& tiling) const {
    return request_.batch * CeilDiv(request_.rows, tiling.rows) *
           CeilDiv(request_.columns, tiling.columns);
  }

  // How many blocks a multiprocessor wants, to hide their waits.
  int Resident(const Tiling& tiling) const {
    if (is_grouped()) return 1;
    const int sums = tiling.rows * tiling.columns;
    if (computes_for_tensor_cores()) return sums > 64 * 128 ? 2 : 3;
    return sums > 64 * 64 ? 1 : 2;
  }

  // Rounding errors of like terms add up, and tensor cores always round toward zero.
  int StepsPerSubtotal(int64_t steps) const {
    constexpr int kLongestRoundedSum = 1 << 15;
    if (!IsFloat(request_.left.dtype)) return 0;
    if (request_.is_rounded && steps * depth_ <= kLongestRoundedSum) return 0;
    const int most = (request_.left.is_narrow() ? 1024 : 128) / depth_;
    return steps > most ? most : 0;
  }

  // Fills in the rest, and gives whether it fits the registers and shared memory.
  bool Complete(Tiling& tiling) const {
    const int64_t steps = CeilDiv(steps_, tiling.parts);
    tiling.steps_per_subtotal = StepsPerSubtotal(steps);
    const int sum_registers = tiling.warp_rows * tiling.warp_columns / 32 *
                              SizeOf(SumType(request_.left)) / 4 *
                              (tiling.steps_per_subtotal > 0 ? 2 : 1);
    const bool needs_room = request_.is_computed || request_.unit == Unit::kScalar;
    // Several small blocks hide each other's barriers, where a large one would have no company.
    const bool wants_company =
        request_.left.dtype == kF64 || (computes_for_tensor_cores() && request_.rows <= 64);
    if (wants_company && tiling.warps() > 4) return false;
    if (sum_registers > 128 || (needs_room && tiling.warp_columns > 32)) return false;

    const int stage_bytes = request_.left.Shape(tiling.rows, depth_).bytes() +
                            request_.right.Shape(tiling.columns, depth_).bytes();
    if (!is_grouped()) {
      const int wanted = request_.is_computed || request_.unit == Unit::kScalar ? 3 : 4;
      tiling.stages = std::min(limits_.shared_bytes_per_block / stage_bytes, wanted);
      tiling.stages = std::min<int64_t>(tiling.stages, steps + 1);
      return tiling.stages >= (tiling.columns > 128 ? 3 : 2);
    }
    const int room = limits_.shared_bytes_per_block - tiling.warps() * ResultWriter::kWarpBytes;
    tiling.stages = std::min(room / (stage_bytes + Ring::kBarrierBytes), 12);
    const int64_t row_tiles = CeilDiv(request_.rows, tiling.rows);
    const bool is_busy = tiling.rows == 128 && tiling.columns >= 128 && steps >= 8 &&
                         Tiles(tiling) * tiling.parts > limits_.multiprocessors / 2;
    tiling.cluster = is_busy && (row_tiles % 2 == 0 || row_tiles > 64) ? 2 : 1;
    return true;
  }

  // How many sums advance by a step in each clock.
  double SumsPerClock() const {
    if (is_grouped()) return 32;
    if (request_.unit == Unit::kScalar) return 4;
    return request_.left.is_narrow() ? 16 : 8;
  }

  // The time to read each operand once. Only the copy engine keeps enough in flight to reach
  // that from few blocks.
  double ClocksOfMemory() const {
    if (!is_grouped()) return 0;
    const auto lines =
        static_cast<double>(request_.batch) * static_cast<double>(request_.rows + request_.columns);
    return lines * static_cast<double>(steps_) * kPanelBytes /
           (kMemoryBytesPerClock * limits_.multiprocessors);
  }

  double Clocks(const Tiling& tiling) const {
    const double rows = std::min<int64_t>(tiling.rows, request_.rows);
    const double columns = std::min<int64_t>(tiling.columns, request_.columns);
    const bool is_scalar = request_.unit == Unit::kScalar;
    const double multiplying = tiling.rows * tiling.columns / SumsPerClock();
    const double shared_rows = is_grouped()
                                   ? tiling.rows / 64 * (64 + tiling.columns)
                                   : tiling.warps() * (tiling.warp_rows + tiling.warp_columns);
    const double sharing = shared_rows * (is_scalar ? 3 : 1) * kPanelBytes / kSharedBytesPerClock;
    const double loading = (rows + columns) * kPanelBytes / kCacheBytesPerClock;
    const int64_t waves = CeilDiv(Tiles(tiling) * tiling.parts, limits_.multiprocessors);
    const double latency =
        request_.is_computed ? 2 * kClocksOfLatency : kClocksOfLatency / (tiling.stages - 1);
    const double together = std::min<int64_t>(waves, Resident(tiling));
    const double step = std::max({multiplying, sharing, loading, latency / together}) +
                        (multiplying + sharing + loading) * kShareNotHidden + kClocksPerStep;
    const double tile = step * static_cast<double>(CeilDiv(steps_, tiling.parts)) +
                        rows * columns / kResultsPerClock + kClocksPerTile;
    const double partials = static_cast<double>(Tiles(tiling)) * tiling.parts * rows * columns;
    const double busy = static_cast<double>(waves) * tile;
    return busy + std::max(ClocksOfMemory() - busy, 0.0) * kShareLostToMemory +
           (tiling.parts > 1 ? kClocksPerLaunch + partials / kPartialsPerClock : 0);
  }

  const Gpu& limits_;
  const TilingRequest& request_;
  int depth_;
  int64_t steps_;
};

}  // namespace

Tiling ChooseTiling(const Gpu& limits, const TilingRequest& request) {
  return Chooser(limits, request).Choose();
}

}  // namespace kiln::cuda
