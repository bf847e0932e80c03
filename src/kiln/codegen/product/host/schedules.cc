// The rules that pick how the host multiplies.

#include "kiln/codegen/product/host/schedules.h"

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/product/host/operands.h"
#include "kiln/codegen/product/host/register_tile.h"

namespace kiln {
namespace {

// Up to this, packing b costs more than it saves.
constexpr int64_t kFewRows = 32;
// Shorter dot products would spend most of their time adding up lanes.
constexpr int64_t kShortestDot = 64;
constexpr int kDotTileRows = 4;

// Sums wrap, so small integers give the same low bits in 32, which every level can multiply.
Product Widened(Terms& terms, Product product) {
  if (SizeOf(product.dtype) >= 4) return product;
  product.dtype = kI32;
  product.a = terms.Cast(product.a, kI32);
  product.b = terms.Cast(product.b, kI32);
  return product;
}

Product Transposed(Terms& terms, Product product) {
  Rewriter exchange(terms, {.axes = {{kMSlot, terms.Axis(kNSlot, product.m)},
                                     {kNSlot, terms.Axis(kMSlot, product.n)}}});
  std::swap(product.m, product.n);
  product.a = exchange(std::exchange(product.b, exchange(product.a)));
  for (Stage& map : product.epilogue.maps) map.Rewrite(exchange);
  return product;
}

// With few columns, a is the operand to stream, although the results are then scattered.
bool IsBetterTransposed(Launcher& launcher, const Product& product) {
  if (!IsBelow(product.n, 16) || Nominal(product.m) <= Nominal(product.n)) return false;
  if (IsBelow(product.k, std::max(kShortestDot, 16 * product.n.constant()))) return false;
  return PhasesAlong(launcher, product.a, {kKSlot, product.k}) ||
         PhasesAlong(launcher, product.a, {kMSlot, product.m}) == 1;
}

}  // namespace

// A fold already runs a plain vector or a tiny matrix at the speed of memory, and fuses more
// freely.
bool HostTakes(const Terms& terms, const Product& product) {
  if (IsBelow(product.n, 8) && IsBelow(product.k, 16)) return false;
  if (IsBelow(product.m, 8) && IsBelow(product.n, 8) && IsBelow(product.k, kShortestDot)) {
    return false;
  }
  if (product.m != 1 && product.n != 1) return true;
  const TermId matrix = product.m == 1 ? product.b : product.a;
  return terms[Unwidened(terms, matrix)].kind != TermKind::kLoad;
}

void ScheduleOnHost(Launcher& launcher, const Product& original) {
  PlanBuilder& plan = launcher.plan;
  Product product = Widened(launcher.terms, original);
  if (product.groups) return MultiplyPacked(launcher, product, 1);
  if (IsBetterTransposed(launcher, product)) product = Transposed(launcher.terms, product);

  // With symbolic rows, the launch picks.
  const Extent& m = product.m;
  Extent has_few_rows = 0;
  const std::optional<int> phases = PhasesAlong(launcher, product.b, {kKSlot, product.k});
  if (phases && !IsBelow(product.k, kShortestDot)) {
    has_few_rows = plan.LessEqual(m, kFewRows);
    // One row of a tile of four is still as fast as memory, unless b has to be computed.
    const bool is_plain = launcher.terms[product.b].kind == TermKind::kLoad;
    const Extent has_one_row = is_plain ? 0 : plan.LessEqual(m, 1);
    if (has_one_row != 0) MultiplyAsDots(launcher, product, has_one_row, *phases, 1);
    if (has_few_rows != has_one_row) {
      MultiplyAsDots(launcher, product, has_few_rows - has_one_row, *phases,
                     EvenTileRows(m, kDotTileRows));
    }
  } else if (PhasesAlong(launcher, product.b, {kNSlot, product.n}) == 1) {
    has_few_rows = plan.LessEqual(m, kFewRows);
    if (has_few_rows != 0) MultiplyStreamed(launcher, product, has_few_rows);
  }
  if (has_few_rows != 1) MultiplyPacked(launcher, product, 1 - has_few_rows);
}

}  // namespace kiln
