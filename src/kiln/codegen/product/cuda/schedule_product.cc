// The rules that pick a product's kernel.

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "kiln/codegen/generate/sweep_state.h"
#include "kiln/codegen/product/cuda/product_kernels.h"
#include "kiln/codegen/product/cuda/repack.h"
#include "kiln/codegen/product/cuda/run_sums.h"

namespace kiln::cuda {
namespace {

// Enough multiply-adds to hide a launch.
constexpr double kMuchWork = 1 << 24;

// Past so many uses, an operand's rows are better gathered once, for the copy engine.
constexpr int64_t kMostGatheredUses = 4096;

// A product, for the launches in which `enabled` is 1. In the others it has no rows.
struct Variant : Multiplication {
  Extent enabled = 1;
  Sizes sizes;

  bool can_transpose() const { return !partner && !groups; }
  Variant Transposed() const {
    Variant transposed = *this;
    std::swap(transposed.left, transposed.right);
    std::swap(transposed.result.rows, transposed.result.columns);
    std::swap(transposed.sizes.rows, transposed.sizes.columns);
    return transposed;
  }
};

Sizes SizesOf(const Product& product) {
  Sizes sizes{product.batch.IsConstant() ? Typical(product.batch) : 32, Typical(product.m),
              Typical(product.n), Typical(product.k)};
  if (product.groups) {
    int64_t& shared = product.groups->slot == kMSlot ? sizes.rows : sizes.depth;
    shared = CeilDiv(shared, product.groups->count.AsConstant().value_or(sizes.batch));
  }
  return sizes;
}

void LaunchInParts(Launcher& launcher, Multiplication product, const Tiling& tiling) {
  const auto launch = tiling.unit == Unit::kWarpGroup ? LaunchPipelined : LaunchTiled;
  if (tiling.parts == 1) return launch(launcher, product, tiling);
  const DType dtype = SumType(product.left);
  const Partials partials(launcher.terms, launcher.plan, product.result, dtype, tiling.parts);
  product.result = partials.partial();
  launch(launcher, product, tiling);
  partials.Combine([&](Scope& scope, TermId part) {
    return partials.Fold(scope, FoldKind::kAdd, dtype, [&](Scope& each) { return each(part); });
  });
}

void Launch(Launcher& launcher, Multiplication product, const Tiling& tiling) {
  if (tiling.slabs > 0) return LaunchPipelined(launcher, product, tiling);
  const std::function<void()> sum_runs = TakeOutRunSums(launcher, product.result);
  LaunchInParts(launcher, product, tiling);
  sum_runs();
}

// A partner's product, which only stores its result, and then the rest, which loads it.
std::array<Variant, 2> Apart(Terms& terms, PlanBuilder& plan, const Variant& pair) {
  std::array<Variant, 2> both{pair, pair};
  auto& [first, second] = both;
  first.right = *pair.partner;
  first.partner = second.partner = std::nullopt;
  const BufferId name = pair.result.epilogue.partner;
  first.result.epilogue.result = name;
  first.result.epilogue.maps.clear();
  const BufferId buffer =
      plan.AddTemporary(pair.result.dtype, plan.ElementsOf(name) * pair.enabled);
  Substitution loads;
  for (const TermId id : terms.Find(RootsOf(pair.result.epilogue.maps), TermKind::kResult)) {
    if (terms[id].id != name) continue;
    loads.terms[id] = terms.Load(buffer, terms[id].dtype, terms[id].index);
    first.result.epilogue.maps = {{.values = {id}, .stores = {{buffer, terms[id].index}}}};
  }
  Rewriter rewrite(terms, std::move(loads));
  for (Stage& map : second.result.epilogue.maps) map.Rewrite(rewrite);
  return both;
}

// Stores the gathers of an epilogue that vary along only its rows or its columns, and checks such
// indices of larger ones, in kernels before the product. A FragmentWriter cannot fault.
void TakeOutChecks(Launcher& launcher, Result& result) {
  Terms& terms = launcher.terms;
  const AxisSet both = AxisBit(kMSlot) | AxisBit(kNSlot);
  const auto is_line = [&](TermId id) {
    return (terms.AxesOf(id) & both) != both && terms.Find({&id, 1}, TermKind::kResult).empty();
  };
  const auto store = [&](TermId id) {
    return StoreOperand(
        launcher, id,
        std::to_array<SlotExtent>({{kBatchSlot, result.batch}, result.rows, result.columns}));
  };
  for (const TermId check : terms.Find(RootsOf(result.epilogue.maps), TermKind::kCheck)) {
    const TermId value = terms[check].operands[0];
    const TermId fault = terms[check].operands[1];
    if (!is_line(fault)) continue;
    const bool is_stored = is_line(check) && terms[check].dtype != kBool;
    const TermId stored =
        store(is_stored ? check : terms.Check(terms.Constant(kU8, int64_t{0}), fault));
    Rewriter rewrite(terms, {.terms = {{check, is_stored ? stored : value}}});
    for (Stage& map : result.epilogue.maps) map.Rewrite(rewrite);
    return TakeOutChecks(launcher, result);
  }
}

void ScheduleTiled(Launcher& launcher, Variant variant) {
  Terms& terms = launcher.terms;
  PlanBuilder& plan = launcher.plan;
  const std::vector<Store> stores = NeededStores(variant.result.epilogue);
  const auto is_stored_along = [&](int slot) {
    return !stores.empty() && StrideAlong(terms, stores[0].offset, slot) == 1;
  };
  if (variant.can_transpose() && is_stored_along(kMSlot) && !is_stored_along(kNSlot))
    variant = variant.Transposed();

  const auto [batch, rows, columns, depth] = variant.sizes;
  const double work = static_cast<double>(batch * rows) * static_cast<double>(columns * depth);
  const auto use = [&](Factor& factor, int64_t others) {
    if ((terms.AxesOf(factor.value) & AxisBit(kBatchSlot)) == 0 && !factor.is_grouped)
      others *= batch;
    return Use{&factor, others >= kManyUses && work >= kMuchWork, others <= kMostGatheredUses};
  };
  std::vector uses{use(variant.left, columns * (variant.partner ? 2 : 1)),
                   use(variant.right, rows)};
  if (variant.partner) uses.push_back(use(*variant.partner, rows));
  const bool has_engine = PrepareFactors(launcher, uses, variant.result.batch, variant.enabled);
  if (has_engine && work >= kMuchWork) TakeOutChecks(launcher, variant.result);
  const auto choose = [&](const Variant& each) {
    return ChooseTiling(terms, plan, each, UnitFor(plan.target(), each.left, has_engine),
                        each.sizes);
  };
  const std::optional<Tiling> tiling = choose(variant);
  if (variant.partner) {
    const auto [first, second] = Apart(terms, plan, variant);
    const std::array tilings{choose(first).value(), choose(second).value()};
    if (!tiling || tilings[0].clocks + tilings[1].clocks + kClocksPerLaunch < tiling->clocks) {
      Launch(launcher, first, tilings[0]);
      return Launch(launcher, second, tilings[1]);
    }
  }
  Launch(launcher, variant, tiling.value());
}

int MostStreamedRows(Launcher& launcher, const Variant& variant) {
  if (variant.groups || variant.scale) return 0;
  return MostStreamedRows(launcher.terms, launcher.plan.target(), variant.right,
                          variant.sizes.batch);
}

void Schedule(Launcher& launcher, const Variant& variant) {
  for (const Variant& each : {variant, variant.Transposed()}) {
    if (each.sizes.rows > MostStreamedRows(launcher, each)) continue;
    if (!variant.partner)
      return LaunchStreamed(launcher, each.left, each.sizes.rows, each.right, each.result);
    for (const Variant& half : Apart(launcher.terms, launcher.plan, variant))
      Schedule(launcher, half);
    return;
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
    variant.sizes.rows = typical_rows;
    Schedule(launcher, variant);
  };
  for (int most = kStripRows; most <= MostStreamedRows(launcher, general); most *= 2) {
    serve(launcher.plan.LessEqual(rows, most), most);
  }
  serve(launcher.plan.LessEqual(rows, 64), 64);
  serve(launcher.plan.LessEqual(rows, 1024), 512);
  serve(1, general.sizes.rows);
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
  std::vector factors{&aligned.left, &aligned.right};
  if (aligned.partner) factors.push_back(&*aligned.partner);
  for (Factor* factor : factors) {
    factor->value = rewrite(factor->value);
    for (SlotExtent* axis : {&factor->outer, &factor->depth}) axis->extent = rewrite(axis->extent);
    if (!ChunkOffset(terms, plan, *factor)) return Schedule(launcher, general);
  }
  if (aligned.scale) aligned.scale = rewrite(*aligned.scale);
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
  cuda::Variant general{
      {.left = left,
       .right = right,
       .result = {product.batch, left.outer, right.outer, product.dtype, product.epilogue},
       .groups = product.groups},
      1,
      cuda::SizesOf(product)};
  if (product.scale != launcher.terms.Constant(kF32, 1.0)) general.scale = product.scale;
  if (product.partner) {
    Product other = product;
    other.b = *product.partner;
    general.partner = cuda::FactorsOf(launcher.terms, launcher.plan.target(), other).second;
  }
  const Extent weights = product.n * product.k;
  if (!product.m.IsConstant() && product.batch == 1 && !product.groups &&
      weights.AsConstant() >= kLargeWeights) {
    cuda::ScheduleForAnyRows(launcher, general);
  } else {
    cuda::ScheduleForAnyAlignment(launcher, general);
  }
}

}  // namespace kiln
