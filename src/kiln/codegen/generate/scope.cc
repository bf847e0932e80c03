#include "kiln/codegen/generate/scope.h"

#include <algorithm>
#include <bit>

#include "kiln/base/error.h"

namespace kiln {

using ir::Value;

namespace {

// Tighter than the index's range, since a launch can divide by a symbol.
Extent MagnitudeAtLaunch(const Terms& terms, PlanBuilder& plan, const Index& index) {
  Extent sum = Magnitude(index.constant);
  for (const auto& [atom, weight] : index.addends) {
    const Term& term = terms[atom];
    const Extent largest =
        term.kind == TermKind::kQuotient
            ? plan.CeilDiv(MagnitudeAtLaunch(terms, plan, term.index), term.extent)
            : Magnitude(term.extent);
    sum = plan.CappedSum(sum, Magnitude(weight) * largest);
  }
  return sum;
}

}  // namespace

Scope::Scope(KernelBuilder& builder, const Terms& terms, int lanes)
    : builder_(&builder), terms_(&terms), lanes_(lanes) {}

Scope Scope::Nested() const {
  Scope nested(*builder_, *terms_, lanes_);
  nested.parent_ = this;
  nested.bound_ = bound_;
  nested.positions_ = positions_;
  nested.active_ = active_;
  nested.lane_mask_ = lane_mask_;
  return nested;
}

void Scope::Bind(int slot, Value position, int64_t plus) {
  bound_ |= AxisBit(slot);
  positions_[slot] = {position, plus};
}

void Scope::BindChunk(Value chunk, int64_t plus, const std::optional<Extent>& length) {
  Bind(kChunkSlot, chunk, plus);
  bound_ |= AxisBit(kLaneSlot);
  if (!length) return;
  KeepWithin({}, builder_->Int(*length, CounterType(*length)), length->KnownFactor() % lanes_ == 0);
}

void Scope::KeepWithin(Value begin, Value end, bool is_whole_chunks) {
  const auto [chunk, plus] = positions_.at(kChunkSlot);
  const auto lanes_before = [&](Value position) {
    return position - (Convert(chunk, position.dtype()) + plus) * lanes_;
  };
  const Value lane = builder_->LaneIndex({kI32, lanes_});
  if (end && builder_->target().is_cuda()) Restrict(lanes_before(end) > 0);
  if (end && !is_whole_chunks) lane_mask_ = lane < Convert(Min(lanes_before(end), lanes_), kI32);
  if (begin) lane_mask_ = Both(lane_mask_, lane >= Convert(Max(lanes_before(begin), 0), kI32));
}

void Scope::Restrict(Value condition) { active_ = Both(active_, condition); }

Value Scope::Mask() const { return Both(active_, lane_mask_); }

DType Scope::CounterType(const Extent& extent) const {
  return builder_->target().is_cuda() && builder_->plan().IsNarrow(Magnitude(extent)) ? kI32 : kI64;
}

std::optional<Value> Scope::Find(TermId term) const {
  for (const Scope* scope = this; scope != nullptr; scope = scope->parent_) {
    if (const auto found = scope->values_.find(term); found != scope->values_.end()) {
      return found->second;
    }
  }
  return std::nullopt;
}

std::optional<Value> Scope::FindResult(BufferId buffer) const {
  for (const Scope* scope = this; scope != nullptr; scope = scope->parent_) {
    if (const auto found = scope->results_.find(buffer); found != scope->results_.end()) {
      return found->second;
    }
  }
  return std::nullopt;
}

Value Scope::operator()(TermId term) {
  if (const std::optional<Value> known = Find(term)) return *known;
  const Value value = Evaluate((*terms_)[term]);
  return values_[term] = value;
}

bool Scope::IsReady(TermId id, bool with_loads, std::unordered_map<TermId, bool>& known) const {
  if ((terms_->AxesOf(id) & ~bound_) != 0) return false;
  if (const auto found = known.find(id); found != known.end()) return found->second;
  const Term& term = (*terms_)[id];
  const auto is_ready = [&](TermId part) { return IsReady(part, with_loads, known); };
  const bool touches_memory = term.kind == TermKind::kLoad || term.kind == TermKind::kCheck;
  const bool ready =
      term.kind == TermKind::kResult
          ? FindResult(term.id).has_value()
          : (with_loads || !touches_memory) && std::ranges::all_of(term.operands, is_ready) &&
                std::ranges::all_of(term.index.addends, is_ready, &Index::Addend::atom);
  return known[id] = ready;
}

void Scope::Hoist(std::span<const TermId> roots, bool with_loads) {
  std::unordered_map<TermId, bool> known;
  terms_->Walk(roots, [&](TermId term) {
    if (!IsReady(term, with_loads, known)) return true;
    (*this)(term);
    return false;
  });
}

void Scope::Preload(std::span<const TermId> roots) {
  std::unordered_map<TermId, bool> known;
  for (const TermId load : terms_->Find(roots, TermKind::kLoad)) {
    if (IsReady(load, /*with_loads=*/true, known)) (*this)(load);
  }
}

// Arithmetic wraps, so only an index's own range decides its width, not that of its parts.
DType Scope::TypeOf(const Index& index, const std::optional<Extent>& span) const {
  const bool is_vector = (terms_->AxesOf(index) & AxisBit(kLaneSlot)) != 0;
  if (!is_vector && !builder_->target().is_cuda()) return kI64;
  PlanBuilder& plan = builder_->plan();
  const std::optional<Range> range = terms_->RangeOf(index);
  const bool is_constant = range && range->lowest.IsConstant() && range->highest.IsConstant();
  if (is_constant && plan.IsNarrow(Magnitude(range->lowest)) &&
      plan.IsNarrow(Magnitude(range->highest))) {
    return kI32;
  }
  if (span) return plan.IsNarrow(*span) ? kI32 : kI64;
  if (!range || is_constant || !plan.prefers_narrow_indices()) return kI64;
  return plan.IsNarrow(MagnitudeAtLaunch(*terms_, plan, index)) ? kI32 : kI64;
}

Value Scope::Sum(const Index& index, DType dtype) {
  // Outer axes come first, so that the sums which inner loops share are the same instructions.
  std::vector<Index::Addend> addends = index.addends;
  std::ranges::stable_sort(addends, {},
                           [&](const auto& addend) { return terms_->AxesOf(addend.atom); });
  Extent constant = index.constant;
  Value sum = builder_->Constant(dtype, int64_t{0});
  for (const auto& [atom, weight] : addends) {
    const Term& term = (*terms_)[atom];
    Value value;
    if (term.kind == TermKind::kAxis && term.id != kLaneSlot) {
      const Position& position = positions_.at(term.id);
      value = position.value;
      constant += weight * position.plus;
    } else {
      value = (*this)(atom);
    }
    sum = sum + Convert(value, dtype) * builder_->Int(weight, dtype);
  }
  return sum + builder_->Int(constant, dtype);
}

Value Scope::Quotient(const Term& term) {
  const DType dtype = TypeOf(term.index);
  const Value dividend = Sum(term.index, dtype);
  const std::optional<Range> range = terms_->RangeOf(term.index);
  if (range && range->lowest.IsNonNegative()) return builder_->Divide(dividend, term.extent);
  const Value sign = dividend >> (BitsOf(dtype) - 1);
  return builder_->Divide(dividend ^ sign, term.extent) ^ sign;
}

Value Scope::Apply(const Term& term, std::span<const Value> operands) {
  if (operands[0].dtype() != kBool) return ir::Elementwise(term.op, operands);
  if (term.op == Op::kBitNot) return ~operands[0];
  return term.op == Op::kBitAnd ? operands[0] & operands[1] : operands[0] | operands[1];
}

Value Scope::Evaluate(const Term& term) {
  KernelBuilder& b = *builder_;
  switch (term.kind) {
    case TermKind::kAxis:
      if (term.id == kLaneSlot) return b.LaneIndex({kI32, lanes_});
      return positions_.at(term.id).value + positions_.at(term.id).plus;
    case TermKind::kIteration:
      return b.Iteration();
    case TermKind::kQuotient:
      return Quotient(term);
    case TermKind::kConstant:
      if (IsFloat(term.dtype)) return b.Constant(term.dtype, std::bit_cast<double>(term.id));
      if (term.dtype == kBool) return b.Bits({kBool}, term.id);
      return Convert(b.Constant(kI64, term.id), term.dtype);
    case TermKind::kScalar:
      return b.Scalar(term.id, term.dtype);
    case TermKind::kIndex:
      return Convert(Sum(term.index, TypeOf(term.index)), kI64);
    case TermKind::kHolds:
      return Holds(term.index);
    case TermKind::kLoad:
      return Load(term.id, term.index, term.operands[0]);
    case TermKind::kResult:
      return FindResult(term.id).value();
    case TermKind::kRandom:
      return RandomWords(term);
    case TermKind::kCast:
      if (const Term& source = (*terms_)[term.operands[0]]; source.kind == TermKind::kIndex) {
        return Convert(Sum(source.index, TypeOf(source.index)), term.dtype);
      }
      break;
    default:
      break;
  }

  std::vector<Value> x;
  x.reserve(term.operands.size());
  for (const TermId operand : term.operands) x.push_back((*this)(operand));
  switch (term.kind) {
    case TermKind::kClamp: {
      const Value clamped = Max(Min(x[0], b.Int(term.extent) - 1), 0);
      const bool may_assume = b.target().is_cuda() || clamped.lanes() > 1;
      const bool is_narrow =
          (may_assume || term.extent.IsConstant()) && b.plan().IsNarrow(term.extent);
      return Convert(clamped, is_narrow ? kI32 : kI64);
    }
    case TermKind::kApply:
      return Apply(term, x);
    case TermKind::kComplex: {
      std::vector<ir::ComplexValue> numbers;
      for (size_t i = 0; i < x.size(); i += 2) numbers.push_back({x[i], x[i + 1]});
      return ComplexPart(term, numbers);
    }
    case TermKind::kPowI:
      return ir::PowI(x[0], term.id);
    case TermKind::kSoftExp:
      return ir::ExpOfNonPositive(x[0]);
    case TermKind::kMulAdd:
      return MulAdd(x[0], x[1], x[2]);
    case TermKind::kCast:
      return Convert(x[0], term.dtype);
    case TermKind::kSelect:
      return Select(x[0], x[1], x[2]);
    case TermKind::kCheck:
      b.FaultIf(Both(x[1], x[1].lanes() > 1 ? Mask() : active_), "an index is out of range");
      return x[0];
    default:
      Bug("unknown term");
  }
}

// Both parts come from one computation, which may branch, so the builder could not share it.
Value Scope::ComplexPart(const Term& term, std::span<const ir::ComplexValue> operands) {
  const auto [entry, is_new] = complex_.try_emplace({term.op, term.operands});
  if (is_new) entry->second = ir::ComplexElementwise(term.op, operands);
  return term.id == 0 ? entry->second.re : entry->second.im;
}

Value Scope::RandomWords(const Term& term) {
  Scope& value_of = *this;
  const std::vector<TermId>& x = term.operands;
  const ir::RandomState state{value_of(x[0]), value_of(x[1]), value_of(x[2])};
  const bool is_shared = state.seed.lanes() * state.offset.lanes() * state.stream.lanes() == 1;
  const std::optional<LaneWalk> walk = WalkOfLanes(*terms_, (*terms_)[x[3]].index);
  if (!is_shared || !walk || walk->stride != 1) return ir::RandomWords(state, value_of(x[3]));
  return ir::RandomRun(state, Sum(walk->start, kI64), lanes_, walk->start.KnownFactor() % 4 == 0);
}

// Comparing the lanes' constant offsets with one scalar is a single instruction on both targets.
Value Scope::Holds(const Index& index) {
  constexpr int64_t kFar = 1 << 20;
  const std::optional<LaneWalk> walk = WalkOfLanes(*terms_, index);
  if (!walk || walk->stride == 0 || std::abs(walk->stride) * lanes_ >= kFar) {
    return Sum(index, TypeOf(index)) >= 0;
  }
  Value start = Sum(walk->start, TypeOf(walk->start));
  if (start.dtype() == kI64) start = Convert(Max(Min(start, kFar), -kFar), kI32);
  return builder_->LaneIndex({kI32, lanes_}) * -walk->stride <= start;
}

}  // namespace kiln
