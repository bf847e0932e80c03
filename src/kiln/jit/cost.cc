#include "kiln/jit/cost.h"

#include <algorithm>

#include "kiln/graph/analysis.h"
#include "kiln/runtime/formulas.h"

namespace kiln {
namespace {

// In floating point, which cannot overflow. A plan's symbols are the slots of its table.
double ValueOf(const Extent& extent, std::span<const int64_t> table) {
  auto sum = static_cast<double>(extent.constant());
  for (const auto& [symbols, coefficient] : extent.terms()) {
    auto product = static_cast<double>(coefficient);
    for (const SymbolId symbol : symbols) product *= static_cast<double>(table[symbol]);
    sum += product;
  }
  return sum;
}

// A product in a body is counted once for each step of the longest scan.
double ProductFlops(const Graph& graph) {
  const std::vector<bool> in_body = BodyValues(graph);
  double flops = 0;
  double body_flops = 0;
  double steps = 0;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    if (node.op == Op::kScan) steps = std::max(steps, ValueOf(node.attributes.bound, {}));
    if (!IsContraction(node.op)) continue;
    const Extent& depth = graph.TypeOf(node.operands[0]).shape.back();
    // Groups share the rows or the terms of one product.
    const std::span<const Extent> shape = node.type.shape;
    const Extent results = ElementCount(node.op == Op::kMatMul ? shape : shape.last(2));
    (in_body[graph.inputs.size() + i] ? body_flops : flops) +=
        2 * ValueOf(results, {}) * ValueOf(depth, {});
  }
  return flops + steps * body_flops;
}

}  // namespace

std::optional<Cost> EstimateCost(const Program& program, const ScheduledProgram& scheduled) {
  const Plan& plan = scheduled.plan;
  std::vector<int64_t> table(plan.formulas.size());
  const auto has_symbols = [](const auto& form) { return !form.symbols.empty(); };
  if (std::visit(has_symbols, program) || !EvaluateFormulas(plan, table)) return std::nullopt;

  Cost cost;
  if (const auto* graph = std::get_if<Graph>(&program)) cost.flops = ProductFlops(*graph);
  bool is_timed = true;
  double rounds = 1;
  size_t repeat_end = 0;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    const Step& step = plan.steps[i];
    const auto count = static_cast<double>(table[step.count]);
    if (i >= repeat_end) rounds = 1;
    if (step.kind == Step::Kind::kRepeat) {
      rounds = count;
      repeat_end = i + 1 + step.body_steps;
    } else if (step.kind == Step::Kind::kZero) {
      cost.bytes += rounds * count;
    } else if (count > 0) {
      const KernelSummary& summary = scheduled.summaries[step.kernel];
      cost.launches += rounds;
      cost.bytes += rounds * ValueOf(summary.bytes, table);
      cost.microseconds += rounds * summary.microseconds;
      is_timed &= summary.microseconds > 0;
    }
  }
  if (!is_timed) cost.microseconds = 0;
  return cost;
}

}  // namespace kiln
