#pragma once

#include <map>
#include <utility>
#include <vector>

#include "kiln/codegen/lower/graph_facts.h"
#include "kiln/codegen/lower/lowering.h"

namespace kiln {

// What a scan's recurrences give, for all steps at once.
struct CarriedRun {
  std::vector<Tensor> entering;  // By carry.
  std::vector<Tensor> last;
  std::map<ValueId, Tensor> chain;  // The values of the body that the nexts depend on.
};

// Walks a graph, lowers each node, and decides which values go to memory.
class GraphLowering {
 public:
  GraphLowering(const Graph& graph, Terms& terms, PlanBuilder& plan);

  // Gives the stages that compute the outputs. The plan has the inputs and outputs declared.
  std::vector<Section> Run();

  // For a scan, which lowers its body in more than one way. With `eagerly_inline`, only a value
  // past the size cap goes to memory.
  void Lower(ValueId value, bool eagerly_inline = false);

  const Graph& graph;
  const GraphFacts facts;
  Lowering lowering;
  std::vector<Tensor> tensors;  // By ValueId.
  // By a scan's inits, xs and nexts, and then its bound.
  std::map<std::vector<ValueId>, std::vector<std::pair<Extent, CarriedRun>>> carried_runs;

 private:
  Tensor LowerNode(ValueId value);
  Tensor LowerScanOrView(ValueId value);

  std::map<ValueId, std::vector<Tensor>> scan_slots_;
};

// A scan's slots: its stacked ys, and then its last carries.
std::vector<Tensor> LowerRecurrence(GraphLowering& graph, ValueId scan);
Tensor LowerMatMul(GraphLowering& graph, ValueId product);

}  // namespace kiln
