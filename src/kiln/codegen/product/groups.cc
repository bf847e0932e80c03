#include "kiln/codegen/product/groups.h"

#include "kiln/base/format.h"

namespace kiln {
namespace {

Extent PerRun(const Groups& groups) { return groups.count + (groups.slot == kMSlot ? 1 : 0); }

}  // namespace

Extent NumberedGroups(const Groups& groups, const Extent& batch) {
  return *DivideExactly(batch, groups.count) * PerRun(groups);
}

GroupAt FindGroup(KernelBuilder& b, const Terms& terms, const Groups& groups, const Extent& length,
                  ir::Value number, bool checks) {
  using ir::Value;
  const DType dtype = number.dtype();
  const Value count = b.Int(groups.count, dtype);
  const Value own = number % b.Int(PerRun(groups), dtype);
  const Value first = number / b.Int(PerRun(groups), dtype) * count;
  const auto end_of = [&](Value batch) {
    Scope scope(b, terms, 1);
    scope.Bind(kBatchSlot, batch);
    return scope(groups.ends);
  };
  const Value batch = first + Min(own, count - 1);
  const Value all = b.Int(length);
  const Value begin = Select(own > 0, end_of(first + Max(own - 1, 0)), 0);
  const Value end = Select(own < count, end_of(batch), all);
  if (checks) {
    b.FaultIf(
        (end < begin) | (end > all),
        Format(
            "the offsets of grouped_mat_mul must not fall, and must lie from 0 to the number of {}",
            groups.slot == kMSlot ? "rows" : "terms"));
  }
  const Value safe_begin = Min(Max(begin, 0), all);
  return {batch, Convert(safe_begin, dtype), Convert(Min(Max(end, safe_begin), all), dtype),
          own < count};
}

}  // namespace kiln
