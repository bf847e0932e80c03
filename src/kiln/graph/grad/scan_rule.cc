// A scan is differentiated in three stages. The forward scan runs again to stack the carries that
// enter each step. One scan over the reversed steps then carries their adjoints, which is all that
// is sequential. Last, each other adjoint gets a scan of its own, whose steps are independent.

#include <algorithm>
#include <optional>
#include <set>

#include "kiln/graph/analysis.h"
#include "kiln/graph/grad/sweep.h"

namespace kiln::grad {
namespace {

using Values = std::vector<Value>;

class ScanRule {
 public:
  ScanRule(Value scan, Activity& activity)
      : graph_(scan.graph()),
        activity_(activity),
        node_(graph_.At(scan.id())),
        operands_(node_),
        inits_(ValuesOf(operands_.inits)),
        bound_(node_.attributes.bound) {}

  std::vector<std::pair<ValueId, Value>> Apply(SlotAdjoints slots) {
    FindBody();
    SpreadOuterValues();
    ReverseSteps(slots);
    std::vector<std::pair<ValueId, Value>> parts;
    Values next_adjoints;
    if (!smooth_.empty()) {
      const ops::ScanManyResult carried = CarryAdjoints(slots);
      for (size_t i = 0; i < smooth_.size(); ++i) {
        parts.emplace_back(operands_.inits[smooth_[i]], carried.carries[i]);
        next_adjoints.push_back(AddRows(carried.ys[i]));
      }
    }
    const std::map<ValueId, Adjoint> adjoints = StepAdjoints(next_adjoints);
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
    std::vector<ValueId> pending(operands_.nexts.begin(), operands_.ys.end());
    while (!pending.empty()) {
      const ValueId value = pending.back();
      pending.pop_back();
      if (!graph_.InBody(value) || !body_.insert(value).second) continue;
      const std::vector<ValueId>& operands = graph_.At(value).operands;
      pending.insert(pending.end(), operands.begin(), operands.end());
    }
  }

  // An outside value that a step broadcasts gets its adjoint in the broadcast shape. So each
  // element sums its own over the steps, and there is one fold after them, and not one in each.
  void SpreadOuterValues() {
    for (const ValueId value : body_) {
      const Node& node = graph_.At(value);
      for (const ValueId operand : node.operands) {
        if (!IsElementwise(node.op) || graph_.InBody(operand) || !activity_[operand] ||
            graph_.TypeOf(operand).shape == node.type.shape) {
          continue;
        }
        const ValueId wide = BroadcastTo(Value(graph_, operand), node.type.shape).id();
        SetActivity(wide, true);
        spread_[{value, operand}] = wide;
      }
    }
  }

  // Makes the rows that the backward scans share, last step first.
  void ReverseSteps(SlotAdjoints& slots) {
    if (operands_.stop) {
      const Value taken = Flip(Restack({Filled(inits_[0], 1.0, kU8)})[0], 0);
      // A step that was not taken repeats step 0, whose indices are known to be in range.
      steps_ = Where(taken, Flip(Positions(taken, 0), 0), 0);
      taken_ = AddRows(taken);
    }
    for (const ValueId x : operands_.xs)
      rows_.push_back(AddSteps({graph_, x}, activity_[x] && HasAdjoint(graph_.TypeOf(x).dtype)));
    for (const Value& stack : Restack(Carries(inits_))) {
      if (HasAdjoint(stack.dtype())) smooth_.push_back(carries_.size());
      carries_.push_back(AddSteps(stack, HasAdjoint(stack.dtype())));
    }
    for (int64_t slot = 0; slot < node_.attributes.n_ys; ++slot) {
      if (slots[slot].IsZero()) continue;
      const ValueId y = operands_.ys[slot];
      const Shape shape = Stacked(bound_, graph_.TypeOf(y).shape);
      y_adjoints_.emplace_back(y, AddSteps(slots[slot].Expand(shape), false));
    }
  }

  // For each smooth carry: the adjoint of each step's `next`, and at the end that of `init`.
  ops::ScanManyResult CarryAdjoints(SlotAdjoints& slots) {
    Values starts;
    for (const size_t carry : smooth_) {
      starts.push_back(OrZero(slots[node_.attributes.n_ys + carry], inits_[carry]));
    }
    const Values later = Carries(starts);
    std::map<ValueId, Adjoint> adjoints = StepAdjoints(later);
    Values earlier;
    for (size_t i = 0; i < smooth_.size(); ++i) {
      const Value adjoint = OrZero(adjoints[carries_[smooth_[i]].id()], starts[i]);
      earlier.push_back(taken_ ? Where(*taken_, adjoint, later[i]) : adjoint);
    }
    return RunSteps(starts, {earlier, later});
  }

  // Copies the body, and runs a reverse pass over the copy.
  std::map<ValueId, Adjoint> StepAdjoints(const Values& next_adjoints) {
    Sweep sweep(graph_, activity_, graph_.size());
    std::map<ValueId, ValueId> copies;
    const auto copy_of = [&](ValueId value) {
      return body_.contains(value) ? copies[value] : value;
    };
    for (const ValueId value : body_) {
      const Node& node = graph_.At(value);
      if (node.op == Op::kScanPlaceholder) {
        const bool is_carry = node.attributes.role == ScanRole::kCarry;
        copies[value] = (is_carry ? carries_ : rows_)[node.attributes.index].id();
        continue;
      }
      std::vector<ValueId> operands = node.operands;
      for (ValueId& operand : operands) {
        const auto wide = spread_.find({value, operand});
        operand = wide == spread_.end() ? copy_of(operand) : wide->second;
      }
      const ValueId copy = copies[value] = graph_.AddNode(node.op, operands, SpecOf(node));
      SetActivity(copy, IsActive(graph_.At(copy), activity_));
    }
    for (size_t i = 0; i < smooth_.size(); ++i) {
      sweep.Add(copy_of(operands_.nexts[smooth_[i]]), next_adjoints[i]);
    }
    for (const auto& [y, adjoint] : y_adjoints_) sweep.Add(copy_of(y), adjoint);
    return std::move(sweep).Run();
  }

  // The adjoint of xs[i], from that of its row.
  Value Stack(const Adjoint& adjoint, size_t i) {
    const Value row = IfTaken(adjoint.Expand(rows_[i].shape()));
    const Value unused = Full(row, 0.0, row.shape());
    Pads pads(row.rank() + 1);
    pads[0].second = graph_.TypeOf(operands_.xs[i]).shape[0] - bound_;
    const Value stack = Flip(RunSteps({unused}, {Carries({unused}), {row}}).ys[0], 0);
    return pads[0].second == 0 ? stack : Pad(stack, pads);
  }

  // The adjoint of a value from outside the body, summed over the steps.
  Value Total(const Adjoint& adjoint, Value outer) {
    const Value zero = OrZero({}, outer);
    const Value sum = Carries({zero})[0] + IfTaken(adjoint.Evaluate());
    return RunSteps({zero}, {.nexts = {sum}}).carries[0];
  }

  // The forward scan with other ys.
  Values Restack(const Values& ys) {
    ops::ScanManyStep step{ValuesOf(operands_.nexts), ys};
    if (operands_.stop) step.stop.emplace(graph_, *operands_.stop);
    return ScanNode(inits_, ValuesOf(operands_.xs), bound_, step).ys;
  }

  ops::ScanManyResult RunSteps(const Values& inits, const ops::ScanManyStep& step) {
    return ScanNode(inits, stacks_, bound_, step);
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
                                {reversed.dtype(), RowOf(node_.attributes, reversed.shape())});
  }

  Values Carries(const Values& inits) {
    Values carries;
    for (const Value& init : inits) {
      carries.push_back(
          ops::ScanPlaceholder(graph_, ScanRole::kCarry, std::ssize(carries), init.type()));
    }
    return carries;
  }

  Values ValuesOf(std::span<const ValueId> ids) const {
    Values values;
    for (const ValueId id : ids) values.emplace_back(graph_, id);
    return values;
  }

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
  const Values inits_;
  const Extent& bound_;
  std::set<ValueId> body_;
  std::map<std::pair<ValueId, ValueId>, ValueId> spread_;  // By node and operand.
  std::vector<size_t> smooth_;                             // The carries that have adjoints.

  std::vector<Value> stacks_;   // The xs of the backward scans.
  std::optional<Value> steps_;  // With an early exit: the forward step behind each of their rows.
  // Placeholders for rows of `stacks_`.
  std::vector<Value> rows_;
  Values carries_;
  std::optional<Value> taken_;
  std::vector<std::pair<ValueId, Value>> y_adjoints_;
};

}  // namespace

std::vector<std::pair<ValueId, Value>> ScanAdjoints(Value scan, SlotAdjoints slots,
                                                    Activity& activity) {
  return ScanRule(scan, activity).Apply(std::move(slots));
}

}  // namespace kiln::grad
