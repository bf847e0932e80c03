#include "kiln/codegen/lower/lowering.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/codegen/choose/storing.h"

namespace kiln {
namespace {

double LargestWeight(const Terms& terms, const Tensor& x) {
  double largest = 0;
  terms.Walk(x.parts, [&](TermId term) {
    for (const Index::Addend& addend : terms[term].index.addends) {
      largest = std::max(largest, std::abs(Nominal(addend.weight)));
    }
    return true;
  });
  return largest;
}

// The fold as one term, which need never be stored.
std::optional<TermId> UnrolledFold(Terms& terms, const Shape& shape, AxisSet folded, Monoid monoid,
                                   TermId value) {
  constexpr std::array<std::pair<Monoid, Op>, 4> kOps = {{{Monoid::kAdd, Op::kAdd},
                                                          {Monoid::kMul, Op::kMul},
                                                          {Monoid::kMin, Op::kMinimum},
                                                          {Monoid::kMax, Op::kMaximum}}};
  const auto* op = std::ranges::find(kOps, monoid, &std::pair<Monoid, Op>::first);
  if (op == kOps.end() || !IsWorthUnrolling(terms, shape, folded, value)) return std::nullopt;
  std::optional<TermId> total;
  for (int64_t i = 0; i < CountAlong(shape, folded).constant(); ++i) {
    const Point digits = terms.Digits(i, Restrict(shape, folded));
    Substitution element;
    for (size_t slot = 0; slot < shape.size(); ++slot) {
      if ((folded & AxisBit(slot)) != 0) element.axes[slot] = digits[slot];
    }
    const TermId next = Rewriter(terms, element)(value);
    total = total ? terms.Apply(op->second, {*total, next}) : next;
  }
  return total;
}

// A sum of `select(i == position, x, 0)` along i is x at that position, as in a loss's gradient.
std::optional<TermId> OneHotSum(Terms& terms, const Shape& shape, int slot, TermId value) {
  const Term& term = terms[value];
  if (term.kind == TermKind::kCast && term.dtype != kBool) {
    const std::optional<TermId> sum = OneHotSum(terms, shape, slot, term.operands[0]);
    return sum ? std::optional(terms.Cast(*sum, term.dtype)) : std::nullopt;
  }
  if (term.kind != TermKind::kSelect) return std::nullopt;
  const Term& condition = terms[term.operands[0]];
  if (condition.kind != TermKind::kApply || condition.op != Op::kEqual ||
      term.operands[2] != terms.Constant(term.dtype, int64_t{0})) {
    return std::nullopt;
  }
  const TermId axis = terms.ValueOf(terms.Axis(slot, shape[slot]));
  const TermId position = condition.operands[condition.operands[0] == axis ? 1 : 0];
  if (std::ranges::count(condition.operands, axis) == 0 ||
      (terms.AxesOf(position) & AxisBit(slot)) != 0 ||
      !terms.Find(term.operands, TermKind::kCheck).empty()) {
    return std::nullopt;
  }
  const TermId is_within =
      terms.And(terms.Apply(Op::kGe, {position, terms.Constant(kI64, int64_t{0})}),
                terms.Apply(Op::kLt, {position, terms.ValueOf(shape[slot])}));
  Rewriter there(terms, {.axes = {{slot, terms.Clamp(position, shape[slot])}}, .guard = is_within});
  return terms.Select(is_within, there(term.operands[1]), term.operands[2]);
}

}  // namespace

Tensor Lowering::Fill(const TensorType& type, const Number& value) {
  const DType dtype = ComponentType(type.dtype);
  Tensor tensor{type.shape, {Widened(terms.Constant(dtype, value))}};
  if (IsComplex(type.dtype)) tensor.parts.push_back(terms.Constant(dtype, 0.0));
  return tensor;
}

Tensor Lowering::Read(BufferId buffer, const TensorType& type, const Shape& strides) {
  if (ElementCount(type.shape) == 0) return Fill(type, int64_t{0});
  const int parts = IsComplex(type.dtype) ? 2 : 1;
  const Index offset =
      Dot(terms.Axes(type.shape), strides.empty() ? DenseStrides(type.shape) : strides) * parts;
  Tensor tensor{type.shape};
  for (int part = 0; part < parts; ++part) {
    tensor.parts.push_back(LoadFrom({buffer, offset + part}));
  }
  return tensor;
}

void Lowering::Write(const Tensor& tensor, BufferId output, DType dtype) {
  if (ElementCount(tensor.shape) == 0) return;
  const int parts = tensor.parts.size();
  const Index offset = DenseOffset(terms, tensor.shape) * parts;
  Stage stage{.shape = tensor.shape};
  for (int part = 0; part < parts; ++part) {
    stage.values.push_back(terms.Cast(tensor.parts[part], ComponentType(dtype)));
    stage.stores.push_back({output, offset + part});
  }
  const Term& value = terms[stage.values[0]];
  const auto is_in_place = [&](int part) {
    return stage.values[part] == terms.Load(value.id, value.dtype, offset + part);
  };
  const bool is_whole_temporary = value.kind == TermKind::kLoad && is_in_place(0) &&
                                  is_in_place(parts - 1) && !plan.IsInput(value.id) &&
                                  !plan.IsOutput(value.id) &&
                                  plan.ElementsOf(value.id) == plan.ElementsOf(output);
  if (is_whole_temporary) {
    plan.MoveInto(value.id, output);
  } else {
    Emit(std::move(stage));
  }
}

Tensor Lowering::Reindex(const Tensor& x, const Shape& shape, const Point& source, TermId guard) {
  Substitution substitution = Substitution::Of(source);
  substitution.guard = ElementCount(shape) == 0 ? Terms::kFalse : guard;
  Rewriter rewrite(terms, std::move(substitution));
  Tensor result{shape};
  for (const TermId part : x.parts) result.parts.push_back(rewrite(part));
  return result;
}

Tensor Lowering::Reshape(const Tensor& x, const Shape& shape) {
  if (shape == x.shape) return x;
  const Point source = terms.Digits(DenseOffset(terms, shape), x.shape);
  // Each reshape of a permuted tensor multiplies the weights of its indices, so a series of them
  // goes through memory before those overflow.
  constexpr double kSafeWeight = 0x1p40;
  const auto is_safe = [&] {
    try {
      const double weight = LargestWeight(terms, Reindex(x, shape, source));
      return weight <= kSafeWeight || weight <= LargestWeight(terms, x);
    } catch (const Error&) {
      return false;
    }
  };
  const bool has_divisions = !terms.Find(x.parts, TermKind::kQuotient).empty();
  return Reindex(!has_divisions || is_safe() ? x : Materialize(x), shape, source);
}

Tensor Lowering::Repeated(const Tensor& x, const Extent& uses) {
  return IsWorthStoringToRepeat(terms, plan, x.parts, x.shape.size(), uses) ? Materialize(x) : x;
}

Tensor Lowering::Broadcast(const Tensor& x, const Shape& shape) {
  if (shape == x.shape) return x;
  const Extent uses = DivideExactly(ElementCount(shape), ElementCount(x.shape)).value_or(0);
  const Point point = terms.Axes(shape);
  return Reindex(Repeated(x, uses), shape, {point.end() - x.shape.size(), point.end()});
}

Tensor Lowering::Select(TermId condition, const Tensor& then, const Tensor& otherwise) {
  Tensor result{then.shape};
  for (size_t part = 0; part < then.parts.size(); ++part) {
    result.parts.push_back(terms.Select(condition, then.parts[part], otherwise.parts[part]));
  }
  return result;
}

TermId Lowering::Round(TermId value, DType dtype) { return Widened(terms.Cast(value, dtype)); }

TermId Lowering::Count(const Extent& extent, DType dtype) {
  return Round(terms.ValueOf(extent), dtype);
}

TermId Lowering::Widened(TermId value) {
  return terms.Cast(value, ComputeType(terms[value].dtype));
}

AxisSet Lowering::AxesOf(std::span<const TermId> values) const {
  AxisSet axes = 0;
  for (const TermId value : values) axes |= terms.AxesOf(value);
  return axes;
}

Store Lowering::Allocate(DType dtype, const Shape& shape, AxisSet axes) {
  Extent count = ElementCount(shape);
  Index offset = DenseOffset(terms, shape);
  if ((axes & AxisBit(kTimeSlot)) != 0) {
    offset = offset + terms.Axis(kTimeSlot, steps) * count;
    count *= steps;
  }
  return {plan.AddTemporary(dtype, count), offset};
}

TermId Lowering::LoadFrom(const Store& store) {
  return Widened(terms.Load(store.buffer, plan.ElementType(store.buffer), store.offset));
}

Tensor Lowering::Materialize(const Tensor& x) {
  const auto [entry, is_new] = materialized_.try_emplace(x.parts);
  if (is_new) {
    // Whatever the shape around it, a term varies only along the axes that it names.
    const AxisSet axes = AxesOf(x.parts);
    Stage stage{.shape = Restrict(x.shape, axes)};
    for (const TermId part : x.parts) {
      stage.values.push_back(Narrowest(terms, part));
      stage.stores.push_back(Allocate(terms[Narrowest(terms, part)].dtype, stage.shape, axes));
      entry->second.push_back(LoadFrom(stage.stores.back()));
    }
    Emit(std::move(stage));
  }
  return {x.shape, entry->second};
}

Tensor Lowering::MaterializeAsRead(const Tensor& x) {
  const std::vector<TermId> loads = terms.Find(x.parts, TermKind::kLoad);
  if (loads.empty()) return Materialize(x);
  const TermId largest = std::ranges::max(
      loads, {}, [&](TermId load) { return Nominal(plan.ElementsOf(terms[load].id)); });
  std::vector<int> order(x.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int slot) {
    const Extent stride = StrideAlong(terms, terms[largest].index, slot).value_or(0);
    return stride == 0 ? HUGE_VAL : std::abs(Nominal(stride));
  });
  return MaterializeInOrder(x, order);
}

Tensor Lowering::MaterializeInOrder(const Tensor& x, std::span<const int> order) {
  Shape shape;
  Point there(order.size());
  Point back;
  for (const int slot : order) {
    there[slot] = terms.Axis(shape.size(), x.shape[slot]);
    back.push_back(terms.Axis(slot, x.shape[slot]));
    shape.push_back(x.shape[slot]);
  }
  return Reindex(Materialize(Reindex(x, shape, there)), x.shape, back);
}

std::vector<TermId> Lowering::Fold(const Shape& shape, AxisSet folded, Monoid monoid,
                                   std::vector<TermId> values) {
  if (CountAlong(shape, folded) == 1) return values;
  if (monoid == Monoid::kAdd && values.size() == 1 && std::has_single_bit(folded) &&
      std::countr_zero(folded) < std::ssize(shape) && CountAlong(shape, folded) != 0) {
    if (const auto sum = OneHotSum(terms, shape, std::countr_zero(folded), values[0]))
      return {*sum};
  }
  if (const auto total = UnrolledFold(terms, shape, folded, monoid, values[0])) return {*total};
  Stage stage{.kind = Stage::Kind::kFold, .shape = shape, .folded = folded, .monoid = monoid};
  std::vector<TermId> results;
  for (const TermId value : values) {
    stage.totals.push_back(Allocate(terms[value].dtype, Restrict(shape, ~folded), AxesOf(values)));
    results.push_back(LoadFrom(stage.totals.back()));
  }
  stage.values = std::move(values);
  Emit(std::move(stage));
  return results;
}

void Lowering::Emit(Stage stage) {
  if ((AxesOf(stage.Roots()) & AxisBit(kTimeSlot)) != 0) {
    stage.shape.insert(stage.shape.begin(), steps);
    const Point point = terms.Axes(stage.shape);
    Substitution shift = Substitution::Of({point.begin() + 1, point.end()});
    shift.axes[kTimeSlot] = point[0];
    Rewriter rewrite(terms, std::move(shift));
    stage.Rewrite(rewrite);
    stage.folded = (stage.folded & ~AxisBit(kTimeSlot)) << 1 | stage.folded >> kTimeSlot;
  }
  stage.origin = origin;
  if (CountAlong(stage.shape, ~stage.folded) != 0) {
    sections.back().stages.push_back(std::move(stage));
  }
}

}  // namespace kiln
