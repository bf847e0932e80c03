#include "kiln/codegen/event/outputs.h"

#include <utility>

#include "kiln/base/format.h"
#include "kiln/codegen/event/adjoint.h"
#include "kiln/codegen/event/expansion.h"
#include "kiln/codegen/event/sums.h"

namespace kiln::event {
namespace {

class OutputLowering {
 public:
  OutputLowering(const EventKernel& kernel, ExprGraph& graph, std::vector<std::string>& faults)
      : kernel_(kernel), graph_(graph), faults_(faults), values_(kernel, graph) {}

  std::vector<NodeId> Lower() {
    faults_.emplace_back(
        "a Solve met a singular or badly scaled matrix: at some event, the square of its best "
        "pivot is 0 or out of range");
    for (const auto& [value, solve] : values_.solves()) FaultIf(solve.singular());
    first_derived_ = graph_.size();
    for (output_ = 0; output_ < kernel_.outputs.size(); ++output_) {
      const EventOutput& output = kernel_.outputs[output_];
      if (output.reduce != EventReduce::kNone) {
        LowerSum(output);
      } else if (!output.gradient.empty()) {
        LowerEventGradient(output);
      } else {
        LowerEventValue(output.value);
      }
    }
    return effects_;
  }

 private:
  // Raises the latest message.
  void FaultIf(Expr condition) {
    effects_.push_back(Apply(NodeOp::kFaultIf, {condition}, faults_.size() - 1).id());
  }

  void Store(Stage stage, uint32_t element, const Complex& value, bool is_complex) {
    Node node{NodeOp::kStore, value.re->dtype, {value.re.id()}, output_, element, 0, stage};
    if (is_complex) node.operands.push_back(value.im.id());
    effects_.push_back(graph_.Add(std::move(node)).id());
  }

  void LowerEventValue(ValueId value) {
    const ValueKind& kind = kernel_.kinds[value];
    if (kind.IsScalar() || !kind.IsComplex()) {
      return Store(Stage::kEvent, 0, values_.Scalar(value), kind.IsComplex());
    }
    const Expr array = values_.Array(value);
    if (kind.size() > kUnrollLimit) {
      const Node store{NodeOp::kStoreArray, array->dtype, {array.id()}, output_, 0, 0,
                       Stage::kEvent};
      return effects_.push_back(graph_.Add(store).id());
    }
    const std::vector<Complex> elements = Elements(array);
    for (uint32_t i = 0; i < elements.size(); ++i) Store(Stage::kEvent, i, elements[i], true);
  }

  void LowerEventGradient(const EventOutput& output) {
    const Expr zero = graph_.Constant(kernel_.precision, 0);
    const Expr one = zero.Constant(1);
    const bool is_complex = kernel_.kinds[output.value].IsComplex();
    const std::vector<Expr> re = Gradient(values_, output.value, {one, zero}, output.gradient);
    const std::vector<Expr> im = Gradient(values_, output.value, {zero, one}, output.gradient);
    for (uint32_t i = 0; i < re.size(); ++i) Store(Stage::kEvent, i, {re[i], im[i]}, is_complex);
  }

  void LowerSum(const EventOutput& output) {
    const Expr value = values_.Scalar(output.value).re;
    if (output.reduce != EventReduce::kSum) {
      faults_.push_back(
          Format("output {} ({}) needs a positive value, but at some event it is zero, "
                 "negative or NaN",
                 output_, kEventReduceNames[static_cast<size_t>(output.reduce)]));
      FaultIf(Apply(NodeOp::kNot, {Compare(Op::kLt, value.Constant(0), value)}));
    }
    const bool is_nll = output.reduce == EventReduce::kNll;
    Expr weight = output.weights ? InputElement(graph_, kF64, *output.weights).re : Expr();
    if (output.gradient.empty()) {
      const Expr term = is_nll ? -Function(Op::kLog, value) : value;
      return Store(Stage::kTotal, 0, {SumOverEvents(term, weight)}, false);
    }
    Expr seed = is_nll ? -(value.Constant(1) / value) : value.Constant(1);
    if (weight && kernel_.precision == kF64) seed = seed * std::exchange(weight, Expr());
    const std::vector<Expr> terms =
        Gradient(values_, output.value, Complex::FromReal(seed), output.gradient);
    const std::vector<Expr> sums = SumOverEvents(terms, weight, first_derived_);
    for (uint32_t i = 0; i < sums.size(); ++i) Store(Stage::kTotal, i, {sums[i]}, false);
  }

  const EventKernel& kernel_;
  ExprGraph& graph_;
  std::vector<std::string>& faults_;
  Expansion values_;
  NodeId first_derived_ = 0;
  size_t output_ = 0;
  std::vector<NodeId> effects_;
};

}  // namespace

std::vector<NodeId> LowerOutputs(const EventKernel& kernel, ExprGraph& graph,
                                 std::vector<std::string>& faults) {
  return OutputLowering(kernel, graph, faults).Lower();
}

}  // namespace kiln::event
