#include "kiln/codegen/product/cuda/tiling.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

namespace kiln::cuda {
namespace {

// The model counts the clocks of one multiprocessor.
constexpr double kMemoryBytesPerClock = 13;
constexpr double kShareLostToMemory = 0.8;  // Of the time that a faster tiling would save.
constexpr double kCacheBytesPerClock = 52;
constexpr double kSharedBytesPerClock = 128;
constexpr double kResultsPerClock = 10;
constexpr double kShareNotHidden = 0.05;
constexpr double kShareOfCopiesNotHidden = 0.12;  // Beside wgmma.
constexpr double kCostOfSplitLines = 1.3;
constexpr double kMovesPerClock = 9;  // Of a FragmentWriter's elements, to or from memory.
constexpr double kCostPerClock = 100;
constexpr double kShareOfTurnsNotHidden = 0.26;
constexpr double kClocksPerStep = 30;
constexpr double kClocksPerTile = 500;
constexpr double kClocksOfLatency = 900;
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

// For wgmma: a task's rows, a warp's strips, and whether the warp groups take turns.
constexpr auto kGroupTilings = std::to_array<std::array<int, 3>>(
    {{128, 1, 0}, {64, 1, 0}, {128, 2, 1}, {192, 1, 0}, {256, 2, 0}});

class Chooser {
 public:
  Chooser(Terms& terms, PlanBuilder& plan, const Multiplication& product, Unit unit,
          const Sizes& sizes)
      : limits_(plan.target().gpu()),
        product_(product),
        unit_(unit),
        sizes_(sizes),
        depth_(kPanelBytes / SizeOf(product.left.dtype)),
        steps_(CeilDiv(sizes.depth, depth_)),
        sides_(product.partner ? 2 : 1),
        is_computed_(!ChunkOffset(terms, plan, product.left) ||
                     !ChunkOffset(terms, plan, product.right)),
        is_rounded_(product.left.is_narrow() && IsRounded(plan, product.result.epilogue)),
        gathers_(!AsStrided(terms, product.left) || !AsStrided(terms, product.right)),
        has_known_tiles_(
            (product.result.batch * product.result.rows.extent * product.result.columns.extent)
                .IsConstant() &&
            !product.IsGrouped(kMSlot)),
        matrices_(EpilogueMatrices::Of(terms, plan, product.result)) {}

  std::optional<Tiling> Choose() const {
    std::vector<Tiling> tilings;
    for (Tiling tiling : Shapes()) {
      const int64_t idle = limits_.multiprocessors * Resident(tiling) / Tiles(tiling);
      const int64_t most = product_.groups || product_.partner || product_.scale
                               ? 1
                               : std::max<int64_t>(steps_ / 4, 1);
      for (const int64_t parts : {int64_t{1}, idle / 2, idle}) {
        tiling.parts = std::clamp<int64_t>(parts, 1, most);
        if (!Complete(tiling)) continue;
        tiling.clocks = Clocks(tiling);
        tilings.push_back(tiling);
      }
    }
    if (tilings.empty()) return std::nullopt;
    return std::ranges::min(tilings, {}, &Tiling::clocks);
  }

 private:
  bool is_wgmma() const { return unit_ == Unit::kWarpGroup; }
  bool computes_for_tensor_cores() const { return is_computed_ && product_.left.is_narrow(); }

  std::vector<Tiling> Shapes() const {
    std::vector<Tiling> shapes;
    if (!is_wgmma()) {
      for (const auto& [rows, columns, warp_rows, warp_columns] : kWarpTilings) {
        shapes.push_back({unit_, rows, columns, warp_rows, warp_columns});
      }
      return shapes;
    }
    for (const auto& [rows, strips, takes_turns] : kGroupTilings) {
      for (const int sums : {256, 240, 224, 208, 192, 176, 160, 144, 128, 96, 64, 32, 16, 8}) {
        if ((strips > 1 || rows > 128) && sums < 128) continue;
        // A short sum is all stores, which come more evenly from one warp group than from two.
        if (!matrices_ && steps_ <= 2 && rows > 64 && sizes_.columns >= 256) continue;
        shapes.push_back({unit_, rows, sums / sides_, strips * kStripRows, sums, takes_turns != 0});
      }
    }
    return shapes;
  }

  int64_t RowTiles(const Tiling& tiling) const { return CeilDiv(sizes_.rows, tiling.rows); }
  // A group leaves half a tile empty, on average.
  int64_t Tiles(const Tiling& tiling) const {
    const int64_t down =
        product_.IsGrouped(kMSlot)
            ? std::max(sizes_.batch * sizes_.rows / tiling.rows + sizes_.batch / 2, sizes_.batch)
            : sizes_.batch * RowTiles(tiling);
    return down * CeilDiv(sizes_.columns, tiling.columns);
  }

  // How many blocks a multiprocessor wants, to hide their waits.
  int Resident(const Tiling& tiling) const {
    if (is_wgmma()) return 1;
    const int sums = tiling.rows * tiling.columns;
    if (computes_for_tensor_cores()) return sums > 64 * 128 ? 2 : 3;
    return sums > 64 * 64 ? 1 : 2;
  }

  // Rounding errors of like terms add up, and tensor cores always round toward zero.
  void ChooseSubtotals(Tiling& tiling) const {
    constexpr int kLongestRoundedSum = 1 << 15;
    const Factor& left = product_.left;
    // fp8 instructions keep far fewer bits of a sum than f32 has.
    if (product_.scale || IsFp8(left.dtype)) {
      tiling.steps_per_subtotal = kScaledTerms / depth_;
      return;
    }
    // One group may have all the terms.
    const int64_t steps = product_.groups ? CeilDiv(Typical(left.depth.extent), depth_)
                                          : CeilDiv(steps_, tiling.parts);
    const int most = (is_rounded_ ? kLongestRoundedSum : left.is_narrow() ? 1024 : 128) / depth_;
    tiling.steps_per_subtotal = IsFloat(left.dtype) && steps > most ? most : 0;
    tiling.stores_subtotals = tiling.steps_per_subtotal > 0 && is_rounded_ && is_wgmma();
  }

  // Fills in the rest, and gives whether it fits the registers and shared memory.
  bool Complete(Tiling& tiling) const {
    ChooseSubtotals(tiling);
    const bool has_two_sets = tiling.steps_per_subtotal > 0 && !tiling.stores_subtotals;
    const int sum_registers = tiling.warp_rows * tiling.warp_columns / 32 *
                              SizeOf(SumType(product_.left)) / 4 * (has_two_sets ? 2 : 1);
    const int stage_bytes = product_.left.Shape(tiling.rows, depth_).bytes() +
                            product_.right.Shape(tiling.columns, depth_).bytes() * sides_;
    if (is_wgmma()) return CompletePipeline(tiling, sum_registers, stage_bytes);

    const bool needs_room = is_computed_ || unit_ == Unit::kScalar;
    // Several small blocks hide each other's barriers, where a large one would have no company.
    const bool wants_company =
        product_.left.dtype == kF64 || (computes_for_tensor_cores() && sizes_.rows <= 64);
    if (product_.partner || (wants_company && tiling.warps() > 4)) return false;
    if (sum_registers > 128 || (needs_room && tiling.warp_columns > 32)) return false;
    tiling.stages = std::min(limits_.shared_bytes_per_block / stage_bytes, needs_room ? 3 : 4);
    tiling.stages = std::min<int64_t>(tiling.stages, CeilDiv(steps_, tiling.parts) + 1);
    return tiling.stages >= (tiling.columns > 128 ? 3 : 2);
  }

  bool CompletePipeline(Tiling& tiling, int sum_registers, int stage_bytes) const {
    const bool keeps_fragments = matrices_ && tiling.parts == 1 && tiling.columns % 16 == 0;
    const bool has_whole_panels = tiling.columns % 64 == 0;
    if (!keeps_fragments && (product_.partner || tiling.warp_rows > kStripRows ||
                             (tiling.columns > 128 && !has_whole_panels))) {
      return false;
    }
    if (product_.right.is_transposed && !has_whole_panels &&
        (product_.partner || tiling.columns < 128))
      return false;
    // A tile within one block of scales needs only one for each row.
    if (product_.scale && kScaledTerms % tiling.columns != 0) return false;
    // The epilogue, and threads that gather, need registers too.
    const bool is_plain =
        keeps_fragments && matrices_->cost < 8 && !gathers_ && tiling.steps_per_subtotal == 0;
    const int most = tiling.warps() > 2 * kGroupWarps ? 96
                     : is_plain                       ? 208
                     : keeps_fragments                ? 192
                                                      : 128;
    // Each step's own sums are waited for, so only another warp group can fill the gap.
    if (sum_registers > most || (tiling.takes_turns && tiling.steps_per_subtotal == 1))
      return false;

    // Four stages matter more than a second slab to store from.
    const int stage = stage_bytes + Ring::kBarrierBytes;
    const auto room = [&] {
      return limits_.shared_bytes_per_block - TaskQueue::kSharedBytes -
             tiling.warps() * tiling.staging_bytes();
    };
    tiling.slabs = keeps_fragments ? std::ssize(matrices_->loads) + 2 : 0;
    if (keeps_fragments && room() < 4 * stage) --tiling.slabs;
    tiling.stages = std::min(room() / stage, 12);
    if (keeps_fragments)
      tiling.slabs +=
          (room() - tiling.stages * stage) / (tiling.warps() * FragmentWriter::kSlabBytes);

    // A cluster costs a little, and pays only where the cache cannot keep up.
    const bool is_busy = tiling.rows == 128 && tiling.warp_columns >= 128 &&
                         CeilDiv(steps_, tiling.parts) >= 8 &&
                         Tiles(tiling) * tiling.parts > limits_.multiprocessors / 2;
    const bool can_share = !gathers_ && !product_.IsGrouped(kMSlot) &&
                           (RowTiles(tiling) % 2 == 0 || RowTiles(tiling) > 64);
    const bool is_starved =
        ClocksOfLoading(tiling, /*is_shared=*/false) > 1.1 * ClocksOfMultiplying(tiling);
    tiling.cluster = is_busy && can_share && is_starved ? 2 : 1;
    return tiling.stages >= 3;
  }

  // How many sums advance by a step in each clock.
  double SumsPerClock() const {
    if (is_wgmma()) return 32;
    if (unit_ == Unit::kScalar) return 4;
    return product_.left.is_narrow() ? 16 : 8;
  }

  // The time to read each operand once. Only the copy engine keeps enough in flight to reach
  // that from few blocks.
  double ClocksOfMemory() const {
    if (!is_wgmma()) return 0;
    const auto lines =
        static_cast<double>(sizes_.batch) * static_cast<double>(sizes_.rows + sizes_.columns);
    return lines * static_cast<double>(steps_) * kPanelBytes /
           (kMemoryBytesPerClock * limits_.multiprocessors);
  }

  // Where the count of tiles is a guess, so is how full the last wave is.
  double Waves(const Tiling& tiling) const {
    const double waves =
        static_cast<double>(Tiles(tiling)) * tiling.parts / limits_.multiprocessors;
    return has_known_tiles_ || !is_wgmma() || waves <= 1 ? std::ceil(waves) : waves + 0.5;
  }

  double ClocksOfMultiplying(const Tiling& tiling) const {
    return tiling.rows * tiling.columns * sides_ / SumsPerClock();
  }

  // The engine copies whole panels, whose rows straddle cache lines unless all tiles are whole
  // panels wide.
  double ClocksOfLoading(const Tiling& tiling, bool is_shared) const {
    const int copied =
        is_wgmma() && product_.right.is_transposed ? RoundUp(tiling.columns, 64) : tiling.columns;
    const double rows = std::min<int64_t>(tiling.rows, sizes_.rows);
    const double columns = std::min<int64_t>(copied, sizes_.columns) * sides_;
    const bool is_split = copied != tiling.columns && !is_shared;
    return (rows + columns * (is_split ? kCostOfSplitLines : 1)) * kPanelBytes /
           kCacheBytesPerClock;
  }

  double ClocksOfStep(const Tiling& tiling) const {
    const double multiplying = ClocksOfMultiplying(tiling);
    const double shared_rows = is_wgmma()
                                   ? tiling.rows / 64 * (64 + tiling.warp_columns)
                                   : tiling.warps() * (tiling.warp_rows + tiling.warp_columns);
    const double sharing =
        shared_rows * (unit_ == Unit::kScalar ? 3 : 1) * kPanelBytes / kSharedBytesPerClock;
    const double loading = ClocksOfLoading(tiling, tiling.cluster > 1);
    const double latency =
        is_computed_ ? 2 * kClocksOfLatency : kClocksOfLatency / (tiling.stages - 1);
    const double together = std::min<double>(Waves(tiling), Resident(tiling));
    return std::max({multiplying, sharing, loading, latency / together}) +
           (multiplying + sharing) * kShareNotHidden +
           loading * (is_wgmma() ? kShareOfCopiesNotHidden : kShareNotHidden) + kClocksPerStep;
  }

  double ClocksOfEpilogue(const Tiling& tiling, double results) const {
    // Values that are to be summed would be stored, and loaded by another kernel.
    const double trips = matrices_ ? 2.0 * static_cast<double>(matrices_->folds.size()) : 0;
    if (tiling.slabs == 0) return results * (1 + trips) / kResultsPerClock + kClocksPerTile;
    const auto moved = static_cast<double>(matrices_->stores.size() + 2 * matrices_->loads.size());
    return results * (moved / kMovesPerClock + matrices_->cost / kCostPerClock);
  }

  double Clocks(const Tiling& tiling) const {
    const double results = std::min<int64_t>(tiling.rows, sizes_.rows) *
                           std::min<int64_t>(tiling.columns, sizes_.columns);
    const double sum = ClocksOfStep(tiling) * static_cast<double>(CeilDiv(steps_, tiling.parts));
    const double epilogue = ClocksOfEpilogue(tiling, results);
    // In turns, only the last epilogue runs alone.
    const double busy =
        tiling.takes_turns
            ? Waves(tiling) * std::max(sum + epilogue * kShareOfTurnsNotHidden, epilogue) + epilogue
            : Waves(tiling) * (sum + epilogue);
    const double partials = static_cast<double>(Tiles(tiling)) * tiling.parts * results;
    return busy + std::max(ClocksOfMemory() - busy, 0.0) * kShareLostToMemory +
           (tiling.parts > 1 ? kClocksPerLaunch + partials / kPartialsPerClock : 0);
  }

  const Gpu& limits_;
  const Multiplication& product_;
  Unit unit_;
  Sizes sizes_;
  int depth_;
  int64_t steps_;
  int sides_;         // 2 with a partner.
  bool is_computed_;  // Some factor passes through registers.
  bool is_rounded_;
  bool gathers_;
  bool has_known_tiles_;
  std::optional<EpilogueMatrices> matrices_;
};

}  // namespace

std::optional<Tiling> ChooseTiling(Terms& terms, PlanBuilder& plan, const Multiplication& product,
                                   Unit unit, const Sizes& sizes) {
  return Chooser(terms, plan, product, unit, sizes).Choose();
}

}  // namespace kiln::cuda
