// The rules that size attention's kernel.

#include <algorithm>
#include <array>
#include <optional>
#include <tuple>

#include "kiln/codegen/product/cuda/attention_kernel.h"
#include "kiln/codegen/product/cuda/repack.h"
#include "kiln/codegen/product/cuda/results.h"

namespace kiln::cuda {
namespace {

// Registers for the weighted sums, of a thread's 255.
constexpr int kMostSumRegisters = 128;

AttentionTiling WithFactors(Terms& terms, const Target& target, const Attention& attention,
                            bool splits_weights) {
  AttentionTiling tiling;
  std::tie(tiling.queries, tiling.keys) = FactorsOf(terms, target, attention.scores);
  DType weights = attention.weight_type;
  const bool is_softmax = terms[attention.weight].kind == TermKind::kResult;  // So never negative.
  if (splits_weights && is_softmax && weights == kF32 && HasTensorCores(target) &&
      FitsIn(terms, attention.values, kBF16)) {
    weights = kBF16;
    tiling.weight_pieces = 3;
  }
  const bool is_narrow =
      HasTensorCores(target) && SizeOf(weights) == 2 && FitsIn(terms, attention.values, weights);
  tiling.values = MakeFactor(terms, attention.values, is_narrow ? weights : attention.scores.dtype,
                             {kWidthSlot, attention.width}, {kNSlot, attention.scores.n});
  return tiling;
}

// The largest tiles that fit, if any do.
std::optional<AttentionTiling> WithTiles(AttentionTiling tiling, const Gpu& limits) {
  const bool has_engine = tiling.has_engine;
  const int depth = RoundUp(Typical(tiling.keys.depth.extent), 16);
  const int width = RoundUp(Typical(tiling.values.outer.extent), has_engine ? 64 : 16);
  const int sum_registers = width / 2 * SizeOf(SumType(tiling.values)) / 4;
  if (sum_registers > kMostSumRegisters) return std::nullopt;
  const bool is_narrow = tiling.keys.is_narrow() && tiling.values.is_narrow();
  int most_keys = has_engine && width <= 128 ? 128 : is_narrow ? 64 : 32;
  if (tiling.weight_pieces > 1) most_keys /= 2;
  const int most_queries = Typical(tiling.queries.outer.extent) > 64 ? 128 : 64;
  for (int keys = most_keys; keys >= (has_engine ? 64 : 16); keys /= 2) {
    for (int queries = most_queries; queries >= (has_engine ? 64 : 32); queries /= 2) {
      tiling.query_tile = tiling.queries.Shape(queries, depth);
      tiling.key_tile = tiling.keys.Shape(keys, depth);
      tiling.value_tile = tiling.values.Shape(width, keys);
      for (const auto& [query_stages, stages] : {std::pair(2, 4), {2, 3}, {2, 2}, {1, 2}}) {
        tiling.query_stages = query_stages;
        tiling.stages = stages;
        const bool is_allowed = has_engine || query_stages == 1;
        if (is_allowed && tiling.SharedSize() <= limits.shared_bytes_per_block) return tiling;
      }
    }
  }
  return std::nullopt;
}

// A few queries, as in decoding, leave most of the chip idle unless blocks share their keys.
Extent PartsOf(PlanBuilder& plan, const Product& scores, const AttentionTiling& tiling) {
  if (!scores.m.IsConstant()) return 1;
  const Extent tasks = scores.batch * CeilDiv(scores.m.constant(), tiling.query_tile.outer);
  if (!tasks.IsConstant() && scores.m.constant() > tiling.query_tile.outer) return 1;
  const Extent idle = plan.FloorDiv(plan.target().gpu().multiprocessors, plan.Max(tasks, 1));
  const Extent most = plan.FloorDiv(scores.n, std::max(tiling.key_tile.outer, 128));
  const auto is_few = [](const Extent& count) {
    return count.IsConstant() && count.constant() < 2;
  };
  return is_few(idle) || is_few(most) ? 1 : plan.Max(plan.Min(idle, most), 1);
}

}  // namespace
}  // namespace kiln::cuda

namespace kiln {

bool CudaTakes(Terms& terms, PlanBuilder& plan, const Attention& attention) {
  const Product& scores = attention.scores;
  return cuda::IsHead(scores.k) && cuda::IsHead(attention.width) &&
         std::max(cuda::Typical(scores.m), cuda::Typical(scores.n)) <= cuda::kLongestAxis &&
         cuda::WithTiles(
             cuda::WithFactors(terms, plan.target(), attention, /*splits_weights=*/false),
             plan.target().gpu());
}

void ScheduleOnCuda(Launcher& launcher, const Attention& attention) {
  PlanBuilder& plan = launcher.plan;
  const Product& scores = attention.scores;
  for (const Extent& extent : {scores.m, scores.n}) {
    plan.Require(cuda::kLongestAxis - extent, "an axis of attention is longer than 2^30");
  }
  cuda::AttentionTiling factors = cuda::WithFactors(launcher.terms, plan.target(), attention,
                                                    cuda::IsRounded(plan, attention.epilogue));
  const bool has_many_queries = cuda::Typical(scores.m) >= cuda::kManyUses;
  const std::array<cuda::Use, 3> uses{
      {{&factors.queries, cuda::Typical(scores.n) >= cuda::kManyUses},
       {&factors.keys, has_many_queries},
       {&factors.values, has_many_queries}}};
  factors.has_engine = PrepareFactors(launcher, uses, scores.batch, 1);
  std::optional<cuda::AttentionTiling> tiling = cuda::WithTiles(factors, plan.target().gpu());
  if (!tiling) {
    factors.has_engine = false;
    tiling = cuda::WithTiles(factors, plan.target().gpu());
  }
  tiling.value().parts = cuda::PartsOf(plan, scores, *tiling);
  LaunchAttention(launcher, attention, tiling.value());
}

}  // namespace kiln
