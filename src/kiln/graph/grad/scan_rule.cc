// A scan is differentiated in three stages. The forward scan runs again to stack the carry that
// enters each step. One scan over the reversed steps then carries the carry's adjoint, which is all
// that is sequential. Last, each other adjoint gets a scan of its own, since a scan has only one y.

#include <algorithm>
#include <optional>
#include <set>

#include "kiln/graph/analysis.h"
#include "kiln/graph/grad/sweep.h"

namespace kiln::grad {
namespace {

Shape RowShape(Value stack) { return {stack.shape().begin() + 1, stack.shape().end()}; }

class ScanRule {
 public:
  ScanRule(Value scan, Activity& activity)
      : graph_(scan.graph()),
        activity_(activity),
        node_(graph_.At(scan.id())),
        operands_(node_),
        init_(graph_, operands_.init),
        bound_(node_.attributes.bound) {}

  std::vector<std::pair<ValueId, Value>> Apply(const std::array<Adjoint, 2>& slots) {
    FindBody();
    ReverseSteps(slots[0]);
    std::vector<std::pair<ValueId, Value>> parts;
    std::optional<Value> next_adjoint;
    if (HasAdjoint(init_.dtype())) {
      const ops::ScanResult carried = CarryAdjoints(slots[1]);
      parts.emplace_back(init_.id(), carried.carry);
      next_adjoint = AddRows(carried.ys);
    }
    const std::map<ValueId, Adjoint> adjoints = StepAdjoints(next_adjoint);
    for (size_t i = 0; i < rows_.size(); ++i) {
      const auto found = adjoints.find(rows_[i].id());
      if (found != adjoints.end()) parts.emplace_back(operands_.xs[i], Stack(found->second, i));
    }
    for (const auto& [value, adjoint] : adjoints) {
      if (!graph_.InBody(value)) parts.emplace_back(value, Total(adjoint, {graph_, value}));
    }
    return parts;
  }

 private:
  void FindBody() {
    std::vector<ValueId> pending = {operands_.next, operands_.y};
    while (!pending.empty()) {
      const ValueId value = pending.back();
      pending.pop_back();
      if (!graph_.InBody(value) || !body_.insert(value).second) continue;
      const std::vector<ValueId>& operands = graph_.At(value).operands;
      pending.insert(pending.end(), operands.begin(), operands.end());
    }
  }

  // Makes the rows that the backward scans share, last step first.
  void ReverseSteps(const Adjoint& ys_adjoint) {
    if (operands_.stop) {
      const Value taken = Flip(Restack(Filled(init_, 1.0, kU8)), 0);
      // A step that was not taken repeats step 0, whose indices are known to be in range.
      steps_ = Where(taken, Flip(Positions(taken, 0), 0), 0);
      taken_ = AddRows(taken);
    }
    for (const ValueId x : operands_.xs)
      rows_.push_back(AddSteps({graph_, x}, activity_[x] && HasAdjoint(graph_.TypeOf(x).dtype)));
    const Value carries = Restack(Carry(init_));
    carry_ = AddSteps(carries, HasAdjoint(init_.dtype()));
    if (ys_adjoint.IsZero()) return;
    y_adjoint_ =
        AddSteps(ys_adjoint.Expand(Stacked(bound_, graph_.TypeOf(operands_.y).shape)), false);
  }

  // The adjoint of each step's `next`, and at the end that of `init`.
  ops::ScanResult CarryAdjoints(const Adjoint& last) {
    const Value start = OrZero(last, init_);
    const Value later = Carry(start);
    const Value earlier = OrZero(StepAdjoints(later)[carry_->id()], init_);
    return RunSteps(start, taken_ ? Where(*taken_, earlier, later) : earlier, later);
  }

  // Copies the body, and runs a reverse pass over the copy.
  std::map<ValueId, Adjoint> StepAdjoints(std::optional<Value> next_adjoint) {
    Sweep sweep(graph_, activity_, graph_.size());
    std::map<ValueId, ValueId> copies;
    const auto copy_of = [&](ValueId value) {
      return body_.contains(value) ? copies[value] : value;
    };
    for (const ValueId value : body_) {
      const Node& node = graph_.At(value);
      if (node.op == Op::kScanPlaceholder) {
        const bool is_carry = node.attributes.role == ScanRole::kCarry;
        copies[value] = (is_carry ? *carry_ : rows_[node.attributes.index]).id();
        continue;
      }
      std::vector<ValueId> operands = node.operands;
      std::ranges::transform(operands, operands.begin(), copy_of);
      const ValueId copy = copies[value] = graph_.AddNode(node.op, operands, SpecOf(node));
      SetActivity(copy, IsActive(graph_.At(copy), activity_));
    }
    if (next_adjoint) sweep.Add(copy_of(operands_.next), *next_adjoint);
    if (y_adjoint_) sweep.Add(copy_of(operands_.y), *y_adjoint_);
    return std::move(sweep).Run();
  }

  // The adjoint of xs[i], from that of its row.
  Value Stack(const Adjoint& adjoint, size_t i) {
    const Value row = IfTaken(adjoint.Expand(rows_[i].shape()));
    const Value unused = Full(row, 0.0, row.shape());
    Pads pads(row.rank() + 1);
    pads[0].second = graph_.TypeOf(operands_.xs[i]).shape[0] - bound_;
    const Value stack = Flip(RunSteps(unused, Carry(unused), row).ys, 0);
    return pads[0].second == 0 ? stack : Pad(stack, pads);
  }

  // The adjoint of a value from outside the body, summed over the steps.
  Value Total(const Adjoint& adjoint, Value outer) {
    const Value zero = OrZero({}, outer);
    const Value sum = Carry(zero) + IfTaken(adjoint.Evaluate());
    return ScanNode(zero, stacks_, bound_, {sum, sum}, ScanEmit::kFinal);
  }

  // The forward scan with another y.
  Value Restack(Value y) {
    std::vector<Value> xs;
    for (const ValueId x : operands_.xs) xs.emplace_back(graph_, x);
    ops::ScanStep step{{graph_, operands_.next}, y};
    if (operands_.stop) step.stop.emplace(graph_, *operands_.stop);
    return ScanNode(init_, xs, bound_, step);
  }

  ops::ScanResult RunSteps(Value init, Value next, Value y) {
    const Value scan = ScanNode(init, stacks_, bound_, {next, y});
    return {scan, ops::Apply(Op::kView, {scan}, {.slot = 1})};
  }

  Value AddSteps(Value stack, bool active) {
    const Value row = AddRows(steps_ ? IndexSelect(stack, *steps_, 0, OutOfBounds::kZero)
                                     : Flip(FirstRows(stack), 0));
    SetActivity(row.id(), active);
    return row;
  }

  Value AddRows(Value reversed) {
    stacks_.push_back(reversed);
    return ops::ScanPlaceholder(graph_, ScanRole::kElem, std::ssize(stacks_) - 1,
                                {reversed.dtype(), RowShape(reversed)});
  }

  Value Carry(Value init) { return ops::ScanPlaceholder(graph_, ScanRole::kCarry, 0, init.type()); }

  Value FirstRows(Value stack) const {
    return stack.shape()[0] == bound_ ? stack : Slice(stack, 0, 0, bound_);
  }

  Value IfTaken(Value adjoint) const { return taken_ ? Where(*taken_, adjoint, 0) : adjoint; }

  void SetActivity(ValueId value, bool active) {
    activity_.resize(graph_.size());
    activity_[value] = active;
  }

  GraphAssembler& graph_;
  Activity& activity_;
  const Node& node_;
  const ScanOperands operands_;
  const Value init_;
  const Extent& bound_;
  std::set<ValueId> body_;

  std::vector<Value> stacks_;   // The xs of the backward scans.
  std::optional<Value> steps_;  // With an early exit: the forward step behind each of their rows.
  // Placeholders for rows of `stacks_`.
  std::vector<Value> rows_;
  std::optional<Value> carry_;
  std::optional<Value> taken_;
  std::optional<Value> y_adjoint_;
};

}  // namespace

std::vector<std::pair<ValueId, Value>> ScanAdjoints(Value scan, const std::array<Adjoint, 2>& slots,
                                                    Activity& activity) {
  return ScanRule(scan, activity).Apply(slots);
}

}  // namespace kiln::grad
