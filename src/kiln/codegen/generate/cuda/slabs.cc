#include "kiln/codegen/generate/cuda/slabs.h"

#include <algorithm>
#include <set>

#include "kiln/base/rounding.h"
#include "kiln/codegen/generate/accesses.h"

namespace kiln {
namespace {

using ir::Value;

// The rows that differ only in their inner digits.
std::optional<int64_t> RowsOfSlab(const Terms& terms, const FusedKernel& kernel) {
  int64_t rows = 1;
  for (const TermId id : terms.Find(kernel.Roots(), TermKind::kQuotient)) {
    if ((terms.AxesOf(id) & AxisBit(kRowSlot)) == 0) continue;
    if (!terms[id].extent.IsConstant()) return std::nullopt;
    rows = std::max(rows, terms[id].extent.constant());
  }
  return DivideExactly(kernel.rows(), rows) ? std::optional(rows) : std::nullopt;
}

// How far apart the slabs are, if the offset stays within its own.
std::optional<int64_t> PitchOf(const Terms& terms, const Index& offset, const Index& slab) {
  const std::optional<Extent> pitch = StrideAlong(terms, offset, kSlabSlot);
  if (!pitch || !pitch->IsConstant()) return std::nullopt;
  const Index within = offset - slab * *pitch;
  const std::optional<Range> range = terms.RangeOf(within);
  const bool stays = (terms.AxesOf(within) & AxisBit(kSlabSlot)) == 0 && range &&
                     range->lowest.IsNonNegative() && (*pitch - 1 - range->highest).IsNonNegative();
  return stays ? pitch->AsConstant() : std::nullopt;
}

}  // namespace

std::optional<Slabs> FindSlabs(Terms& terms, const PlanBuilder& plan, const FusedKernel& kernel) {
  const std::optional<int64_t> rows = RowsOfSlab(terms, kernel);
  if (!rows) return std::nullopt;
  const Extent count = *DivideExactly(kernel.rows(), *rows);
  // With the digits apart, the simplifier knows each one's range.
  const Index slab = terms.Axis(kSlabSlot, count);
  Shape inner;
  for (auto extent = kernel.row_shape.rbegin();
       extent != kernel.row_shape.rend() && ElementCount(inner) != *rows; ++extent) {
    inner.insert(inner.begin(), *extent);
  }
  if (ElementCount(inner) != *rows) inner = {*rows};
  Index row;
  for (size_t i = 0; i < inner.size(); ++i) {
    row = row * inner[i] + terms.Axis(kSlabSlot + 1 + static_cast<int>(i), inner[i]);
  }
  Rewriter by_slabs(terms, {.axes = {{kRowSlot, slab * *rows + row}}});

  Slabs slabs{*rows};
  std::set<BufferId> refused;
  std::map<BufferId, Extent> written;
  for (const Access& access : AllAccesses(terms, plan, kernel)) {
    const std::optional<int64_t> pitch = PitchOf(terms, by_slabs(access.offset), slab);
    const auto tensor =
        slabs.tensors.try_emplace(access.buffer, pitch.value_or(0), access.is_store, access.bytes);
    const bool fits = pitch == tensor.first->second.elements &&
                      access.is_store == tensor.first->second.is_written &&
                      (terms.AxesOf(access.offset) & AxisBit(kColumnSlot)) != 0 &&
                      plan.IsDense(access.buffer) &&
                      plan.ElementsOf(access.buffer) == count * *pitch;
    if (!fits) refused.insert(access.buffer);
  }
  for (const Sweep& sweep : kernel.sweeps) {
    for (const Stage& stage : sweep.stages) {
      for (const Store& store : stage.stores) written[store.buffer] += sweep.length * *rows;
    }
  }
  std::erase_if(slabs.tensors, [&](const auto& entry) {
    const auto& [buffer, tensor] = entry;
    return refused.contains(buffer) || (tensor.is_written && written[buffer] != tensor.elements);
  });
  return slabs.tensors.empty() ? std::nullopt : std::optional(slabs);
}

SlabCopier::SlabCopier(Terms& terms, PlanBuilder& plan, FusedKernel& kernel, int count, int threads)
    : threads_(threads), count_(count) {
  const Slabs slabs = FindSlabs(terms, plan, kernel).value();
  rows_ = slabs.rows * count;
  slabs_ = *DivideExactly(kernel.rows(), slabs.rows);
  groups_ = plan.CeilDiv(slabs_, count);
  const Index group = terms.Axis(kSlabSlot, groups_);
  Substitute(terms, kernel, {.axes = {{kRowSlot, group * rows_ + terms.Axis(kRowSlot, rows_)}}});

  // A copy starts at the last aligned element before its slabs, so vectors line up on both sides.
  std::map<BufferId, Store> moved;
  for (const auto& [buffer, tensor] : slabs.tensors) {
    const DType dtype = plan.ElementType(buffer);
    const int lanes = kWidestGpuAccess / SizeOf(dtype);
    const int64_t elements = tensor.elements * count;
    const BufferId shared = plan.AddShared(dtype, RoundUp(elements + lanes - 1, lanes));
    copies_.push_back({buffer, shared, elements, tensor.is_written});
    moved[buffer] = {shared, terms.FloorDiv(group * elements, lanes) * lanes};
  }
  const auto reload = [&](TermId id) {
    const Term& load = terms[id];
    const auto copy = moved.find(load.id);
    if (copy == moved.end()) return id;
    return terms.Load(copy->second.buffer, load.dtype, load.index - copy->second.offset,
                      load.operands[0]);
  };
  Substitution copies{.load = reload};
  for (const TermId id : terms.Find(kernel.Roots(), TermKind::kResult)) {
    const Term& prefix = terms[id];
    if (!moved.contains(prefix.id)) continue;
    copies.terms[id] = terms.Result(moved[prefix.id].buffer, prefix.dtype, prefix.index);
  }
  Substitute(terms, kernel, copies);
  for (Stage* stage : kernel.Stages()) {
    for (Store& store : stage->stores) {
      const auto copy = moved.find(store.buffer);
      if (copy == moved.end()) continue;
      store = {copy->second.buffer, store.offset - copy->second.offset};
    }
  }
}

void SlabCopier::CopyIn(KernelBuilder& b, Value group) const {
  Move(b, group, /*is_out=*/false);
  b.Barrier();
}

void SlabCopier::CopyOut(KernelBuilder& b, Value group) const {
  b.Barrier();
  Move(b, group, /*is_out=*/true);
}

void SlabCopier::Move(KernelBuilder& b, Value group, bool is_out) const {
  // Every load is issued before the first store waits for one.
  std::vector<std::function<void()>> stores;
  for (const Copy& copy : copies_) {
    if (copy.is_written != is_out) continue;
    const int lanes = kWidestGpuAccess / SizeOf(b.plan().ElementType(copy.tensor));
    const Extent total = slabs_ * (copy.elements / count_);
    const bool is_aligned = copy.elements % lanes == 0;
    const Value start = Convert(group, kI64) * copy.elements;
    const Value origin = is_aligned ? start : start & -lanes;
    const Value begin = is_aligned ? b.Int(0, kI32) : Convert(start, kI32) & (lanes - 1);
    const Value end = begin + Convert(Min(b.Int(total) - start, copy.elements), kI32);
    const auto move = [&](Value place, int64_t plus, int width, Value wanted) {
      const ir::Access access{.mask = wanted, .alignment = width == 1 ? 0 : kWidestGpuAccess};
      const std::pair global{b.Bind(copy.tensor), origin + Convert(place, kI64) + plus};
      const std::pair shared{b.Bind(copy.shared), place + plus};
      const auto [from, to] = is_out ? std::pair(shared, global) : std::pair(global, shared);
      const Value value = b.Load(from.first, from.second, width, access);
      stores.emplace_back([=, &b] { b.Store(to.first, to.second, value, access); });
    };
    const Value place = b.Thread() * lanes;
    const int64_t reach = copy.elements + (is_aligned ? 0 : lanes - 1);
    for (int64_t plus = 0; plus + lanes <= reach; plus += int64_t{threads_} * lanes) {
      move(place, plus, lanes,
           Both(plus == 0 ? place >= begin : Value(), place + lanes <= end - plus));
    }
    if (is_aligned && total.KnownFactor() % lanes == 0) continue;
    // The first threads take the elements before the first whole vector, and after the last.
    const Value thread = b.Thread();
    const Value head = (begin + (lanes - 1)) & -lanes;
    const Value edge = Select(thread < lanes, thread, Max(end & -lanes, head) + thread - lanes);
    move(edge, 0, 1, (edge < end) & ((thread >= lanes) | ((edge >= begin) & (edge < head))));
  }
  for (const auto& store : stores) store();
}

}  // namespace kiln
