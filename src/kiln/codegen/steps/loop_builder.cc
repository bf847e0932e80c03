#include "kiln/codegen/steps/loop_builder.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <memory>
#include <tuple>
#include <utility>

#include "kiln/codegen/choose/storing.h"

namespace kiln::steps {
namespace {

using enum Stage::Kind;

bool Covers(AxisSet axes, AxisSet side) { return side != 0 && (side & ~axes) == 0; }

// Whether one of the member's own axes runs through some of these axes, and others too.
bool Straddles(const Terms& terms, const StepMember& member, AxisSet axes) {
  return std::ranges::any_of(member.point, [&](const Index& position) {
    return (terms.AxesOf(position) & axes) != 0 && (terms.AxesOf(position) & ~axes) != 0;
  });
}

// Parts the state's axes into rows, columns and groups. A fold leaves less in memory, and a load is
// shared by more elements, the longer a side is that it lacks.
std::optional<BySide<AxisSet>> ChooseSides(const Terms& terms, const Shape& shape,
                                           std::span<const StepMember* const> members) {
  const AxisSet all = AxesIn(shape) & ~AxisBit(0);
  std::vector<AxisSet> lacked;
  std::vector<const StepMember*> folds;
  std::vector<TermId> values;
  for (const StepMember* member : members) {
    if (member->bound.kind == kFold) folds.push_back(member);
    values.insert(values.end(), member->bound.values.begin(), member->bound.values.end());
  }
  for (const TermId load : terms.Find(values, TermKind::kLoad)) {
    if ((terms.AxesOf(load) & AxisBit(0)) != 0) lacked.push_back(all & ~terms.AxesOf(load));
  }
  const auto size = [&](AxisSet axes) { return Nominal(CountAlong(shape, axes)); };
  const auto cost_of = [&](const BySide<AxisSet>& sides) {
    constexpr double kUsualBlock = 64;
    const auto share = [&](AxisSet axes, double otherwise) {
      for (const int side : kSides) {
        if (!Covers(axes, sides[side])) continue;
        otherwise = std::min(otherwise, 1 / std::clamp(size(sides[side]), 1.0, kUsualBlock));
      }
      return otherwise;
    };
    double cost = 0;
    for (const AxisSet axes : lacked) cost += share(axes, 1);
    for (const StepMember* fold : folds) {
      const AxisSet axes = fold->bound.folded;
      if (fold->is_shared && axes != sides.columns) return HUGE_VAL;
      for (const int side : kSides) {
        if (Covers(axes, sides[side]) && Straddles(terms, *fold, sides[side])) return HUGE_VAL;
      }
      const double part = share(axes, (axes & AxisBit(0)) != 0 ? 1 / kUsualBlock : HUGE_VAL);
      cost += axes == sides.rows || axes == sides.columns ? part : 2 * part;
    }
    return cost;
  };
  std::optional<BySide<AxisSet>> best;
  std::tuple<double, double, int64_t> lowest{HUGE_VAL, -HUGE_VAL, 0};
  for (AxisSet columns = all; columns != 0; columns = (columns - 1) & all) {
    const AxisSet others = all & ~columns;
    for (AxisSet rows = others;; rows = (rows - 1) & others) {
      // Among equals, the most elements in a matrix, and the last axis in the columns.
      const std::tuple rank{cost_of({rows, columns}), -size(rows | columns), -int64_t{columns}};
      if (rank < lowest) std::tie(lowest, best) = std::pair(rank, BySide<AxisSet>{rows, columns});
      if (rows == 0) break;
    }
  }
  return best;
}

// It changes nothing that it is combined with. -0 alone does so for a sum.
TermId IdentityOf(Terms& terms, Monoid monoid, DType dtype) {
  return terms.Constant(dtype, monoid == Monoid::kMul ? 1.0 : IsFloat(dtype) ? -0.0 : 0.0);
}

}  // namespace

std::optional<LoopBuilder> LoopBuilder::Make(Terms& terms, PlanBuilder& plan, const Shape& shape,
                                             std::span<const StepMember* const> members,
                                             const std::set<BufferId>& wanted) {
  const std::optional<BySide<AxisSet>> sides = ChooseSides(terms, shape, members);
  if (!sides) return std::nullopt;
  LoopBuilder builder(terms, plan);
  builder.Flatten(shape, *sides);
  Loop& loop = builder.loop_;
  for (const StepMember* member : members) {
    const Stage& stage = member->bound;
    if (stage.kind == kRecurrence) builder.AddRecurrence(stage, wanted);
    if (stage.kind == kFold && !builder.AddFold(*member, wanted)) return std::nullopt;
    for (size_t i = 0; stage.kind == kMap && i < stage.values.size(); ++i) {
      if (!wanted.contains(stage.stores[i].buffer)) continue;
      loop.outputs.push_back({builder.Flat(stage.values[i]), builder.Flat(stage.stores[i])});
    }
  }
  loop = loop.Pruned(terms);
  const std::optional<Tiling> tiling = ChooseTiling(terms, plan, loop);
  if (!tiling) return std::nullopt;
  builder.tiling_ = *tiling;

  for (const auto& [number, fold] : builder.unplaced_) {
    Loop::Output& output = loop.outputs[number];
    const int side = std::countr_zero(output.folded);
    if (side == kTime) {
      output.store = builder.PlaceTotals(*fold, AxisBit(0), 1, 0);
      continue;
    }
    const int block = tiling->block(side);
    const Index part = terms.FloorDiv(terms.Axis(side, loop.shape[side]), block);
    output.store =
        builder.PlaceTotals(*fold, (*sides)[side], plan.CeilDiv(loop.shape[side], block), part);
    const Store& total = fold->bound.totals[0];
    if (output.store.buffer != total.buffer) continue;
    builder.totals_[total.buffer] = output.value;
    builder.whole_totals_[side][total.buffer] = total.offset;
  }
  return builder;
}

void LoopBuilder::Flatten(const Shape& shape, const BySide<AxisSet>& sides) {
  sides_ = sides;
  point_.resize(shape.size());
  const AxisSet groups = AxesIn(shape) & ~(AxisBit(0) | sides.rows | sides.columns);
  for (const AxisSet axes : {AxisBit(0), groups, sides.rows, sides.columns}) {
    const Index flat = terms_->Axis(loop_.shape.size(), CountAlong(shape, axes));
    loop_.shape.push_back(CountAlong(shape, axes));
    const Point digits = terms_->Digits(flat, Restrict(shape, axes));
    for (size_t slot = 0; slot < shape.size(); ++slot) point_[slot] = point_[slot] + digits[slot];
  }
}

template <typename T>
T LoopBuilder::Flat(const T& in_family_axes) const {
  Rewriter rewrite(*terms_, Substitution::Of(point_));
  if constexpr (std::is_same_v<T, Store>) {
    return {in_family_axes.buffer, rewrite(in_family_axes.offset)};
  } else {
    return rewrite(in_family_axes);
  }
}

TermId LoopBuilder::ResultOf(BufferId name, DType dtype, AxisSet folded) const {
  return terms_->Result(name, dtype, DenseOffset(*terms_, Restrict(loop_.shape, ~folded)));
}

void LoopBuilder::AddRecurrence(const Stage& stage, const std::set<BufferId>& wanted) {
  for (size_t i = 0; i < stage.values.size(); ++i) {
    const BufferId name = stage.stores[i].buffer;
    const DType dtype = plan_->ElementType(name);
    loop_.carries.push_back({name, Flat(stage.initial[i]), Flat(stage.values[i]), stage.reverse});
    if (wanted.contains(name)) {
      loop_.outputs.push_back({ResultOf(name, dtype, 0), Flat(stage.stores[i])});
    }
    if (wanted.contains(stage.totals[i].buffer)) {
      const AxisSet time = AxisBit(kTime);
      loop_.outputs.push_back({ResultOf(name, dtype, time), Flat(stage.totals[i]), time});
    }
  }
}

bool LoopBuilder::AddFold(const StepMember& member, const std::set<BufferId>& wanted) {
  const Stage& stage = member.bound;
  const BufferId total = stage.totals[0].buffer;
  const DType dtype = plan_->ElementType(total);
  Loop::Fold fold{total,
                  stage.monoid,
                  Flat(stage.values[0]),
                  kColumns,
                  member.is_shared,
                  stage.reverse,
                  member.contracts && stage.monoid == Monoid::kAdd && IsFloat(dtype)};
  if (member.is_shared) loop_.folds.push_back(fold);
  if (!wanted.contains(total)) return true;
  if (member.is_shared) {
    // Every column has the total, so their maximum takes it to memory with the same bits.
    fold = {plan_->AddTemporary(dtype, 0), Monoid::kMax, ResultOf(total, dtype, AxisBit(kColumns)),
            kColumns};
  }
  unplaced_[loop_.outputs.size()] = &member;
  const bool has_rows = Covers(stage.folded, sides_.rows);
  const bool has_columns = Covers(stage.folded, sides_.columns);
  if (!has_rows && !has_columns) {
    // It folds the steps, so each element can carry its own total.
    const bool is_plain = stage.monoid == Monoid::kAdd || stage.monoid == Monoid::kMul;
    if (!is_plain || Straddles(*terms_, member, AxisBit(0))) return false;
    const BufferId name = plan_->AddTemporary(dtype, 0);
    const Op op = stage.monoid == Monoid::kAdd ? Op::kAdd : Op::kMul;
    const TermId next = terms_->Apply(op, {ResultOf(name, dtype, 0), fold.value});
    loop_.carries.push_back(
        {name, IdentityOf(*terms_, stage.monoid, dtype), next, loop_.IsTwoWay()});
    loop_.outputs.push_back({ResultOf(name, dtype, AxisBit(kTime)), {}, AxisBit(kTime)});
    return true;
  }
  if (!has_columns || (has_rows && Nominal(loop_.shape[kRows]) > Nominal(loop_.shape[kColumns]))) {
    fold.side = kRows;
  }
  auto equal = std::ranges::find_if(loop_.folds, [&](const Loop::Fold& other) {
    return !other.is_shared && std::tie(other.monoid, other.value, other.side, other.contracts) ==
                                   std::tie(fold.monoid, fold.value, fold.side, fold.contracts);
  });
  if (equal == loop_.folds.end()) equal = loop_.folds.insert(equal, fold);
  const AxisSet side = AxisBit(fold.side);
  loop_.outputs.push_back({ResultOf(equal->name, dtype, side), {}, side});
  return true;
}

// Where the loop puts a fold's totals along some of the family's axes. If those are not the whole
// of it, a further fold combines them.
Store LoopBuilder::PlaceTotals(const StepMember& fold, AxisSet folded, const Extent& parts,
                               const Index& part) {
  Stage rest = fold.own;
  Point point;
  size_t parts_slot = 0;
  for (size_t slot = 0; slot < fold.point.size(); ++slot) {
    point.push_back(Flat(fold.point[slot]));
    if ((terms_->AxesOf(fold.point[slot]) & folded) == 0) continue;
    rest.shape[slot] = 1;
    parts_slot = slot;
  }
  if (parts == 1 && CountAlong(rest.shape, rest.folded) == 1) return Flat(fold.bound.totals[0]);
  const Extent count = ElementCount(rest.shape);
  const Index within = DenseOffset(*terms_, rest.shape);
  const DType dtype = plan_->ElementType(rest.totals[0].buffer);
  const BufferId buffer = plan_->AddTemporary(dtype, parts * count);
  rest.shape[parts_slot] = parts;
  rest.values = {terms_->Load(buffer, dtype, terms_->Axis(parts_slot, parts) * count + within)};
  rest_.push_back(std::move(rest));
  return {buffer, part * count + Rewriter(*terms_, Substitution::Of(point))(within)};
}

bool LoopBuilder::TryFollower(const StepMember& follower, int side) {
  const Stage& stage = follower.bound;
  if (stage.kind == kFold &&
      ((stage.folded & AxisBit(0)) == 0 || Straddles(*terms_, follower, AxisBit(0)))) {
    return false;
  }
  std::vector<TermId> grown = followers_;
  Substitution names;
  for (const TermId result : terms_->Find(stage.values, TermKind::kResult)) {
    names.terms[Flat(result)] = totals_.at((*terms_)[result].id);
  }
  Rewriter rename(*terms_, std::move(names));
  for (const TermId value : stage.values) grown.push_back(rename(Flat(value)));
  if (IsTooLargeToInline(*terms_, grown)) return false;
  const std::span values = std::span(grown).subspan(followers_.size());
  if (stage.kind == kFold) {
    const Extent& steps = loop_.shape[kTime];
    const Index part = terms_->Mod(terms_->Axis(kTime, steps), tiling_.span);
    const Store store = PlaceTotals(follower, AxisBit(0), plan_->Min(steps, tiling_.span), part);
    loop_.outputs.push_back({values[0], store, AxisBit(side) | AxisBit(kTime), stage.monoid});
  }
  for (size_t i = 0; i < stage.stores.size(); ++i) {
    loop_.outputs.push_back({values[i], Flat(stage.stores[i]), AxisBit(side)});
  }
  followers_ = std::move(grown);
  return true;
}

std::vector<Stage> LoopBuilder::Finish(ValueId origin, std::vector<Stage> cycle) && {
  const auto algorithm = std::make_shared<LoopAlgorithm>();
  Stage stage{.kind = kCustom, .shape = loop_.shape, .origin = origin, .algorithm = algorithm};
  for (const Loop::Output& output : loop_.outputs) {
    stage.values.push_back(output.value);
    stage.totals.push_back(output.store);
  }
  for (const Loop::Carry& carry : loop_.carries) {
    stage.values.push_back(carry.next);
    stage.initial.push_back(carry.initial);
  }
  for (const Loop::Fold& fold : loop_.folds) stage.values.push_back(fold.value);
  algorithm->loop = std::move(loop_);
  algorithm->tiling = tiling_;
  algorithm->cycle = std::move(cycle);
  rest_.insert(rest_.begin(), std::move(stage));
  return std::move(rest_);
}

}  // namespace kiln::steps
