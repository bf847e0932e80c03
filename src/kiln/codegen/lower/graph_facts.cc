#include "kiln/codegen/lower/graph_facts.h"

#include <algorithm>
#include <cstdlib>

#include "kiln/codegen/lower/family.h"
#include "kiln/graph/analysis.h"

namespace kiln {
namespace {

// Ops that never round: their result is rounded only if their operands are.
bool OnlyMoves(Op op) {
  return FamilyOf(op) == Family::kLayout || FamilyOf(op) == Family::kIndexedRead ||
         op == Op::kWhere || op == Op::kMaskedFill || op == Op::kMaximum || op == Op::kMinimum ||
         op == Op::kFmax || op == Op::kFmin || op == Op::kSort || op == Op::kTopK;
}

bool IsProduct(Op op) { return op == Op::kMul || op == Op::kMulScalar || op == Op::kSqr; }

bool IsReshape(Op op) { return op == Op::kReshape || op == Op::kUnsqueeze || op == Op::kSqueeze; }

// How many elements of a layout op's or a gather's result come from each of its first operand's.
double Spread(const Graph& graph, const Node& node) {
  const Shape& from = graph.TypeOf(node.operands[0]).shape;
  const Shape& to = node.type.shape;
  const int axis = node.attributes.axis;
  const auto step = static_cast<double>(std::abs(node.attributes.step));
  if (node.op == Op::kUnfold || node.op == Op::kSlice) {
    const bool is_known = from[axis].IsConstant() && to[axis].IsConstant() && from[axis] != 0;
    const double starts = is_known ? Nominal(to[axis]) / Nominal(from[axis]) : 1 / step;
    return node.op == Op::kUnfold ? starts * Nominal(to.back()) : starts;
  }
  if (FamilyOf(node.op) != Family::kIndexedRead) return 1;
  return Nominal(ElementCount(to)) / std::max(Nominal(ElementCount(from)), 1.0);
}

// Fills in Uses::reads and Uses::picks. Layout ops pass theirs on, since they compute nothing.
void CountReads(const Graph& graph, std::vector<Uses>& uses) {
  constexpr double kMost = 1e9;
  // All reads of an element at its own place share one computation.
  std::vector<bool> is_read_in_place(uses.size());
  for (const ValueId output : graph.outputs) is_read_in_place[output] = true;
  for (ValueId value = uses.size(); value-- > graph.inputs.size();) {
    const Node& node = graph.NodeOf(value);
    Uses& own = uses[value];
    const double shifted = own.reads;
    own.reads += is_read_in_place[value] ? 1 : 0;
    for (size_t i = 0; i < node.operands.size() && node.op != Op::kReducedCount; ++i) {
      const ValueId operand = node.operands[i];
      Uses& theirs = uses[operand];
      // A broadcast decides for itself whether its operand is stored.
      if (IsReshape(node.op) || node.op == Op::kBroadcastTo) {
        theirs.reads += shifted;
        theirs.picks += own.picks;
        is_read_in_place[operand] = is_read_in_place[operand] || is_read_in_place[value];
      } else if (FamilyOf(node.op) == Family::kLayout) {
        theirs.reads += std::min(own.reads * Spread(graph, node), kMost);
        theirs.picks += std::min(own.picks * Spread(graph, node), kMost);
      } else if (FamilyOf(node.op) == Family::kIndexedRead && i == 0) {
        theirs.picks += std::min(std::max(own.picks + own.reads, 1.0) * Spread(graph, node), kMost);
      } else {
        is_read_in_place[operand] = true;
      }
    }
    // What it moves is stored instead, which takes no more room.
    if (FamilyOf(node.op) == Family::kLayout) own.reads = own.picks = 0;
  }
}

}  // namespace

GraphFacts::GraphFacts(const Graph& graph) {
  const size_t count = graph.inputs.size() + graph.nodes.size();
  uses.resize(count);
  in_body = BodyValues(graph);
  rounded.resize(count);
  multiplied.resize(count);
  may_cancel.resize(count);
  for (const ValueId output : graph.outputs) ++uses[output].count;
  for (ValueId value = graph.inputs.size(); value < count; ++value) {
    const Node& node = graph.NodeOf(value);
    for (const ValueId operand : node.operands) {
      if (node.op == Op::kReducedCount) continue;
      ++uses[operand].count;
      uses[operand].distance = value - operand;
    }
    const auto cancels = [&](ValueId operand) -> bool { return may_cancel[operand]; };
    const bool passes_on = OnlyMoves(node.op) || node.op == Op::kCast || node.op == Op::kAbs;
    may_cancel[value] = IsProduct(node.op) || node.op == Op::kPowI || node.op == Op::kNeg ||
                        (passes_on && std::ranges::any_of(node.operands, cancels));
  }
  CountReads(graph, uses);
  contracts.resize(count);
  for (ValueId value = graph.inputs.size(); value < count; ++value) {
    const Node& node = graph.NodeOf(value);
    const bool sums_a_step = node.op == Op::kReduce && in_body[value] &&
                             uses[node.operands[0]].count == 1 &&
                             IsProduct(graph.NodeOf(node.operands[0]).op);
    contracts[value] = node.op == Op::kMatMul || sums_a_step;
  }
  for (ValueId value = count; value-- > graph.inputs.size();) {
    const Node& node = graph.NodeOf(value);
    const bool passes_on = rounded[value] && OnlyMoves(node.op);
    if (passes_on) rounded[value] = false;
    if (!passes_on && !IsContraction(node.op)) continue;
    for (const ValueId operand : node.operands) {
      if (IsNarrow(graph.TypeOf(operand).dtype)) rounded[operand] = multiplied[operand] = true;
    }
  }
}

bool CanContract(const Graph& graph, const GraphFacts& facts, ValueId value, size_t product) {
  const Node& node = graph.NodeOf(value);
  if (node.op != Op::kAdd && node.op != Op::kSub && node.op != Op::kAddScalar) return false;
  const ValueId term = node.operands[product];
  if (graph.IsInput(term) || facts.uses[term].count != 1 || !IsProduct(graph.NodeOf(term).op))
    return false;
  if (node.op == Op::kAddScalar) return true;
  const ValueId other = node.operands[1 - product];
  // Any variable may hold a product that was rounded elsewhere.
  if (node.op == Op::kSub) return !graph.IsInput(other) && graph.NodeOf(other).op == Op::kConst;
  // Each step of a recurrence waits for this sum, which would take twice as long.
  return !facts.may_cancel[other] || facts.in_body[value];
}

}  // namespace kiln
