// The rules that pick a product's kernel.

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "kiln/codegen/product/cuda/product_kernels.h"
#include "kiln/codegen/product/cuda/repack.h"

namespace kiln::cuda {
namespace {

// Enough multiply-adds to hide a launch.
constexpr double kMuchWork = 1 << 24;

// A product, for the launches in which `enabled` is 1. In the others it has no rows.
struct Variant {
  Factor left;
  Factor right;
  Result result;
  Extent enabled = 1;
  int64_t rows = 0;  // Typical sizes.
  int64_t columns = 0;
  int64_t depth = 0;

  int64_t batch() const { return result.batch.IsConstant() ? Typical(result.batch) : 32; }

  Variant Transposed() const {
    Variant transposed = *this;
    std::swap(transposed.left, transposed.right);
    std::swap(transposed.result.rows, transposed.result.columns);
    std::swap(transposed.rows, transposed.columns);
    return transposed;
  }
};

void ScheduleTiled(Launcher& launcher, Variant variant) {
  Terms& terms = launcher.terms;
  PlanBuilder& plan = launcher.plan;
  const std::vector<Store> stores = NeededStores(variant.result.epilogue);
  const auto is_stored_along = [&](int slot) {
    return !stores.empty() && StrideAlong(terms, stores[0].offset, slot) == 1;
  };
  if (is_stored_along(kMSlot) && !is_stored_along(kNSlot)) variant = variant.Transposed();

  auto& [left, right, result, enabled, rows, columns, depth] = variant;
  const double work =
      static_cast<double>(variant.batch() * rows) * static_cast<double>(columns * depth);
  const auto use = [&](Factor& factor, int64_t others) {
    if ((terms.AxesOf(factor.value) & AxisBit(kBatchSlot)) == 0) others *= variant.batch();
    return Use{&factor, others >= kManyUses && work >= kMuchWork};
  };
  const std::array uses{use(left, columns), use(right, rows)};
  const bool has_engine = PrepareFactors(launcher, uses, result.batch, enabled);
  const TilingRequest request{
      .unit = UnitFor(plan.target(), left, has_engine),
      .left = left,
      .right = right,
      .batch = variant.batch(),
      .rows = rows,
      .columns = columns,
      .depth = depth,
      .is_computed = !ChunkOffset(terms, plan, left) || !ChunkOffset(terms, plan, right),
      .is_rounded = left.is_narrow() && IsRounded(plan, result.epilogue)};
  LaunchTiled(launcher, left, right, result, ChooseTiling(plan.target().gpu(), request));
}

bool CanStream(Launcher& launcher, const Variant& variant) {
  return CanStream(launcher.terms, launcher.plan.target(), variant.right, variant.batch());
}

void Schedule(Launcher& launcher, const Variant& variant) {
  for (const Variant& each : {variant, variant.Transposed()}) {
    if (each.rows <= kMostStreamedRows && CanStream(launcher, each)) {
      return LaunchStreamed(launcher, each.left, each.rows, each.right, each.result);
    }
  }
  ScheduleTiled(launcher, variant);
}

// The variant for only those launches in which `condition` is 1.
Variant Restricted(Variant variant, const Extent& condition) {
  variant.enabled = condition;
  variant.left.outer.extent = variant.result.rows.extent *= condition;
  return variant;
}

// A layer with large weights meets both a few rows and thousands, which want different kernels.
void ScheduleForAnyRows(Launcher& launcher, const Variant& general) {
  const Extent& rows = general.result.rows.extent;
  Extent served = 0;
  const auto serve = [&](const Extent& is_served, int64_t typical_rows) {
    Variant variant = Restricted(general, is_served - std::exchange(served, is_served));
    variant.rows = typical_rows;
    Schedule(launcher, variant);
  };
  if (CanStream(launcher, general)) {
    serve(launcher.plan.LessEqual(rows, kMostStreamedRows), kMostStreamedRows);
  }
  serve(launcher.plan.LessEqual(rows, 64), 64);
  serve(launcher.plan.LessEqual(rows, 1024), 512);
  serve(1, general.rows);
}

// Where only symbols stand in the way of aligned rows, a variant serves their usual values.
void ScheduleForAnyAlignment(Launcher& launcher, const Variant& general) {
  Terms& terms = launcher.terms;
  PlanBuilder& plan = launcher.plan;
  const int lanes = kChunkBytes / SizeOf(general.left.dtype);
  Substitution multiples;
  Extent is_aligned = 1;
  for (const Extent& length : {general.left.columns().extent, general.right.columns().extent,
                               general.result.columns.extent}) {
    if (length.IsConstant() || length.KnownFactor() % lanes == 0) continue;
    const SymbolId symbol = length.terms()[0].symbols.back();
    const Extent multiple = plan.FloorDiv(Extent::Symbol(symbol), lanes) * lanes;
    if (multiples.symbols.emplace(symbol, multiple).second) {
      is_aligned = plan.Min(is_aligned, plan.LessEqual(Extent::Symbol(symbol), multiple));
    }
  }
  if (multiples.symbols.empty()) return Schedule(launcher, general);

  Rewriter rewrite(terms, std::move(multiples));
  Variant aligned = general;
  for (Factor* factor : {&aligned.left, &aligned.right}) {
    factor->value = rewrite(factor->value);
    for (SlotExtent* axis : {&factor->outer, &factor->depth}) axis->extent = rewrite(axis->extent);
    if (!ChunkOffset(terms, plan, *factor)) return Schedule(launcher, general);
  }
  aligned.result.rows = aligned.left.outer;
  aligned.result.columns = aligned.right.outer;
  for (Stage& map : aligned.result.epilogue.maps) map.Rewrite(rewrite);
  Schedule(launcher, Restricted(aligned, is_aligned));
  Schedule(launcher, Restricted(general, 1 - is_aligned));
}

}  // namespace
}  // namespace kiln::cuda

namespace kiln {

// A fold does as well for matrices that would leave most of a tile empty, and for a vector unless
// the matrix is computed, as quantized weights are.
bool CudaTakes(Terms& terms, PlanBuilder& plan, const Product& product) {
  constexpr int64_t kLargeMatrix = 1 << 20;
  const int64_t m = cuda::Typical(product.m);
  const int64_t n = cuda::Typical(product.n);
  const int64_t k = cuda::Typical(product.k);
  if (std::max({m, n, k}) > cuda::kLongestAxis || m * n <= 64 || k < 8) return false;
  if (std::min(m, n) > 1) return true;
  const auto [left, right] = cuda::FactorsOf(terms, plan.target(), product);
  return m * n >= kLargeMatrix / k && left.is_narrow() &&
         !cuda::IsPlainLoad(terms, (m == 1 ? right : left).value);
}

void ScheduleOnCuda(Launcher& launcher, const Product& product) {
  constexpr int64_t kLargeWeights = 1 << 18;
  for (const Extent& extent : {product.m, product.n, product.k}) {
    launcher.plan.Require(cuda::kLongestAxis - extent, "an axis of a product is longer than 2^30");
  }
  const auto [left, right] = cuda::FactorsOf(launcher.terms, launcher.plan.target(), product);
  const cuda::Variant general{
      .left = left,
      .right = right,
      .result = {product.batch, left.outer, right.outer, product.dtype, product.epilogue},
      .rows = cuda::Typical(product.m),
      .columns = cuda::Typical(product.n),
      .depth = cuda::Typical(product.k)};
  const Extent weights = product.n * product.k;
  if (!product.m.IsConstant() && product.batch == 1 && weights.AsConstant() >= kLargeWeights) {
    cuda::ScheduleForAnyRows(launcher, general);
  } else {
    cuda::ScheduleForAnyAlignment(launcher, general);
  }
}

}  // namespace kiln
