#include "kiln/codegen/fusion/binding.h"

#include <algorithm>
#include <utility>

namespace kiln {
namespace {

using Slots = std::vector<int>;  // Outermost first.

// The slots in `axes` whose extent is not 1.
Slots SlotsIn(const Shape& shape, AxisSet axes) {
  Slots slots;
  for (size_t slot = 0; slot < shape.size(); ++slot) {
    if ((axes & AxisBit(slot)) != 0 && shape[slot] != 1) slots.push_back(slot);
  }
  return slots;
}

AxisSet SetOf(const Slots& slots) {
  AxisSet axes = 0;
  for (const int slot : slots) axes |= AxisBit(slot);
  return axes;
}

Shape Extents(const Shape& shape, const Slots& slots) {
  Shape extents;
  for (const int slot : slots) extents.push_back(shape[slot]);
  return extents;
}

// Makes the slots count through `position` in row-major order.
void Spread(Terms& terms, const Index& position, const Shape& shape, const Slots& slots,
            Point& point) {
  const Point digits = terms.Digits(position, Extents(shape, slots));
  for (size_t i = 0; i < slots.size(); ++i) point[slots[i]] = digits[i];
}

// The order of axes in which an offset counts 0, 1, 2, ..., if there is one.
std::optional<Slots> DenseOrder(const Terms& terms, const Index& offset) {
  if (offset.constant != 0) return std::nullopt;
  Slots slots;
  Extent stride = 1;
  while (slots.size() < offset.addends.size()) {
    const auto next = std::ranges::find(offset.addends, stride, &Index::Addend::weight);
    if (next == offset.addends.end() || terms[next->atom].kind != TermKind::kAxis) {
      return std::nullopt;
    }
    slots.insert(slots.begin(), terms[next->atom].id);
    stride *= terms[next->atom].extent;
  }
  return slots;
}

struct DenseAccess {
  std::optional<BufferId> buffer;
  Slots order;
};

// The stage's accesses that cover a buffer once, those with the most axes first.
std::vector<DenseAccess> DenseAccesses(const Terms& terms, const Stage& stage) {
  std::vector<Store> accesses;
  for (const TermId load : terms.Find(stage.values, TermKind::kLoad)) {
    accesses.push_back({static_cast<BufferId>(terms[load].id), terms[load].index});
  }
  const std::vector<Store> writes = stage.Writes();
  accesses.insert(accesses.end(), writes.begin(), writes.end());
  std::vector<DenseAccess> dense;
  for (const Store& access : accesses) {
    if (auto order = DenseOrder(terms, access.offset)) {
      dense.push_back({access.buffer, *std::move(order)});
    }
  }
  std::ranges::stable_sort(dense, std::greater(),
                           [](const DenseAccess& access) { return access.order.size(); });
  return dense;
}

bool SplitOneAxis(Terms& terms, Stage& stage) {
  for (const TermId id : terms.Find(stage.Roots(), TermKind::kQuotient)) {
    const Term& quotient = terms[id];
    const TermId atom = quotient.index.addends.empty() ? id : quotient.index.addends[0].atom;
    if (quotient.index != Index::Atom(atom) || terms[atom].kind != TermKind::kAxis) continue;
    const int slot = terms[atom].id;
    const bool is_folded = (stage.folded & AxisBit(slot)) != 0;
    const std::optional<Extent> outer = DivideExactly(stage.shape[slot], quotient.extent);
    if (!outer || !outer->IsNonNegative() || (is_folded && stage.IsOrdered())) continue;

    stage.shape[slot] = quotient.extent;
    stage.shape.insert(stage.shape.begin() + slot, *outer);
    Point point = terms.Axes(stage.shape);
    point[slot + 1] = point[slot] * quotient.extent + point[slot + 1];
    point.erase(point.begin() + slot);
    Rewriter rewrite(terms, Substitution::Of(point));
    stage.Rewrite(rewrite);
    const AxisSet before = AxisBit(slot) - 1;
    stage.folded = (stage.folded & (before | AxisBit(slot))) | (stage.folded & ~before) << 1;
    return true;
  }
  return false;
}

}  // namespace

Stage SplitDividedAxes(Terms& terms, Stage stage) {
  constexpr size_t kMostAxes = 14;
  if (stage.kind == Stage::Kind::kCustom) return stage;
  while (stage.shape.size() < kMostAxes && SplitOneAxis(terms, stage)) {
  }
  return stage;
}

Frame::Frame(Terms& terms, const Stage& seed)
    : terms_(&terms), is_of_maps_(seed.kind == Stage::Kind::kMap) {
  // A fold may visit its axes in any order, so it takes that of the memory it reads.
  const Slots all = SlotsIn(seed.shape, ~AxisSet{0});
  Slots order = all;
  if (seed.kind != Stage::Kind::kMap && seed.kind != Stage::Kind::kCustom) {
    const std::vector<DenseAccess> accesses = DenseAccesses(terms, seed);
    if (!accesses.empty() && accesses[0].order.size() == all.size()) order = accesses[0].order;
  }
  Slots row_slots;
  Slots column_slots;
  for (const int slot : order) {
    ((seed.folded & AxisBit(slot)) != 0 ? column_slots : row_slots).push_back(slot);
  }
  row_shape_ = Extents(seed.shape, row_slots);
  rows_ = ElementCount(row_shape_);

  auto& [point, columns] = seed_binding_;
  point.resize(seed.shape.size());
  columns = ElementCount(Extents(seed.shape, column_slots));
  const Index row = terms.Axis(kRowSlot, rows_);
  Spread(terms, row, seed.shape, row_slots, point);
  Spread(terms, terms.Axis(kColumnSlot, columns), seed.shape, column_slots, point);

  walks_.push_back({std::nullopt, Dot(point, DenseStrides(seed.shape)), columns});
  if (columns != 1) walks_.push_back({std::nullopt, row, 1});
  Remember(seed, seed_binding_);
}

void Frame::Remember(const Stage& stage, const Binding& binding) {
  const Extent all = ElementCount(stage.shape);
  for (const auto& [buffer, order] : DenseAccesses(*terms_, stage)) {
    if (std::ranges::find(walks_, buffer, &Walk::buffer) != walks_.end()) continue;
    const Shape extents = Extents(stage.shape, order);
    Point digits;
    for (const int slot : order) digits.push_back(binding.point[slot]);
    const Index position = Dot(digits, DenseStrides(extents));
    if (ElementCount(extents) == all) {
      walks_.push_back({buffer, position, binding.columns});
    } else if (ElementCount(extents) == rows_ &&
               (terms_->AxesOf(position) & AxisBit(kColumnSlot)) == 0) {
      walks_.push_back({buffer, position, 1});
    }
  }
}

std::vector<Binding> Frame::BindingsFor(const Stage& stage) const {
  // With no buffer in common, the stage's own order is the best guess.
  std::vector<DenseAccess> accesses = DenseAccesses(*terms_, stage);
  const Slots all = SlotsIn(stage.shape, ~AxisSet{0});
  // Among maps it is the first choice, since it keeps the stores in order.
  if (is_of_maps_) accesses.insert(accesses.begin(), {std::nullopt, all});
  if (stage.folded != 0) accesses.push_back({std::nullopt, SlotsIn(stage.shape, ~stage.folded)});
  for (size_t count = all.size() + 1; count-- > 0;) {
    accesses.push_back({std::nullopt, {all.begin(), all.begin() + count}});
  }
  std::ranges::stable_sort(accesses, std::greater(),
                           [](const DenseAccess& access) { return access.order.size(); });

  std::vector<Binding> bindings;
  for (const auto& [buffer, order] : accesses) {
    const Slots rest = SlotsIn(stage.shape, ~SetOf(order));
    const Extent count = ElementCount(Extents(stage.shape, order));
    for (const Walk& walk : walks_) {
      if (walk.buffer != buffer || count != rows_ * walk.columns) continue;
      if (walk.columns != 1 && !rest.empty()) continue;
      Binding binding{Point(stage.shape.size()),
                      walk.columns * ElementCount(Extents(stage.shape, rest))};
      Spread(*terms_, walk.position, stage.shape, order, binding.point);
      Spread(*terms_, terms_->Axis(kColumnSlot, binding.columns), stage.shape, rest, binding.point);
      if (std::ranges::find(bindings, binding) == bindings.end()) bindings.push_back(binding);
    }
  }
  return bindings;
}

std::optional<Stage> Frame::Apply(const Stage& stage, const Binding& binding) const {
  Stage bound = stage;
  bound.shape = {rows_, binding.columns};
  if (stage.kind != Stage::Kind::kMap) {
    const Slots kept = SlotsIn(stage.shape, ~stage.folded);
    const Slots folded = SlotsIn(stage.shape, stage.folded);
    AxisSet kept_axes = 0;
    for (const int slot : kept) kept_axes |= terms_->AxesOf(binding.point[slot]);
    const auto keeps_only = [&](int slot) {
      return (kept_axes & ~AxisBit(slot)) == 0 &&
             ElementCount(Extents(stage.shape, kept)) == bound.shape[slot];
    };
    const bool is_in_order =
        folded.empty() || binding.point[folded[0]] == terms_->Axis(kColumnSlot, binding.columns);
    if (keeps_only(kRowSlot) && (!stage.IsOrdered() || is_in_order)) {
      bound.folded = AxisBit(kColumnSlot);
    } else if (keeps_only(kColumnSlot) && !stage.IsOrdered()) {
      bound.folded = AxisBit(kRowSlot);
    } else {
      return std::nullopt;
    }
  }
  Rewriter rewrite(*terms_, Substitution::Of(binding.point));
  bound.Rewrite(rewrite);
  return bound;
}

}  // namespace kiln
