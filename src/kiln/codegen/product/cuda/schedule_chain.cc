// The rules that size the kernel of chained products.

#include <algorithm>
#include <optional>

#include "kiln/codegen/product/cuda/chain_kernel.h"
#include "kiln/codegen/product/cuda/repack.h"

namespace kiln::cuda {
namespace {

// Of a thread's, for sums, products and weights. The rest hold addresses.
constexpr int kMostRegisters = 208;
constexpr int kMostSumRegisters = 128;

// Whether one tile serves as both, since they are the same rows of one matrix.
bool AreSame(Terms& terms, const Factor& keys, const Factor& values) {
  if (keys.is_transposed || !values.is_transposed || keys.depth.extent != values.outer.extent ||
      !IsPlainLoad(terms, values.value)) {
    return false;
  }
  const Index depth = terms.Axis(kKSlot, keys.depth.extent);
  return Rewriter(terms, {.axes = {{kWidthSlot, depth}}})(values.value) == keys.value;
}

ChainTiling WithFactors(Terms& terms, const Target& target, const Chain& chain) {
  ChainTiling tiling;
  const Product& shape = chain.firsts[0];
  const auto view_of = [&](const Factor& factor, size_t stream) {
    if (stream == tiling.streams.size()) tiling.streams.push_back({factor});
    return ChainTiling::View{stream, factor.Shape(0, 0)};
  };
  // The values come first, since their tiles are 0 past the end of n.
  for (const Chain::Second& second : chain.seconds) {
    const DType weights = terms[Narrowest(terms, second.weight)].dtype;
    const bool is_narrow =
        HasTensorCores(target) && SizeOf(weights) == 2 && FitsIn(terms, second.values, weights);
    tiling.values.push_back(
        view_of(MakeFactor(terms, second.values, is_narrow ? weights : shape.dtype,
                           {kWidthSlot, chain.width}, {kNSlot, shape.n}),
                tiling.streams.size()));
  }
  for (const Product& first : chain.firsts) {
    const auto [kept, keys] = FactorsOf(terms, target, first);
    tiling.kept.push_back({kept});
    const auto same = std::ranges::find_if(tiling.streams, [&](const ChainTiling::Operand& stream) {
      return stream.factor.depth.slot == kNSlot && AreSame(terms, keys, stream.factor);
    });
    tiling.keys.push_back(view_of(keys, same - tiling.streams.begin()));
  }
  return tiling;
}

void Cut(ChainTiling& tiling, int rows, int columns, int width) {
  for (size_t i = 0; i < tiling.kept.size(); ++i) {
    auto& [factor, tile] = tiling.kept[i];
    tile = factor.Shape(rows, RoundUp(Typical(factor.depth.extent), 16));
    ChainTiling::View& keys = tiling.keys[i];
    keys.tile.outer = columns;
    keys.tile.depth = tile.depth;
    tiling.streams[keys.stream].tile = keys.tile;
  }
  for (ChainTiling::View& values : tiling.values) {
    values.tile.outer = width;
    values.tile.depth = columns;
    tiling.streams[values.stream].tile = values.tile;
  }
}

// The largest tiles that fit, if any do.
std::optional<ChainTiling> WithTiles(ChainTiling tiling, const Chain& chain, const Gpu& limits) {
  const bool has_engine = tiling.has_engine;
  const int words = SizeOf(chain.firsts[0].dtype) / 4;
  const int width = RoundUp(Typical(chain.width), has_engine ? 64 : 16);
  const int sums = static_cast<int>(chain.seconds.size()) * width / 2 * words;
  if (sums > kMostSumRegisters) return std::nullopt;
  const bool is_narrow =
      std::ranges::all_of(tiling.streams, [](auto& x) { return x.factor.is_narrow(); });
  const int most_rows = Typical(chain.firsts[0].m) > 64 ? 128 : 64;
  const int most_columns = has_engine ? 128 : is_narrow ? 64 : 32;
  for (int columns = most_columns; columns >= (has_engine ? 64 : 16); columns /= 2) {
    const int products = static_cast<int>(chain.firsts.size()) * columns / 2 * words;
    tiling.spare_registers = kMostRegisters - sums - products;
    if (tiling.spare_registers < columns / 4) continue;
    for (int rows = most_rows; rows >= (has_engine ? 64 : 32); rows /= 2) {
      Cut(tiling, rows, columns, width);
      for (const auto& [kept_stages, stages] : {std::pair(2, 4), {2, 3}, {1, 4}, {1, 3}, {1, 2}}) {
        tiling.kept_stages = kept_stages;
        tiling.stages = stages;
        const bool is_allowed = has_engine || (kept_stages == 1 && stages == 2);
        if (is_allowed && tiling.SharedSize() <= limits.shared_bytes_per_block) return tiling;
      }
    }
  }
  return std::nullopt;
}

}  // namespace
}  // namespace kiln::cuda

namespace kiln {

bool CudaTakes(Terms& terms, PlanBuilder& plan, const Chain& chain) {
  const Product& shape = chain.firsts[0];
  return cuda::IsHead(chain.width) &&
         std::ranges::all_of(chain.firsts, cuda::IsHead, &Product::k) &&
         std::max(cuda::Typical(shape.m), cuda::Typical(shape.n)) <= cuda::kLongestAxis &&
         cuda::WithTiles(cuda::WithFactors(terms, plan.target(), chain), chain,
                         plan.target().gpu());
}

void ScheduleOnCuda(Launcher& launcher, const Chain& chain) {
  PlanBuilder& plan = launcher.plan;
  const Product& shape = chain.firsts[0];
  for (const Extent& extent : {shape.m, shape.n}) {
    plan.Require(cuda::kLongestAxis - extent, "an axis of attention is longer than 2^30");
  }
  cuda::ChainTiling factors = cuda::WithFactors(launcher.terms, plan.target(), chain);
  std::vector<cuda::Use> uses;
  uses.reserve(factors.kept.size() + factors.streams.size());
  for (auto& kept : factors.kept)
    uses.push_back({&kept.factor, cuda::Typical(shape.n) >= cuda::kManyUses});
  for (auto& stream : factors.streams)
    uses.push_back({&stream.factor, cuda::Typical(shape.m) >= cuda::kManyUses});
  factors.has_engine = PrepareFactors(launcher, uses, shape.batch, 1);
  std::optional<cuda::ChainTiling> tiling = cuda::WithTiles(factors, chain, plan.target().gpu());
  if (!tiling) {
    factors.has_engine = false;
    tiling = cuda::WithTiles(factors, chain, plan.target().gpu());
  }
  LaunchChain(launcher, chain, tiling.value());
}

}  // namespace kiln
