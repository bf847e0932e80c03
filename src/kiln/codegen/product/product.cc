#include "kiln/codegen/product/product.h"

#include <algorithm>
#include <cmath>

#include "kiln/codegen/schedule_kernel.h"

namespace kiln {
namespace {

// Whether `wide` holds every value of `narrow`, both being floats or both integers.
bool Holds(DType wide, DType narrow) {
  if (wide == narrow) return true;
  if (SizeOf(wide) <= SizeOf(narrow)) return false;
  if (IsFloat(narrow)) return IsFloat(wide);
  return IsInteger(narrow) && (IsSigned(wide) || (IsUnsigned(wide) && IsUnsigned(narrow)));
}

}  // namespace

TermId Unwidened(const Terms& terms, TermId term) {
  // Narrow floats convert through f32, so a cast on the way may narrow and still lose nothing.
  std::vector<DType> later;
  TermId narrowest = term;
  while (terms[term].kind == TermKind::kCast) {
    later.push_back(terms[term].dtype);
    term = terms[term].operands[0];
    const auto holds = [&](DType dtype) { return Holds(dtype, terms[term].dtype); };
    if (std::ranges::all_of(later, holds)) narrowest = term;
  }
  return narrowest;
}

// A running softmax passes over NaNs for its largest score, and starts from a total of 0 where a
// row of -inf should give NaN.
void WriteStatistics(Scope& scope, std::span<const Statistic> statistics, const Extent& keys,
                     ir::Value largest, ir::Value total) {
  const ir::Value is_hidden = Eq(total, 0.0);
  largest = Select(is_hidden, -HUGE_VAL, largest);
  total = Select(is_hidden & (scope.builder().Int(keys) > 0), std::nan(""), total);
  std::vector<PendingStore> stores;
  for (const auto& [store, is_largest] : statistics)
    stores.push_back({store, is_largest ? largest : total});
  scope.Write(stores);
}

TermId StoreOperand(Launcher& launcher, TermId value, std::span<const SlotExtent> axes) {
  Terms& terms = launcher.terms;
  Shape shape;
  Point point;
  for (const auto& [slot, extent] : axes) {
    shape.push_back((terms.AxesOf(value) & AxisBit(slot)) != 0 ? extent : 1);
    point.push_back(terms.Axis(slot, shape.back()));
  }
  const Extent count = ElementCount(shape);
  const Index row = terms.Axis(kRowSlot, count);
  const Point digits = terms.Digits(row, shape);
  Substitution to_rows;
  for (size_t i = 0; i < axes.size(); ++i) to_rows.axes[axes[i].slot] = digits[i];

  const DType dtype = terms[value].dtype;
  const BufferId buffer = launcher.plan.AddTemporary(dtype, count);
  launcher.read_buffers.insert(buffer);
  FusedKernel kernel{.row_stages = {{.shape = {count, 1},
                                     .values = {Rewriter(terms, std::move(to_rows))(value)},
                                     .stores = {{buffer, row}}}}};
  std::ranges::remove_copy(shape, std::back_inserter(kernel.row_shape), Extent(1));
  ScheduleKernel(launcher, kernel);
  launcher.Flush();
  return terms.Load(buffer, dtype, Dot(point, DenseStrides(shape)));
}

}  // namespace kiln
