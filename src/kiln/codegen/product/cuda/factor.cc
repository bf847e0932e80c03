#include "kiln/codegen/product/cuda/factor.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kiln/codegen/generate/accesses.h"

namespace kiln::cuda {
bool IsPlainLoad(const Terms& terms, TermId term) {
  return terms[term].kind == TermKind::kLoad && terms[term].operands[0] == Terms::kTrue;
}

// Judged by the load of the most elements, such as the levels of a quantized weight.
bool RunsAlongOuter(const Terms& terms, const Factor& factor) {
  bool is_transposed = false;
  double widest = -1;
  for (const TermId load : terms.Find({&factor.value, 1}, TermKind::kLoad)) {
    const Index& offset = terms[load].index;
    const auto distance = [&](int slot) {
      const std::optional<Extent> stride = StrideAlong(terms, offset, slot);
      const bool moves = stride && (terms.AxesOf(offset) & AxisBit(slot)) != 0;
      return moves ? std::abs(Nominal(*stride)) : std::numeric_limits<double>::infinity();
    };
    const std::optional<Range> range = terms.RangeOf(offset);
    const double span = range ? Nominal(range->highest) - Nominal(range->lowest) : 0;
    if (span <= widest) continue;
    widest = span;
    is_transposed = distance(factor.outer.slot) < distance(factor.depth.slot);
  }
  return is_transposed;
}

bool FitsIn(const Terms& terms, TermId term, DType dtype) {
  const Term& own = terms[Unwidened(terms, term)];
  return own.dtype == dtype || SizeOf(own.dtype) == 1 ||
         (own.kind == TermKind::kCast && SizeOf(terms[own.operands[0]].dtype) == 1);
}

Factor MakeFactor(Terms& terms, TermId value, DType dtype, const SlotExtent& outer,
                  const SlotExtent& depth) {
  Factor factor{terms.Cast(SizeOf(dtype) < 4 ? Unwidened(terms, value) : value, dtype), dtype,
                outer, depth};
  // Tensor cores cannot transpose bytes.
  factor.is_transposed = SizeOf(dtype) > 1 && RunsAlongOuter(terms, factor);
  return factor;
}

std::pair<Factor, Factor> FactorsOf(Terms& terms, const Target& target, const Product& product) {
  const auto make = [&](DType a, DType b) {
    const SlotExtent depth{kKSlot, product.k};
    std::pair factors(MakeFactor(terms, product.a, a, {kMSlot, product.m}, depth),
                      MakeFactor(terms, product.b, b, {kNSlot, product.n}, depth));
    const int grouped = product.groups ? product.groups->slot : -1;
    for (Factor* factor : {&factors.first, &factors.second}) {
      factor->is_grouped = grouped == kKSlot || grouped == factor->outer.slot;
      if (factor->is_grouped) factor->is_transposed = grouped == kKSlot;
    }
    return factors;
  };
  const DType a = terms[Unwidened(terms, product.a)].dtype;
  const DType b = terms[Unwidened(terms, product.b)].dtype;
  if (product.scale && HasFp8TensorCores(target) && IsFp8(a) && IsFp8(b)) return make(a, b);
  if (HasTensorCores(target) && product.dtype == kF32) {
    for (const DType dtype : {kBF16, kF16}) {
      if (FitsIn(terms, product.a, dtype) && FitsIn(terms, product.b, dtype)) {
        return make(dtype, dtype);
      }
    }
  }
  if (HasTensorCores(target) && IsInteger(product.dtype) && SizeOf(product.dtype) <= 4) {
    if ((a == kI8 || a == kU8) && (b == kI8 || b == kU8)) return make(a, b);
  }
  // Integers wrap, so the low bits of a wider sum are right.
  const DType dtype = SizeOf(product.dtype) < 4 ? kI32 : product.dtype;
  return make(dtype, dtype);
}

DType SumType(const Factor& factor) {
  if (!factor.is_narrow()) return factor.dtype;
  return IsFloat(factor.dtype) ? kF32 : kI32;
}

Unit UnitFor(const Target& target, const Factor& factor, bool has_engine) {
  if (has_engine) return Unit::kWarpGroup;
  const bool is_tensor = factor.is_narrow() || (factor.dtype == kF64 && HasTensorCores(target));
  return is_tensor ? Unit::kWarp : Unit::kScalar;
}

std::optional<Index> ChunkOffset(Terms& terms, PlanBuilder& plan, const Factor& factor) {
  if (!IsPlainLoad(terms, factor.value)) return std::nullopt;
  const int lanes = kChunkBytes / SizeOf(factor.dtype);
  const auto& [slot, extent] = factor.columns();
  Rewriter vectorize(terms, {.axes = {{slot, Chunked(terms, plan, extent, lanes)}}});
  const std::optional<LaneWalk> walk = WalkOfLanes(terms, vectorize(terms[factor.value].index));
  if (!walk || walk->stride != 1 || walk->start.KnownFactor() % lanes != 0) return std::nullopt;
  return walk->start;
}

std::optional<Index> GatheredRow(Terms& terms, PlanBuilder& plan, const Factor& factor) {
  if (!ChunkOffset(terms, plan, factor)) return std::nullopt;
  const auto& [slot, extent] = factor.columns();
  const Index row = terms[factor.value].index - terms.Axis(slot, extent);
  const bool is_gathered =
      (terms.AxesOf(row) & AxisBit(slot)) == 0 && !StrideAlong(terms, row, factor.rows().slot);
  return is_gathered ? std::optional(row) : std::nullopt;
}

std::optional<StridedMatrices> AsStrided(const Terms& terms, const Factor& factor) {
  if (!IsPlainLoad(terms, factor.value) || !factor.is_narrow()) return std::nullopt;
  const Term& load = terms[factor.value];
  const int lanes = kChunkBytes / SizeOf(factor.dtype);
  StridedMatrices matrices{.buffer = static_cast<BufferId>(load.id),
                           .row_stride = factor.rows().extent == 1 ? lanes : 0};
  Extent column_stride;
  Index start = load.index.constant;
  for (const Index::Addend& addend : load.index.addends) {
    const Term& atom = terms[addend.atom];
    if (atom.kind == TermKind::kAxis && atom.id != kBatchSlot) {
      (atom.id == factor.rows().slot ? matrices.row_stride : column_stride) = addend.weight;
    } else if ((terms.AxesOf(addend.atom) & ~AxisBit(kBatchSlot)) == 0) {
      start.addends.push_back(addend);
    } else {
      return std::nullopt;
    }
  }
  // The engine's third axis is then taken, to say where a group begins.
  if (factor.has_grouped_depth() && start != 0) return std::nullopt;
  matrices.unit = start == 0 ? lanes : start.KnownFactor();
  if (column_stride != 1 || matrices.row_stride == 0 || !matrices.row_stride.IsNonNegative() ||
      matrices.row_stride.KnownFactor() % lanes != 0 || matrices.unit % lanes != 0) {
    return std::nullopt;
  }
  matrices.start = *DivideExactly(start.constant, matrices.unit);
  matrices.last_start = matrices.start.constant;
  for (const auto& [atom, weight] : start.addends) {
    const std::optional<Range> range = terms.RangeOf(Index::Atom(atom));
    if (!range || !range->lowest.IsNonNegative()) return std::nullopt;
    const Extent step = *DivideExactly(weight, matrices.unit);
    matrices.start.addends.push_back({atom, step});
    if (!(-step).IsNonNegative()) matrices.last_start += Magnitude(step) * range->highest;
  }
  if (matrices.last_start.constant() >= INT32_MAX) return std::nullopt;
  return matrices;
}

int64_t Typical(const Extent& extent) {
  constexpr int64_t kLarge = 4096;
  if (extent.IsConstant()) return std::max<int64_t>(extent.constant(), 1);
  return std::clamp<double>(Nominal(extent), kLarge, kLongestAxis);
}

}  // namespace kiln::cuda
